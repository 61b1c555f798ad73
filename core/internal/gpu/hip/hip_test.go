package hip

import (
	"debug/elf"
	"slices"
	"strings"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/core/internal/fault"
	"github.com/hetlink/hetlink/core/internal/gpu/driver"
	"github.com/hetlink/hetlink/core/internal/gpu/driver/drivertest"
	"github.com/hetlink/hetlink/core/internal/gpu/kernel"
)

func TestDeclarationsMatchAMDsHeader(t *testing.T) {
	var a pointerAttributes
	funcs := slices.DeleteFunc(slices.Concat(library.Funcs, compiler.Funcs), func(f *driver.Func) bool { return f == hipProperties6 })
	drivertest.Check(t, "#include <stddef.h>\n#include <hip/hip_runtime_api.h>\n#include <hip/hiprtc.h>", funcs, map[string]uintptr{
		"hipErrorNotReady":                               driver.NotReady,
		"hipHostRegisterPortable":                        driver.RegisterPortable,
		"hipHostRegisterMapped":                          driver.RegisterMapped,
		"hipStreamNonBlocking":                           driver.StreamNonBlocking,
		"hipEventDisableTiming":                          driver.EventDisableTiming,
		"hipStreamCaptureModeRelaxed":                    driver.CaptureModeRelaxed,
		"hipStreamCaptureStatusNone":                     0,
		"sizeof(hipUUID)":                                16,
		"offsetof(hipDeviceProp_t, gcnArchName)":         archOffset5,
		"sizeof(((hipDeviceProp_t *)0)->gcnArchName)":    archSize,
		"sizeof(hipPointerAttribute_t)":                  unsafe.Sizeof(a),
		"offsetof(hipPointerAttribute_t, device)":        unsafe.Offsetof(a.device),
		"offsetof(hipPointerAttribute_t, devicePointer)": unsafe.Offsetof(a.devicePointer),
		"offsetof(hipPointerAttribute_t, hostPointer)":   unsafe.Offsetof(a.hostPointer),
		"offsetof(hipPointerAttribute_t, isManaged)":     unsafe.Offsetof(a.isManaged),
	}, "-D__HIP_PLATFORM_AMD__", "-isystem", drivertest.Dep(t, "hip/usr/include"))
}

func TestRealRuntimeHasEverySymbol(t *testing.T) {
	runtime, err := elf.Open(drivertest.Dep(t, "rocm/lib/libamdhip64.so.6"))
	require.NoError(t, err)
	defer func() { require.NoError(t, runtime.Close()) }()
	symbols, err := runtime.DynamicSymbols()
	require.NoError(t, err)
	for _, f := range library.Funcs {
		require.True(t, slices.ContainsFunc(symbols, func(s elf.Symbol) bool { return s.Name == f.Name }), f.Name)
	}
}

func TestRealCompilerBuildsTheKernel(t *testing.T) {
	path := drivertest.Dep(t, "rocm/lib/libhiprtc.so.6")
	for _, arch := range []string{"gfx90a:sramecc+:xnack-", "gfx942", "gfx1100"} {
		code, err := compile(arch, func() driver.Handle { return driver.Load(path) })
		require.NoError(t, err)
		object, err := elf.NewFile(strings.NewReader(code))
		require.NoError(t, err)
		require.Equal(t, elf.EM_AMDGPU, object.Machine)
		require.Contains(t, code, kernel.Name+".kd")
		require.Contains(t, code, "amdhsa--"+arch)
	}
}

func TestMissingCompilerIsNamed(t *testing.T) {
	_, err := compile("gfx90a", func() driver.Handle { return driver.Load("libm.so.6") })
	require.ErrorIs(t, err, fault.Device)
	require.ErrorContains(t, err, "libhiprtc was not found")
}
