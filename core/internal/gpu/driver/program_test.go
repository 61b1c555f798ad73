package driver_test

import (
	"testing"

	"github.com/hetlink/hetlink/core/internal/gpu/driver"
	"github.com/hetlink/hetlink/core/internal/gpu/driver/drivertest"
	"github.com/hetlink/hetlink/core/internal/wire"
)

func TestCaptureCallsMatchTheVendorsHeaders(t *testing.T) {
	drivertest.Check(t, "#include <cuda.h>", driver.CaptureFuncs(wire.CUDA), map[string]uintptr{"CU_STREAM_CAPTURE_MODE_GLOBAL": driver.CaptureModeGlobal},
		"-isystem", drivertest.Dep(t, "cuda/targets/x86_64-linux/include"))
	drivertest.Check(t, "#include <hip/hip_runtime_api.h>", driver.CaptureFuncs(wire.ROCm), map[string]uintptr{"hipStreamCaptureModeGlobal": driver.CaptureModeGlobal},
		"-D__HIP_PLATFORM_AMD__", "-isystem", drivertest.Dep(t, "hip/usr/include"))
	drivertest.Exports(t, drivertest.Dep(t, "rocm/lib/libamdhip64.so.6"), driver.CaptureFuncs(wire.ROCm))
}
