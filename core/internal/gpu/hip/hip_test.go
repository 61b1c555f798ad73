package hip

import (
	"debug/elf"
	"slices"
	"strings"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/core/internal/gpu/driver"
	"github.com/hetlink/hetlink/core/internal/gpu/driver/drivertest"
	"github.com/hetlink/hetlink/core/internal/gpu/kernel"
	"github.com/hetlink/hetlink/internal/fault"
)

func TestDeclarationsMatchAMDsHeader(t *testing.T) {
	var a pointerAttributes
	later := []*driver.Func{hipProperties6, calls.HostFunction, calls.ObjectCreate, calls.RetainObject} // than the header
	funcs := slices.DeleteFunc(slices.Concat(library.Funcs, compiler.Funcs), func(f *driver.Func) bool { return slices.Contains(later, f) })
	drivertest.Check(t, "#include <stddef.h>\n#include <hip/hip_runtime_api.h>\n#include <hip/hiprtc.h>\nhipIpcMemHandle_t h;", funcs, map[string]uintptr{
		"hipErrorNotReady":                               driver.NotReady,
		"hipHostRegisterPortable":                        driver.RegisterPortable,
		"hipHostRegisterMapped":                          driver.RegisterMapped,
		"hipStreamNonBlocking":                           driver.StreamNonBlocking,
		"hipEventDisableTiming":                          driver.EventDisableTiming,
		"hipStreamCaptureModeRelaxed":                    driver.CaptureModeRelaxed,
		"hipStreamCaptureStatusNone":                     0,
		"hipStreamSetCaptureDependencies":                driver.SetDependencies,
		"hipHostMallocPortable":                          driver.RegisterPortable,
		"hipHostMallocMapped":                            driver.RegisterMapped,
		"HIP_POINTER_ATTRIBUTE_BUFFER_ID":                driver.AttributeBufferID,
		"hipIpcMemLazyEnablePeerAccess":                  oldLazyPeerAccess,
		"hipDeviceMallocFinegrained":                     fineGrained,
		"hipMallocSignalMemory":                          signalMemory,
		"hipStreamWaitValueEq":                           driver.WaitEqual,
		"hipMemcpyDefault":                               copyDefault,
		"sizeof(hipIpcMemHandle_t)":                      64,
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
	drivertest.Exports(t, drivertest.Dep(t, "rocm/lib/libamdhip64.so.6"), library.Funcs)
	drivertest.Exports(t, drivertest.Dep(t, "rocm/lib/libhsa-runtime64.so.1"), hsa.Funcs)
	drivertest.Check(t, "#include <hsa/hsa_ext_amd.h>", hsa.Funcs, nil, "-isystem", drivertest.Dep(t, "rocm/include"))
}

func TestRealCompilerBuildsTheKernel(t *testing.T) {
	path := drivertest.Dep(t, "rocm/lib/libhiprtc.so.6")
	for _, arch := range []string{"gfx1011", "gfx90a:sramecc+:xnack-", "gfx942", "gfx1100"} {
		for module, name := range map[kernel.Module]string{kernel.Main: kernel.Name, kernel.Experts: kernel.ExpertsName} {
			code, err := Compile(module.Source(), arch, func() driver.Handle { return driver.Load(path) })
			require.NoError(t, err)
			object, err := elf.NewFile(strings.NewReader(code))
			require.NoError(t, err)
			require.Equal(t, elf.EM_AMDGPU, object.Machine)
			require.Contains(t, code, name+".kd")
			require.Contains(t, code, "amdhsa--"+arch)
		}
	}
}

func TestMissingCompilerIsNamed(t *testing.T) {
	_, err := Compile(kernel.Main.Source(), "gfx90a", func() driver.Handle { return driver.Load("libm.so.6") })
	require.ErrorIs(t, err, fault.Device)
	require.ErrorContains(t, err, "libhiprtc was not found")
}
