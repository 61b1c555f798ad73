package driver

import (
	"sync/atomic"

	"github.com/hetlink/hetlink/core/internal/wire"
)

// Constants that have the same value in CUDA and HIP.
const (
	RegisterPortable   = 1
	RegisterMapped     = 2
	StreamNonBlocking  = 1
	EventDisableTiming = 2
	CaptureModeRelaxed = 2
	NotReady           = 600
	AttributeBufferID  = 7
	LazyPeerAccess     = 1
	SetDependencies    = 1
	NoDestructorSync   = 1
	MoveReference      = 1
	WaitEqual          = 1
	captureIsolation   = 905
)

// Calls are the functions that have the same shape in CUDA and HIP.
type Calls struct {
	HostRegister, HostDevicePointer, HostUnregister *Func
	HostAlloc, HostFree                             *Func
	AddressRange, PointerAttribute                  *Func
	Malloc, Free, MemsetAsync                       *Func
	StreamCreate, StreamDestroy, StreamWaitEvent    *Func
	EventCreate, EventDestroy, EventRecord          *Func
	EventQuery, StreamQuery                         *Func
	ModuleLoad, ModuleFunction, Launch              *Func
	BusID                                           *Func
	IPCGet, IPCOpen, IPCClose                       *Func
	IsCapturing, ExchangeCaptureMode                *Func

	WriteValue, WaitValue *Func
	// HostFunction is nil where a graph can capture those two.
	HostFunction  *Func
	hostFunctions atomic.Pointer[gate] // whose they are

	// EventsKeepStreams says that an event refers to the stream of its last EventRecord. A query then spoils that
	// stream's capture, and reads it after it is gone. A wait fails during the capture, and is skipped once it is gone.
	EventsKeepStreams bool

	// Capturing needs these, and an old driver may lack some.
	CaptureInfo, AddWait, AddRecord, UpdateDependencies, ObjectCreate, RetainObject *Func
}

// NewCalls declares them by the names that CUDA has, or else HIP.
func NewCalls(l *Library, vendor wire.Vendor) *Calls {
	pick := func(cuda, hip string) string {
		if vendor == wire.CUDA {
			return cuda
		}
		return hip
	}
	return &Calls{
		EventsKeepStreams: vendor == wire.ROCm,

		HostRegister:        l.Func(pick("cuMemHostRegister_v2", "hipHostRegister"), "pli"),
		HostDevicePointer:   l.Func(pick("cuMemHostGetDevicePointer_v2", "hipHostGetDevicePointer"), "ppi"),
		HostUnregister:      l.Func(pick("cuMemHostUnregister", "hipHostUnregister"), "p"),
		HostAlloc:           l.Func(pick("cuMemHostAlloc", "hipHostMalloc"), "pli"),
		HostFree:            l.Func(pick("cuMemFreeHost", "hipHostFree"), "p"),
		AddressRange:        l.Func(pick("cuMemGetAddressRange_v2", "hipMemGetAddressRange"), pick("ppl", "ppp")),
		PointerAttribute:    l.Optional(pick("cuPointerGetAttribute", "hipPointerGetAttribute"), pick("pil", "pip")),
		StreamQuery:         l.Func(pick("cuStreamQuery", "hipStreamQuery"), "p"),
		Malloc:              l.Func(pick("cuMemAlloc_v2", "hipMalloc"), "pl"),
		Free:                l.Func(pick("cuMemFree_v2", "hipFree"), pick("l", "p")),
		MemsetAsync:         l.Func(pick("cuMemsetD8Async", "hipMemsetAsync"), pick("lilp", "pilp")),
		StreamCreate:        l.Func(pick("cuStreamCreate", "hipStreamCreateWithFlags"), "pi"),
		StreamDestroy:       l.Func(pick("cuStreamDestroy_v2", "hipStreamDestroy"), "p"),
		StreamWaitEvent:     l.Func(pick("cuStreamWaitEvent", "hipStreamWaitEvent"), "ppi"),
		EventCreate:         l.Func(pick("cuEventCreate", "hipEventCreateWithFlags"), "pi"),
		EventDestroy:        l.Func(pick("cuEventDestroy_v2", "hipEventDestroy"), "p"),
		EventRecord:         l.Func(pick("cuEventRecord", "hipEventRecord"), "pp"),
		EventQuery:          l.Func(pick("cuEventQuery", "hipEventQuery"), "p"),
		ModuleLoad:          l.Func(pick("cuModuleLoadData", "hipModuleLoadData"), "pp"),
		ModuleFunction:      l.Func(pick("cuModuleGetFunction", "hipModuleGetFunction"), "ppp"),
		Launch:              l.Func(pick("cuLaunchKernel", "hipModuleLaunchKernel"), "piiiiiiippp"),
		IsCapturing:         l.Func(pick("cuStreamIsCapturing", "hipStreamIsCapturing"), "pp"),
		BusID:               l.Optional(pick("cuDeviceGetPCIBusId", "hipDeviceGetPCIBusId"), "pii"),
		ExchangeCaptureMode: l.Optional(pick("cuThreadExchangeStreamCaptureMode", "hipThreadExchangeStreamCaptureMode"), "p"),
		CaptureInfo:         l.Optional(pick("cuStreamGetCaptureInfo_v2", "hipStreamGetCaptureInfo_v2"), "pppppp"),
		AddWait:             l.Optional(pick("cuGraphAddEventWaitNode", "hipGraphAddEventWaitNode"), "ppplp"),
		AddRecord:           l.Optional(pick("cuGraphAddEventRecordNode", "hipGraphAddEventRecordNode"), "ppplp"),
		UpdateDependencies:  l.Optional(pick("cuStreamUpdateCaptureDependencies", "hipStreamUpdateCaptureDependencies"), "ppli"),
		ObjectCreate:        l.Optional(pick("cuUserObjectCreate", "hipUserObjectCreate"), "pppii"),
		RetainObject:        l.Optional(pick("cuGraphRetainUserObject", "hipGraphRetainUserObject"), "ppii"),
		WriteValue:          l.Optional(pick("cuStreamWriteValue64_v2", "hipStreamWriteValue64"), pick("plli", "ppli")),
		WaitValue:           l.Optional(pick("cuStreamWaitValue64_v2", "hipStreamWaitValue64"), pick("plli", "pplil")),
		IPCGet:              l.Optional(pick("cuIpcGetMemHandle", "hipIpcGetMemHandle"), pick("pl", "pp")),
		IPCOpen:             l.Optional(pick("cuIpcOpenMemHandle_v2", "hipIpcOpenMemHandle"), "phi"),
		IPCClose:            l.Optional(pick("cuIpcCloseMemHandle", "hipIpcCloseMemHandle"), pick("l", "p")),
	}
}
