package harness

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
)

// Kind is what a rank runs on.
type Kind struct {
	Vendor  string // cuda, rocm, xpu or host
	Sim     string // the folder of its simulated driver, if it has one
	Ordinal int
	Loader  string // the folder under .deps of the real Level Zero loader, if that runs the driver
	OneCCL  OneCCL // set if it uses that API, and not NCCL's
}

// The kinds that need no hardware. Not GPU 0, so that a call which forgets to
// choose its GPU fails.
var (
	Host     = Kind{Vendor: "host"}
	SimCUDA  = Kind{Vendor: "cuda", Sim: "cuda", Ordinal: 1}
	SimROCm5 = Kind{Vendor: "rocm", Sim: "rocm5", Ordinal: 1}
	SimROCm6 = Kind{Vendor: "rocm", Sim: "rocm6", Ordinal: 1}
	SimXPU   = Kind{Vendor: "xpu", Sim: "xpu", Ordinal: 1}

	SimXPUOldLoader = Kind{Vendor: "xpu", Sim: "xpu", Ordinal: 1, Loader: "ze-old/usr/lib/x86_64-linux-gnu"}
	SimXPUNewLoader = Kind{Vendor: "xpu", Sim: "xpu", Ordinal: 1, Loader: "ze-new/lib"}
)

func (k Kind) String() string {
	switch {
	case k.Loader != "":
		return k.Sim + " (simulated, under " + k.Loader[:len("ze-old")] + ")"
	case k.Sim != "":
		return k.Sim + " (simulated)"
	}
	return k.Vendor
}

// Dep returns the path of something that `make test` fetches.
func Dep(path string) string { return filepath.Join(Root(), ".deps", path) }

// Lacks returns what the kind needs and is not there, if anything.
func (k Kind) Lacks() string {
	for _, path := range []string{Dep(k.Loader), Sim("libze_sim.so")} {
		if _, err := os.Stat(path); k.Loader != "" && err != nil {
			return path
		}
	}
	return ""
}

// NoWatchdog lets a simulated Intel GPU's kernels wait, which sysfs cannot tell hetlink.
var NoWatchdog = []string{"SIM_WATCHDOG=0", "HETLINK_KERNEL=on"}

var choosesGPUs = regexp.MustCompile(`^(\w+_VISIBLE_DEVICES|ZE_AFFINITY_MASK)=`)

// Environment returns env with what gives a process this kind's driver.
func (k Kind) Environment(env []string) []string {
	env, runtime := k.OneCCL.environment(env)
	if k.Vendor == "host" {
		return append(env, "CUDA_VISIBLE_DEVICES=")
	}
	if k.Sim == "" {
		return env
	}
	env = append(slices.DeleteFunc(env, choosesGPUs.MatchString), "SIM_FAULT=", "RANK_HIP="+Sim(k.Sim+"/libamdhip64.so"))
	if k.Vendor == "xpu" {
		env = append(env, NoWatchdog...)
	}
	if k.Loader == "" {
		return append(env, "LD_LIBRARY_PATH="+runtime+Sim(k.Sim))
	}
	// Not ZE_ENABLE_HANDLE_LIFETIME, which takes every immediate list for closed. The driver checks lifetimes itself.
	return append(env, "LD_LIBRARY_PATH="+runtime+Dep(k.Loader), "ZE_ENABLE_ALT_DRIVERS="+Sim("libze_sim.so"),
		"ZE_ENABLE_VALIDATION_LAYER=1", "ZE_ENABLE_PARAMETER_VALIDATION=1")
}
