package gpu_test

import (
	"errors"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/core/internal/gpu/driver"
	"github.com/hetlink/hetlink/core/internal/gpu/driver/drivertest"
	"github.com/hetlink/hetlink/core/internal/gpu/hip"
	"github.com/hetlink/hetlink/core/internal/gpu/kernel"
	"github.com/hetlink/hetlink/tests/amdgpu"
)

// processor is an AMD GPU's name to its compiler.
type processor string

var isLong = os.Getenv("HETLINK_TEST_LONG") == "1"

// TestAMDMachineCode runs what AMD's compiler makes of the kernel, in an interpreter and not on a GPU.
// Each processor has a process of its own, as hipRTC compiles one program at a time and brings its own LLVM.
func TestAMDMachineCode(t *testing.T) {
	if p := processor(os.Getenv("HETLINK_TEST_PROCESSOR")); p != "" {
		k := p.compile(t, kernel.Main.Source())
		t.Run("interpreter", func(t *testing.T) { isStrictAndRepeatable(t, k) })
		t.Run("conformance", func(t *testing.T) { suite(t, backend{Device: newInterpreted(k)}, "experts") }) // whose kernel has no flags to get wrong
		t.Run("protocol", func(t *testing.T) { keepsTheProtocol(t, p, k) })
		t.Run("polling", func(t *testing.T) { pollsWithoutInvalidating(t, k) })
		t.Run("write-backs", func(t *testing.T) { awaitsEveryWriteBack(t, k) })
		t.Run("scopes", func(t *testing.T) { needsEveryScope(t, p, k) })
		if p.isThorough() {
			t.Run("fences", func(t *testing.T) { needsEveryFence(t, p) })
		}
		return
	}
	for _, p := range []processor{"gfx942", "gfx1100", "gfx90a", "gfx950", "gfx1011", "gfx1201"} {
		t.Run(string(p), func(t *testing.T) {
			p.tools(t)
			t.Parallel()
			cmd := exec.Command(os.Args[0], "-test.run=^TestAMDMachineCode$", "-test.v", "-test.short")
			cmd.Env = append(os.Environ(), "HETLINK_TEST_PROCESSOR="+string(p))
			out, err := cmd.CombinedOutput()
			require.NoError(t, err, "%s", out)
			require.Contains(t, string(out), "--- PASS: TestAMDMachineCode/scopes")
		})
	}
}

func isStrictAndRepeatable(t *testing.T, k *amdgpu.Kernel) {
	instead := func(text string) error {
		changed, _ := k.Rewrite(func(old string) string { return strings.Replace(old, "s_endpgm", text, 1) })
		return shortRings.try(changed, 0)
	}
	require.ErrorContains(t, instead("v_sin_f32 v0, v1"), `unknown instruction "v_sin_f32 v0, v1"`)
	require.ErrorContains(t, instead("v_add_f32 v0, v1, v2 clamp"), "unknown modifiers")
	require.ErrorIs(t, instead("s_branch 65535"), amdgpu.ErrHang)

	first, second := allReduces.peers(k, 7), allReduces.peers(k, 7)
	require.NoError(t, errors.Join(allReduces.playWith(first), allReduces.playWith(second)))
	require.Equal(t, first.turns, second.turns)
}

// The fences are the same in the source for all, so one processor whose L2 has a write-back and one without stand for the rest.
func (p processor) isThorough() bool { return isLong || p == "gfx942" || p == "gfx1100" }

// The fetched hipRTC does not know gfx950.
func (p processor) needsClang() bool { return p == "gfx950" }

func (p processor) tools(t *testing.T) (compiler, libLLVM string) {
	if p.needsClang() {
		return drivertest.Dep(t, "amdgpu/bin/clang-22"), drivertest.Dep(t, "amdgpu/lib/libLLVM-22.so")
	}
	return drivertest.Dep(t, "rocm/lib/libhiprtc.so.6"), drivertest.Dep(t, "rocm/lib/libLLVM-19.so")
}

func (p processor) compile(t *testing.T, source string) *amdgpu.Kernel {
	var object []byte
	compiler, libLLVM := p.tools(t)
	if p.needsClang() {
		object = must(amdgpu.Clang(compiler, t.TempDir(), source, string(p), hip.Optimisation[:]...))(t)
	} else {
		object = []byte(must(hip.Compile(source, string(p), func() driver.Handle { return driver.Load(compiler) }))(t))
	}
	return must(amdgpu.Load(object, kernel.Name, string(p), libLLVM))(t)
}

func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		require.NoError(t, err)
		return value
	}
}
