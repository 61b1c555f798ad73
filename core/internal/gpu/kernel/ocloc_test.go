package kernel_test

import (
	"debug/elf"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/core/internal/gpu/driver/drivertest"
	"github.com/hetlink/hetlink/core/internal/gpu/kernel"
)

// How many fences the machine code has once all is inlined. A change to the kernel may change
// these. The rules in order_test.go say where the fences belong; this shows that the compiler keeps them.
const systemFences, everyThreadFences, deviceFences, acquireFences = 40, 5, 4, 21

// mostPrivate is how many bytes of memory a hardware thread of 16 lanes may take. Spilled registers are up to half
// of it, and the compiler rounds up to a power of two. A copy of the launch for each lane would add 30 KiB.
const mostPrivate = 32 << 10

// otherTools is a folder with a newer ocloc and iga64 than the fetched ones, if any.
var otherTools = os.Getenv("HETLINK_TEST_OCLOC")

func intelTool(t *testing.T, name string, args ...string) string {
	if otherTools != "" {
		return run(t, filepath.Join(otherTools, name), args...)
	}
	root := drivertest.Dep(t, "ocloc")
	path := fmt.Sprintf("LD_LIBRARY_PATH=%s/usr/lib/x86_64-linux-gnu", root)
	return run(t, "env", append([]string{path, filepath.Join(root, "usr/bin", name)}, args...)...)
}

// xeGPU is one of ocloc's targets.
type xeGPU struct{ architecture, release uint32 }

func xeGPUOf(t *testing.T, device string) (g xeGPU) {
	_, ids, _ := strings.Cut(intelTool(t, "ocloc", "ids", device), "\n")
	_, err := fmt.Sscanf(ids, "%d.%d", &g.architecture, &g.release)
	require.NoError(t, err)
	return g
}

func (g xeGPU) family() kernel.Family { return kernel.FamilyOf(g.architecture, g.release) }
func (g xeGPU) hasDoubles() bool      { return g.architecture < 11 || g.family() == kernel.XeHPC }

// platform is its name for the disassembler.
func (g xeGPU) platform() string {
	switch {
	case g.architecture < 12:
		return fmt.Sprint(g.architecture)
	case g.architecture >= 35:
		return "3pxpc"
	case g.architecture >= 20:
		return fmt.Sprint(g.architecture / 10)
	}
	return []string{"xe", "xehpg", "xehpc"}[g.family()]
}

// compileXe returns a kernel's machine code, and what the compiler tells the driver about it.
func compileXe(t *testing.T, device, name string, code []byte) (assembly, info string) {
	input := fileWith(t, code)
	intelTool(t, "ocloc", "compile", "-q", "-spirv_input", "-file", input, "-device", device, "-options", kernel.SPIRVFlags,
		"--format", "zebin", "-output_no_suffix", "-out_dir", filepath.Dir(input), "-output", "zebin")
	outputs, _ := filepath.Glob(filepath.Join(filepath.Dir(input), "zebin*")) // newer ones add a suffix
	require.Len(t, outputs, 1)
	file, err := elf.Open(outputs[0])
	require.NoError(t, err)
	defer func() { require.NoError(t, file.Close()) }()
	section := func(name string) []byte {
		require.NotNil(t, file.Section(name), name)
		data, err := file.Section(name).Data()
		require.NoError(t, err)
		return data
	}
	_, info, _ = strings.Cut(string(section(".ze_info")), " "+name+"\n")
	info = regexp.MustCompile(`(?m)^( {2}- name:|\w)`).Split(info, 2)[0]
	return intelTool(t, "iga64", "-d", "-p", xeGPUOf(t, device).platform(), "-Xprint-ldst", fileWith(t, section(".text."+name))), info
}

var (
	xeBuffer = regexp.MustCompile(`- type: +\w+\s+usage: +\w+\s+size: +(\d+)(\s+is_simt_thread: +true)?`)
	// An access by a 64-bit address, a fence, a barrier, or the end of straight code.
	xeEvent = regexp.MustCompile(`\b(load|store|atomic)\w*\.ugm\.\w+\.a64\S*|fence\.ugm\.\S+|signal barrier|\b(goto|jmpi|join)\b`)
)

