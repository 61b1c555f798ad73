package verbs

import (
	"unsafe"

	"github.com/hetlink/hetlink/core/internal/gpu/driver"
)

// As much of libibverbs' layouts as is used. A test checks them against its header.

type deviceHead struct {
	_         [20]byte
	transport int32
	name      [64]byte
	_         [320]byte
	sysfs     [256]byte
}

// contextHead has the calls that the header makes through a table, and no library exports.
type contextHead struct {
	_                     [12]uintptr
	poll, notify          uintptr
	_                     [12]uintptr
	postSend, postReceive uintptr
	_                     [5]uintptr
	commandFD, eventFD    int32
}

type deviceAttributes struct {
	_     [227]byte
	ports uint8
	_     [4]byte
}

type portAttributes struct {
	state, _, mtu, gids int32
	_                   [18]byte
	lid                 uint16
	_                   [10]byte
	linkLayer, flags    uint8
	_                   [16]byte
}

type channelHead struct {
	_  uintptr
	fd int32
}

type memoryHead struct {
	_             [36]byte
	local, remote uint32
}

type pairHead struct {
	_      [52]byte
	number uint32
}

type pairRequest struct {
	_, sendQueue, receiveQueue, _            uintptr
	sends, receives, sendParts, receiveParts uint32
	inline, kind, _                          uint32
}

type pairAttributes struct {
	state, _, mtu, _                  int32
	_, receivePSN, sendPSN, peer      uint32
	access                            uint32
	_                                 [20]byte
	gid                               [16]byte
	_                                 uint32
	gidIndex, hops, class, _          uint8
	lid                               uint16
	level                             uint8
	_                                 [2]byte
	global, routePort                 uint8
	_                                 [33]byte
	pkey                              uint16
	_                                 [4]byte
	reads, peerReads, rnrTimer, port  uint8
	timeout, retries, notReadyRetries uint8
	_                                 [11]byte
}

// ECE is the options of a queue pair that its vendor defines. The zero value is none.
type ECE struct{ Vendor, Options, _ uint32 }

type asyncEvent struct {
	port, _ int32
	kind, _ int32
}

// Span is registered memory, with its local key.
type Span struct {
	Address     uint64
	Length, Key uint32
}

type receiveRequest struct {
	id         uint64
	next, span uintptr
	spans      int32
}

type sendRequest struct {
	id                       uint64
	next, span               uintptr
	spans                    int32
	opcode, flags, immediate uint32
	address                  uint64
	key                      uint32
	_                        [76]byte
}

// Completion is the outcome of one piece of work.
type Completion struct {
	ID        uint64
	status    int32
	_         [2]uint32
	Length    uint32
	immediate uint32
	_         [20]byte
}

// GID is one of a port's addresses.
type GID struct {
	Address                      [16]byte
	Index, Port, Kind, Interface uint32
}

// The kinds of GID.
const (
	InfiniBand = 0
	RoCEv1     = 1
	RoCEv2     = 2
)

// Access says who may do what to registered memory. Its own NIC may always read it.
type Access uintptr

// The kinds of access.
const (
	LocalWrite  Access = 1
	RemoteWrite Access = 2
	RemoteRead  Access = 4
	// Relaxed lets writes pass each other on PCIe, though no completion passes them. A NIC without it ignores it.
	Relaxed Access = 1 << 20
)

// Opcode says what a piece of work does.
type Opcode uint32

// The opcodes.
const (
	Write Opcode = 0
	Send  Opcode = 3 // with an immediate
	Read  Opcode = 4
)

const (
	transportIB       = 0
	portActive        = 4
	linkLayerEthernet = 2
	portNeedsGRH      = 1
	forkUnneeded      = 2
	reliableConnected = 2
	signaled, inline  = 2, 8

	stateInit, stateReceiving, stateSending = 1, 2, 3
	// Which attributes each change of state takes.
	toInit, toReceiving, toSending = 0x39, 0x129181, 0x12e01

	statusRetriesExceeded = 12

	eventDeviceFatal, eventPortDown = 8, 10
)

var (
	library driver.Library

	listDevices    = library.Func("ibv_get_device_list", "p")
	freeDevices    = library.Func("ibv_free_device_list", "p")
	openDevice     = library.Func("ibv_open_device", "p")
	closeDevice    = library.Func("ibv_close_device", "p")
	queryDevice    = library.Func("ibv_query_device", "pp")
	queryPort      = library.Func("ibv_query_port", "pip")
	queryGIDs      = library.Func("_ibv_query_gid_table", "pplil")
	forkStatus     = library.Optional("ibv_is_fork_initialized", "")
	forkInit       = library.Func("ibv_fork_init", "")
	createChannel  = library.Func("ibv_create_comp_channel", "p")
	destroyChannel = library.Func("ibv_destroy_comp_channel", "p")
	getEvent       = library.Func("ibv_get_cq_event", "ppp")
	ackEvents      = library.Func("ibv_ack_cq_events", "pi")
	getAsyncEvent  = library.Func("ibv_get_async_event", "pp")
	ackAsyncEvent  = library.Func("ibv_ack_async_event", "p")
	queryECE       = library.Optional("ibv_query_ece", "pp")
	setECE         = library.Optional("ibv_set_ece", "pp")
	allocDomain    = library.Func("ibv_alloc_pd", "p")
	freeDomain     = library.Func("ibv_dealloc_pd", "p")
	register       = library.Func("ibv_reg_mr_iova2", "pplli")
	registerDMABuf = library.Optional("ibv_reg_dmabuf_mr", "plllii")
	deregister     = library.Func("ibv_dereg_mr", "p")
	createQueue    = library.Func("ibv_create_cq", "pippi")
	destroyQueue   = library.Func("ibv_destroy_cq", "p")
	createPair     = library.Func("ibv_create_qp", "pp")
	modifyPair     = library.Func("ibv_modify_qp", "ppi")
	destroyPair    = library.Func("ibv_destroy_qp", "p")
	statusText     = library.Func("ibv_wc_status_str", "i")
)

func at[T any](address uintptr) *T { return (*T)(unsafe.Add(nil, address)) }
