package cuda

import (
	"testing"
	"unsafe"

	"github.com/hetlink/hetlink/core/internal/gpu/driver"
	"github.com/hetlink/hetlink/core/internal/gpu/driver/drivertest"
)

func TestDeclarationsMatchNVIDIAsHeader(t *testing.T) {
	drivertest.Check(t, "#include <stddef.h>\n#include <cuda.h>\nCUipcMemHandle h;", library.Funcs, map[string]uintptr{
		"CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD":                              rangeHandleDMABuf,
		"CUDA_ERROR_NO_DEVICE":                                             errNoDevice,
		"CUDA_ERROR_STUB_LIBRARY":                                          errStubLibrary,
		"CUDA_ERROR_NOT_READY":                                             driver.NotReady,
		"CU_POINTER_ATTRIBUTE_DEVICE_POINTER":                              attributeDevicePointer,
		"CU_MEMHOSTREGISTER_PORTABLE":                                      driver.RegisterPortable,
		"CU_MEMHOSTREGISTER_DEVICEMAP":                                     driver.RegisterMapped,
		"CU_STREAM_NON_BLOCKING":                                           driver.StreamNonBlocking,
		"CU_EVENT_DISABLE_TIMING":                                          driver.EventDisableTiming,
		"CU_STREAM_CAPTURE_MODE_RELAXED":                                   driver.CaptureModeRelaxed,
		"CU_STREAM_CAPTURE_STATUS_NONE":                                    0,
		"CU_STREAM_SET_CAPTURE_DEPENDENCIES":                               driver.SetDependencies,
		"CU_USER_OBJECT_NO_DESTRUCTOR_SYNC":                                driver.NoDestructorSync,
		"CU_STREAM_WAIT_VALUE_EQ":                                          driver.WaitEqual,
		"CU_GRAPH_USER_OBJECT_MOVE":                                        driver.MoveReference,
		"CU_MEMHOSTALLOC_PORTABLE":                                         driver.RegisterPortable,
		"CU_MEMHOSTALLOC_DEVICEMAP":                                        driver.RegisterMapped,
		"CU_POINTER_ATTRIBUTE_BUFFER_ID":                                   driver.AttributeBufferID,
		"CU_POINTER_ATTRIBUTE_CONTEXT":                                     attributeContext,
		"CU_POINTER_ATTRIBUTE_MEMORY_TYPE":                                 attributeMemoryType,
		"CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL":                              attributeOrdinal,
		"CU_MEMORYTYPE_DEVICE":                                             memoryTypeDevice,
		"CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS":                               driver.LazyPeerAccess,
		"CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR":                         handleTypeFD,
		"CU_MEM_LOCATION_TYPE_DEVICE":                                      locationDevice,
		"CU_MEM_ACCESS_FLAGS_PROT_READWRITE":                               accessReadWrite,
		"sizeof(CUmemAccessDesc)":                                          unsafe.Sizeof(access{}),
		"offsetof(CUmemAccessDesc, location.id)":                           unsafe.Offsetof(access{}.ordinal),
		"offsetof(CUmemAccessDesc, flags)":                                 unsafe.Offsetof(access{}.flags),
		"CU_MEM_ALLOCATION_TYPE_PINNED":                                    allocationPinned,
		"sizeof(CUmemAllocationProp)":                                      unsafe.Sizeof(properties{}),
		"offsetof(CUmemAllocationProp, requestedHandleTypes)":              unsafe.Offsetof(properties{}.handleTypes),
		"offsetof(CUmemAllocationProp, location.id)":                       unsafe.Offsetof(properties{}.ordinal),
		"sizeof(CUipcMemHandle)":                                           64,
		"CU_MEMCPY_SRC_ACCESS_ORDER_STREAM":                                inStreamOrder,
		"CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE":                       overlapsCompute,
		"sizeof(CUmemcpyAttributes)":                                       unsafe.Sizeof(copyAttributes{}),
		"offsetof(CUmemcpyAttributes, flags)":                              unsafe.Offsetof(copyAttributes{}.flags),
		"CU_POINTER_ATTRIBUTE_IS_MANAGED":                                  attributeManaged,
		"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR":                     attributeMajor,
		"CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING":              attributeWriteOrdering,
		"CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER":                         orderedForOwner,
		"CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES": attributeHostPageTables,
		"sizeof(CUuuid)":                                                   16,
	}, "-isystem", drivertest.Dep(t, "cuda/targets/x86_64-linux/include"))
}