func privateBytes(info string) (total int) {
	for _, m := range xeBuffer.FindAllStringSubmatch(info, -1) {
		if m[2] != "" {
			total += 15 * number(m[1])
		}
		total += number(m[1])
	}
	return total
}

// checkXe returns what is wrong with the machine code that Intel's compiler makes.
func checkXe(t *testing.T, device string, code []byte) (err error) {
	assembly, info := compileXe(t, device, kernel.Name, code)
	want := func(ok bool, format string, args ...any) {
		if !ok {
			err = errors.Join(err, fmt.Errorf(device+": "+format, args...))
		}
	}
	want(privateBytes(info) <= mostPrivate, "%d bytes of private memory", privateBytes(info))
	want(countOf(assembly, "signal barrier") == barriers+1, "%d barriers", countOf(assembly, "signal barrier"))
	g := xeGPUOf(t, device)
	family := g.family()
	if family == kernel.Portable { // it has neither scopes nor a way past the last cache
		want(countOf(assembly, "global fence flushing") > systemFences, "too few fences")
		return err
	}

	// User buffers are read and written by the byte or by the vector, so each single word is a flag.
	events := xeEvent.FindAllString(strings.ReplaceAll(assembly, ".uc.uc.uc", ".uc.uc"), -1) // Xe3p has a third cache
	counts := map[string]int{}
	for i, event := range events {
		counts[event]++
		want(!strings.Contains(event, ".d64.") || strings.HasSuffix(event, ".a64.uc.uc"), "%s is cached", event)
		want(event != "load.ugm.d64.a64.uc.uc" || strings.HasPrefix(events[i+1], "fence"), "a flag is read with no fence after it")
	}
	for _, event := range []string{"load.ugm.d64", "store.ugm.d64", "atomic_iadd.ugm.d64", "atomic_icas.ugm.d64", "load.ugm.d64x2"} {
		want(counts[event+".a64.uc.uc"] > 0, "no uncached %s", event)
	}
	fences := map[string]int{
		"evict.gpus": systemFences + everyThreadFences, "evict.gpu": deviceFences,
		"none.sysrel": systemFences + everyThreadFences, "none.sysacq": systemFences + everyThreadFences + acquireFences,
	}
	if family == kernel.XeHPG { // a GPU of one tile
		fences = map[string]int{"evict.gpus": systemFences + everyThreadFences, "evict.tile": deviceFences, "flushl3.tile": systemFences}
	}
	if g.architecture >= 20 && counts["fence.ugm.none.sysrel"] == 0 { // the compiler drops those that Xe2 and integrated GPUs do not need
		fences["none.sysrel"], fences["none.sysacq"] = 0, 0
	}
	for fence, n := range fences {
		want(counts["fence.ugm."+fence] == n, "%d of fence %s, and not %d", counts["fence.ugm."+fence], fence, n)
	}
	return err
}

func TestIntelsCompilerKeepsFlagsUncachedAndFencesWide(t *testing.T) {
	devices := []string{"tgllp", "dg2-g10", "pvc"}
	if os.Getenv("HETLINK_TEST_LONG") != "" || otherTools != "" {
		_, list, _ := strings.Cut(intelTool(t, "ocloc", "compile", "--help"), "<device_type> can be: ")
		devices = strings.Split(list, ", ")
		devices = devices[:slices.IndexFunc(devices, func(name string) bool { return name == "gen11" || name == "xe" })] // the rest name several at once
	}
	tried := map[xeGPU]bool{}
	for _, device := range slices.Backward(devices) { // a GPU's last stepping is the one that was sold
		g := xeGPUOf(t, device)
		if tried[g] {
			continue
		}
		tried[g] = true
		t.Run(device, func(t *testing.T) {
			t.Parallel()
			require.NoError(t, checkXe(t, device, kernel.Main.SPIRV(g.family(), g.hasDoubles())))
			_, info := compileXe(t, device, kernel.ExpertsName, kernel.Experts.SPIRV(g.family(), false))
			require.LessOrEqual(t, privateBytes(info), mostPrivate)
		})
	}
}
