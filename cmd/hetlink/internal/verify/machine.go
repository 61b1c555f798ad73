package verify

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/hetlink/hetlink/cmd/hetlink/internal/child"
	"github.com/hetlink/hetlink/cmd/hetlink/internal/doctor"
	"github.com/hetlink/hetlink/core/inspect"
	"github.com/hetlink/hetlink/internal/config"
	"github.com/hetlink/hetlink/internal/topology"
)

// SurveyCommand is the hidden subcommand that calls AskDriver.
const SurveyCommand = "verify-survey"

// machine is what the plan and the report need to know of one.
type machine struct {
	GPUs        []GPU
	Lanes       []string
	Description string
	Problems    []result // that were found before any case
}

// GPU is one as its driver has it.
type GPU struct {
	Vendor             string // empty for the host
	Ordinal            int32
	Bus                string
	SeesPeers, Doubles bool
	NoKernel           string // why a job would do without it, as far as that is known beforehand
}

const watchdog, turnedOff = "it has a watchdog", "it is turned off"

func (g GPU) String() string {
	if g.Vendor == "" {
		return "host"
	}
	return fmt.Sprint(strings.ToLower(g.Vendor), g.Ordinal)
}

// Driver is what one vendor's offers.
type Driver struct {
	GPUs  []GPU
	Files []string // that it has loaded, whose names hold their versions
}

var driverFile = regexp.MustCompile(`(?m)/(lib(cuda|nvidia|amd|hip|hsa|drm|ze_|igc|igd)[^/\s]*)$`)

// AskDriver starts one in this process.
func AskDriver(driver inspect.Driver) (d Driver, err error) {
	all, err := driver.GPUs()
	if err != nil || len(all) == 0 {
		return d, err
	}
	cfg, _ := config.Load() // the command has checked them
	for i, g := range all {
		known := GPU{driver.Vendor, int32(i), g.BusAddress(), g.Info().SeesPeers, inspect.HasDoubles(g), ""}
		if cfg.Kernel == config.Off {
			known.NoKernel = turnedOff
		} else if cfg.Kernel == config.Auto && g.Watchdog() != nil {
			known.NoKernel = watchdog
		}
		d.GPUs = append(d.GPUs, known)
	}
	for _, found := range driverFile.FindAllStringSubmatch(topology.Read("/proc/self/maps"), -1) {
		d.Files = append(d.Files, found[1])
	}
	slices.Sort(d.Files)
	d.Files = slices.Compact(d.Files)
	return d, nil
}

// shown are the only variables in a report. They change what a case does, and none can hold a secret or an address.
var shown = regexp.MustCompile(`^(HETLINK_(LANES|KERNEL|TIMEOUT|ENCRYPT)|NCCL_IB_(DISABLE|HCA|GID_INDEX|TC|SL|TIMEOUT)|(CUDA|HIP|ROCR)_VISIBLE_DEVICES|` +
	`CUDA_(DEVICE_MAX_CONNECTIONS|LAUNCH_BLOCKING)|GPU_MAX_HW_QUEUES|HIP_HOST_COHERENT|HSA_(OVERRIDE_GFX_VERSION|XNACK|ENABLE_SDMA|ENABLE_IPC_MODE_LEGACY|FORCE_FINE_GRAIN_PCIE)|` +
	`ZE_(AFFINITY_MASK|FLAT_DEVICE_HIERARCHY))=`)

var distribution = regexp.MustCompile(`(?m)^PRETTY_NAME="?([^"\n]*)`)

func survey(tree, version string) (m machine) {
	var text strings.Builder
	line := func(name string, values ...string) {
		if joined := strings.Join(values, " "); joined != "" {
			fmt.Fprintf(&text, "%-10s %s\n", name, joined)
		}
	}
	line("hetlink", version)
	line("Linux", topology.Read("/proc/sys/kernel/osrelease"))
	if found := distribution.FindStringSubmatch(topology.Read("/etc/os-release")); found != nil {
		line("System", found[1])
	}
	for _, module := range []string{"nvidia", "amdgpu", "i915", "xe"} {
		line(module, cmp.Or(topology.Read(filepath.Join("/sys/module", module), "version"), topology.Read(filepath.Join("/sys/module", module), "srcversion")))
	}
	line("Settings", slices.DeleteFunc(os.Environ(), func(entry string) bool { return !shown.MatchString(entry) })...)

	examined := doctor.Survey(tree, nil) // first, since it finds PyTorch's ROCm
	m.Lanes, m.Problems = examined.Lanes(), problems(examined.Findings)
	for _, driver := range inspect.Drivers {
		var d Driver
		if err := child.Ask(&d, nil, child.Self, SurveyCommand, driver.Vendor); err != nil {
			m.Problems = append(m.Problems, decided("machine/gpus", Failed, fmt.Sprintf("opening %s's GPUs: %v", driver.Vendor, err)))
		}
		line(driver.Vendor, d.Files...)
		for _, g := range d.GPUs {
			line(g.String(), cmp.Or(g.Bus, "not on PCI"))
		}
		m.GPUs = append(m.GPUs, d.GPUs...)
	}
	m.Description = redact(text.String() + "\n" + examined.Text())
	return m
}

// problems are doctor's errors, and its findings that a GPU or a lane will be missing from the plan.
func problems(findings []doctor.Finding) (all []result) {
	for _, f := range findings {
		if f.Level == doctor.Error {
			all = append(all, decided("machine/"+f.Topic, Failed, f.Found))
		} else if (f.Topic == "gpus" && f.Level != doctor.OK) || (f.Topic == "lanes" && f.Level == doctor.Warning) {
			all = append(all, decided("machine/"+f.Topic, Finding, f.Found))
		}
	}
	return all
}
