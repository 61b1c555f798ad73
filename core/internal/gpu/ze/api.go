package ze

import (
	"cmp"
	"fmt"

	"github.com/hetlink/hetlink/core/internal/gpu/driver"
)

// Structure types.
const (
	typeDeviceProperties     = 0x3
	typeModuleProperties     = 0x5
	typeQueueGroupProperties = 0x6
	typeContext              = 0xd
	typeQueue                = 0xe
	typeEventPool            = 0x10
	typeEvent                = 0x11
	typeDeviceMemory         = 0x15
	typeHostMemory           = 0x16
	typeAllocation           = 0x17
	typeModule               = 0x1b
	typeKernel               = 0x1d
	typePCIProperties        = 0x10008
	typeSystemMemory         = 0x20037
)

const (
	notReady       = 1
	onlyGPUs       = 1 // a flag of zeInit
	deviceTypeGPU  = 1
	hasDoubles     = 2
	groupComputes  = 1
	groupCopies    = 2
	asynchronous   = 2
	hostVisible    = 1
	scopeHost      = 4
	uncached       = 2       // for host, device and imported memory
	useHostPointer = 1 << 30 // Intel's own
	memoryUnknown  = 0
	memoryDevice   = 2
	accessesAnyUSM = 7
)

// head starts every descriptor.
type head struct {
	stype uint32
	next  uintptr
}

// flagged is the descriptors that have up to five 32-bit fields.
type flagged struct {
	head
	fields [5]uint32
}

func describe(stype uint32, fields ...uint32) *flagged {
	d := &flagged{head: head{stype: stype}}
	copy(d.fields[:], fields)
	return d
}

type deviceProperties struct {
	head
	kind, _, id uint32
	_           [68]byte
	uuid        [16]byte
	_           [256]byte
}

type moduleProperties struct {
	head
	_, flags uint32
	_        [40]byte
}

type pciProperties struct {
	head
	domain, bus, slot, function uint32
	_                           [2]uint64
}

type queueGroup struct {
	head
	flags uint32
	_     [2]uint64
}

type allocationProperties struct {
	head
	kind  uint32
	id, _ uint64
}

type systemMemory struct {
	head
	address, size uint64
}

type moduleDescriptor struct {
	head
	_                         uint32 // the format; 0 is SPIR-V
	size, code, buildFlags, _ uintptr
}

type kernelDescriptor struct {
	head
	_    uint32
	name uintptr
}

var (
	library = driver.Library{Explain: explain}

	zeInit             = library.Func("zeInit", "i")
	zeDriverGet        = library.Func("zeDriverGet", "pp")
	zeDeviceGet        = library.Func("zeDeviceGet", "ppp")
	zeSubDevices       = library.Func("zeDeviceGetSubDevices", "ppp")
	zeDeviceProperties = library.Func("zeDeviceGetProperties", "pp")
	zeModuleProperties = library.Func("zeDeviceGetModuleProperties", "pp")
	zeQueueGroups      = library.Func("zeDeviceGetCommandQueueGroupProperties", "ppp")
	zePCIProperties    = library.Optional("zeDevicePciGetPropertiesExt", "pp")
	zeContextCreateFor = library.Func("zeContextCreateEx", "ppipp")
	zeContextCreate    = library.Func("zeContextCreate", "ppp")

	zeAllocDevice     = library.Func("zeMemAllocDevice", "ppllpp")
	zeAllocHost       = library.Func("zeMemAllocHost", "ppllp")
	zeFree            = library.Func("zeMemFree", "pp")
	zeAllocProperties = library.Func("zeMemGetAllocProperties", "pppp")
	zeAddressRange    = library.Func("zeMemGetAddressRange", "pppp")
	zeIpcGet          = library.Optional("zeMemGetIpcHandle", "ppp")
	zeIpcPut          = library.Optional("zeMemPutIpcHandle", "ph")
	zeIpcOpen         = library.Optional("zeMemOpenIpcHandle", "pphip")
	zeIpcClose        = library.Optional("zeMemCloseIpcHandle", "pp")

	zeListCreate  = library.Func("zeCommandListCreateImmediate", "pppp")
	zeListDestroy = library.Func("zeCommandListDestroy", "p")
	zeBarrier     = library.Func("zeCommandListAppendBarrier", "ppip")
	zeCopy        = library.Func("zeCommandListAppendMemoryCopy", "ppplpip")
	zeFill        = library.Func("zeCommandListAppendMemoryFill", "pppllpip")
	zeLaunch      = library.Func("zeCommandListAppendLaunchKernel", "ppppip")

	zePoolCreate   = library.Func("zeEventPoolCreate", "ppipp")
	zePoolDestroy  = library.Func("zeEventPoolDestroy", "p")
	zeEventCreate  = library.Func("zeEventCreate", "ppp")
	zeEventDestroy = library.Func("zeEventDestroy", "p")
	zeEventQuery   = library.Func("zeEventQueryStatus", "p")
	zeEventSignal  = library.Func("zeEventHostSignal", "p")
	zeEventReset   = library.Func("zeEventHostReset", "p")

	zeModuleCreate  = library.Func("zeModuleCreate", "ppppp")
	zeKernelCreate  = library.Func("zeKernelCreate", "ppp")
	zeKernelDestroy = library.Func("zeKernelDestroy", "p")
	zeSuggestGroup  = library.Func("zeKernelSuggestGroupSize", "piiippp")
	zeSetGroup      = library.Func("zeKernelSetGroupSize", "piii")
	zeSetIndirect   = library.Func("zeKernelSetIndirectAccess", "pi")
	zeSetArgument   = library.Func("zeKernelSetArgumentValue", "pilp")
)

// errorNames has the likely results. Level Zero has no call that names them.
var errorNames = map[int32]string{
	0x70000001: "ZE_RESULT_ERROR_DEVICE_LOST",
	0x70000002: "ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY",
	0x70000003: "ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY",
	0x70000004: "ZE_RESULT_ERROR_MODULE_BUILD_FAILURE",
	0x78000001: "ZE_RESULT_ERROR_UNINITIALIZED",
	0x78000003: "ZE_RESULT_ERROR_UNSUPPORTED_FEATURE",
	0x78000004: "ZE_RESULT_ERROR_INVALID_ARGUMENT",
	0x78000005: "ZE_RESULT_ERROR_INVALID_NULL_HANDLE",
}

func explain(code int32) string {
	return cmp.Or(errorNames[code], fmt.Sprintf("ze_result_t %#x", code))
}
