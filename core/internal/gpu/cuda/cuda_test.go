package cuda

import (
	"testing"

	"github.com/hetlink/hetlink/core/internal/gpu/driver"
	"github.com/hetlink/hetlink/core/internal/gpu/driver/drivertest"
)

func TestDeclarationsMatchNVIDIAsHeader(t *testing.T) {
	drivertest.Check(t, "#include <cuda.h>", library.Funcs, map[string]uintptr{
		"CUDA_ERROR_NO_DEVICE":                errNoDevice,
		"CUDA_ERROR_STUB_LIBRARY":             errStubLibrary,
		"CUDA_ERROR_NOT_READY":                driver.NotReady,
		"CU_POINTER_ATTRIBUTE_DEVICE_POINTER": attributeDevicePointer,
		"CU_MEMHOSTREGISTER_PORTABLE":         driver.RegisterPortable,
		"CU_MEMHOSTREGISTER_DEVICEMAP":        driver.RegisterMapped,
		"CU_STREAM_NON_BLOCKING":              driver.StreamNonBlocking,
		"CU_EVENT_DISABLE_TIMING":             driver.EventDisableTiming,
		"CU_STREAM_CAPTURE_MODE_RELAXED":      driver.CaptureModeRelaxed,
		"CU_STREAM_CAPTURE_STATUS_NONE":       0,
		"CU_EVENT_WAIT_EXTERNAL":              driver.EventExternal,
		"CU_EVENT_RECORD_EXTERNAL":            driver.EventExternal,
		"CU_USER_OBJECT_NO_DESTRUCTOR_SYNC":   driver.NoDestructorSync,
		"CU_GRAPH_USER_OBJECT_MOVE":           driver.MoveReference,
		"sizeof(CUuuid)":                      16,
	}, "-isystem", drivertest.Dep(t, "cuda/targets/x86_64-linux/include"))
}
