package kernel_test

import (
	"crypto/sha256"
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/core/internal/gpu/driver/drivertest"
	"github.com/hetlink/hetlink/core/internal/gpu/kernel"
	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/tests/harness"
)

func TestPTXIsFresh(t *testing.T) {
	for _, m := range []kernel.Module{kernel.Main, kernel.Experts} {
		first, _, _ := strings.Cut(m.PTX(), "\n")
		require.Contains(t, first, fmt.Sprintf("%x", sha256.Sum256([]byte(m.Source()))), "run make kernels")
	}
}

var spirvFiles = []string{"kernel.spv", "kernel-no-doubles.spv"}

func run(t *testing.T, name string, args ...string) string {
	out, err := exec.Command(name, args...).CombinedOutput()
	require.NoError(t, err, string(out))
	return string(out)
}

func TestKernelsAreReproduced(t *testing.T) {
	drivertest.Dep(t, "llvm/bin/clang-15")
	fresh := t.TempDir()
	run(t, "make", "-C", harness.Root(), "kernels", "KERNELS_TO="+fresh)
	for _, name := range append(spirvFiles, "kernel.ptx", "experts.ptx", "experts.spv") {
		run(t, "cmp", name, filepath.Join(fresh, name))
	}
}

func TestSPIRVIsValid(t *testing.T) {
	for f := range kernel.XeHPC + 1 {
		for _, doubles := range []bool{false, true} {
			run(t, drivertest.Dep(t, "llvm/bin/spirv-val"), fileWith(t, kernel.Main.SPIRV(f, doubles)))
		}
		run(t, drivertest.Dep(t, "llvm/bin/spirv-val"), fileWith(t, kernel.Experts.SPIRV(f, false)))
	}
}

func TestArgumentsHaveGosSizes(t *testing.T) {
	for i, size := range []uintptr{unsafe.Sizeof(work.Launch{}), unsafe.Sizeof(kernel.Wiring{})} {
		require.Contains(t, kernel.Main.PTX(), fmt.Sprintf("%s_param_%d[%d]", kernel.Name, i, size))
	}
	require.Contains(t, kernel.Experts.PTX(), fmt.Sprintf("%s_param_0[%d]", kernel.ExpertsName, unsafe.Sizeof(work.Routing{})))
	require.LessOrEqual(t, unsafe.Sizeof(work.Launch{})+unsafe.Sizeof(kernel.Wiring{}), uintptr(2048))
}

// CUDA reserves 1 KiB of stack for each thread. For more it must wait until the GPU is idle, and takes hundreds of megabytes.
func TestPTXAssemblesAndFitsTheDefaultStack(t *testing.T) {
	ptxas := drivertest.Dep(t, "ptxas/bin/ptxas")
	for _, arch := range []string{"sm_75", "sm_90", "sm_120"} {
		cubin := filepath.Join(t.TempDir(), "cubin")
		report := run(t, ptxas, "-v", "-arch", arch, "-o", cubin, "kernel.ptx")
		require.Contains(t, report, "bytes stack frame")
		require.NotRegexp(t, `\d{4} bytes (stack frame|cumulative stack)`, report)
		if arch == "sm_90" { // on which it has been tuned. Each fence drops the stack from the cache, which slows short calls
			require.NotRegexp(t, `[1-9]\d* bytes stack frame`, report)
		}
		keepsTheScopes(t, run(t, drivertest.Dep(t, "nvdisasm/bin/nvdisasm"), "--print-code", cubin))
		require.Contains(t, run(t, ptxas, "-v", "-arch", arch, "-o", cubin, "experts.ptx"), " 0 bytes stack frame")
	}
}

// keepsTheScopes wants in NVIDIA's machine code all that orders accesses in the PTX. The assembler may copy them.
func keepsTheScopes(t *testing.T, sass string) {
	for ptx, parts := range map[string][]string{
		"membar.sys": {"MEMBAR.SC.SYS"}, "membar.gl": {"MEMBAR.SC.GPU"}, "ld.volatile": {" LD", ".STRONG.SYS"}, "st.volatile": {" ST", ".STRONG.SYS"},
	} {
		require.GreaterOrEqual(t, countOf(sass, parts...), countOf(kernel.Main.PTX(), ptx)-countOf(kernel.Main.PTX(), ptx+".shared"), ptx)
	}
}

// Half a vector crosses the bus in a packet of its own.
func TestPTXWritesSlotsInWholeVectors(t *testing.T) {
	require.Zero(t, countOf(kernel.Main.PTX(), "st.u64")+countOf(kernel.Main.PTX(), "st.global.u64"))
	require.Positive(t, countOf(kernel.Main.PTX(), "st.v2.u64"))
}

func TestLongRingOverAProxyTakesFewerBlocksUnlessItPacks(t *testing.T) {
	blocks := func(out work.Transfer) uint32 {
		l, a := work.Launch{Ring: work.Ring{Rounds: 64, Width: 8}}, new(kernel.Arguments)
		l.Transfers[work.ToNext] = out
		require.NoError(t, a.Prepare(&l))
		return a.Blocks
	}
	usual := blocks(work.Transfer{FIFO: 1, Via: work.Shared})
	require.Less(t, blocks(work.Transfer{FIFO: 1, Via: work.Proxied}), usual)
	require.Equal(t, usual, blocks(work.Transfer{FIFO: 1, Via: work.Proxied, Packing: 1}))
	require.Equal(t, usual, blocks(work.Transfer{FIFO: 1, Via: work.Proxied, Flags: work.Direct}))
}
