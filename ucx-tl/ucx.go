// Package ucxtl owns the UCX transport. The C in shim is built once for each UCX,
// holds its tables and its pending queues, and runs all of its callbacks, so none
// has Go beneath it. It calls cabi and endpoint.
//
// An interface has one plain endpoint with each peer for active messages. An ep that
// puts or gets dials another, which the peer serves whether its worker progresses or not.
package ucxtl

// #include <stdlib.h>
// #include "call.h"
import "C"

import (
	"errors"
	"unsafe"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/core"
	"github.com/hetlink/hetlink/core/endpoint"
	"github.com/hetlink/hetlink/internal/logging"
)

type (
	callback = C.struct_hl_uct_callback
	state    = C.struct_hl_uct_state
	port     = C.struct_hl_uct_port
	status   = C.int64_t
)

const (
	maxMessage, messageIDs, maxEvents, maxHot = C.HL_UCT_MESSAGE, C.HL_UCT_MESSAGE_IDS, C.HL_UCT_EVENTS, C.HL_UCT_POLLED

	gateOpen, gateShut, gateWaiting = C.HL_GATE_OPEN, C.HL_GATE_SHUT, C.HL_GATE_WAITING

	ok, inProgress, busy = C.HL_UCS_OK, C.HL_UCS_INPROGRESS, C.HL_UCS_ERR_BUSY
)

// The shim's numbers are the endpoint's.
var _, _, _, _ [0]struct{} = [C.HL_MAY_PUT - endpoint.MayPut]struct{}{}, [C.HL_MAY_GET - endpoint.MayGet]struct{}{},
	[C.HL_MAY_CHANGE - endpoint.MayChange]struct{}{}, [C.HL_UCT_INLINE - endpoint.MaxShort]struct{}{}

var (
	interfaces cabi.Handles[iface]
	endpoints  cabi.Handles[ep]

	errCanceled = errors.New("its endpoint was closed with operations in flight")

	vendors = map[string]status{"cuda": C.HL_CUDA, "rocm": C.HL_ROCM, "xpu": C.HL_XPU}
)

func statusOf(err error) status {
	switch {
	case err == nil:
		return ok
	case errors.Is(err, errCanceled):
		return C.HL_UCS_ERR_CANCELED
	case errors.Is(err, core.ErrRemote):
		return C.HL_UCS_ERR_CONNECTION_RESET
	case errors.Is(err, core.ErrArgument):
		return C.HL_UCS_ERR_INVALID_PARAM
	}
	return C.HL_UCS_ERR_IO_ERROR
}

//export hlgo_uct
func hlgo_uct(call *C.struct_hl_uct_call) status {
	result, err := dispatch(call)
	if err != nil {
		logging.Report(err)
		return statusOf(err)
	}
	return result
}

func dispatch(call *C.struct_hl_uct_call) (result status, err error) {
	defer cabi.Recover(&err)
	switch {
	case call.verb > C.HL_UCT_CLOSE:
		return ofProcess(call)
	case call.verb > C.HL_UCT_DESTROY:
		if i := interfaces.Get(uintptr(call.object)); i != nil {
			return i.dispatch(call)
		}
	default:
		if e := endpoints.Get(uintptr(call.object)); e != nil {
			return e.dispatch(call)
		}
	}
	return 0, cabi.Invalid("UCX used an interface or an endpoint that has been closed")
}

func nameAt(name unsafe.Pointer) endpoint.Name { return (*endpoint.ShortName)(name).Name() }

func ofProcess(call *C.struct_hl_uct_call) (status, error) {
	switch call.verb {
	case C.HL_UCT_REGISTER:
		first, err := locate(0, uintptr(call.buffer), 1)
		if err != nil {
			return 0, err
		}
		first.Size = uint64(call.size)
		call.key = C.uint64_t(endpoint.Register(first, int(call.id)))
	case C.HL_UCT_DEREGISTER:
		endpoint.Deregister(uint64(call.key), call.id != 0)
	case C.HL_UCT_VENDOR:
		if !endpoint.HasDriver() {
			return C.HL_NO_DRIVER, nil
		}
		device, err := core.DeviceAt(uintptr(call.buffer))
		if device.Ordinal() >= 0 {
			cabi.UsesGPU()
		}
		return vendors[device.Vendor()], err
	case C.HL_UCT_COPY:
		return ok, endpoint.Copy(uintptr(call.address), uintptr(call.buffer), uint64(call.size))
	case C.HL_UCT_REACH:
		reachable, local := nameAt(call.name).Reach()
		return bitIf(reachable, C.HL_REACHABLE) | bitIf(local, C.HL_LOCAL), nil
	case C.HL_UCT_LIST_DEVICES:
		return listDevices((*[C.HL_UCT_DEVICES]C.struct_hl_uct_device)(call.out))
	case C.HL_UCT_OPEN:
		i, err := openInterface(C.GoString((*C.char)(call.name)), (*port)(call.out))
		if err != nil {
			return 0, err
		}
		return status(interfaces.Add(i)), nil
	}
	return ok, nil
}

func (i *iface) dispatch(call *C.struct_hl_uct_call) (status, error) {
	if call.verb == C.HL_UCT_CLOSE {
		interfaces.Remove(uintptr(call.object))
		i.close()
		return ok, nil
	}
	i.Lock()
	defer i.Unlock()
	switch i.due(); call.verb { // the link may hold a frame back for the next poll
	case C.HL_UCT_PROGRESS:
		i.port.peers = C.int(len(i.peers))
		return status(i.progress()), nil
	case C.HL_UCT_ARM:
		return bitIf(!i.arm(), busy), nil
	case C.HL_UCT_IS_FLUSHED:
		return bitIf(!i.isFlushed(), inProgress), nil
	case C.HL_UCT_FENCE_ALL:
		for e := range i.eps {
			e.fence()
		}
		return ok, nil
	}
	e, err := i.connect(nameAt(call.name), (*state)(call.out))
	if err != nil {
		return 0, err
	}
	e.handle = endpoints.Add(e)
	return status(e.handle), nil
}

func (e *ep) dispatch(call *C.struct_hl_uct_call) (status, error) {
	if call.verb == C.HL_UCT_DESTROY {
		e.destroy()
		return ok, nil
	}
	e.iface.Lock()
	defer e.iface.Unlock()
	switch e.iface.due(); call.verb {
	case C.HL_UCT_NUDGE:
		e.peer.sender.tell(tagNudge)
	case C.HL_UCT_SEND:
		e.sent = e.peer.send(uint64(call.id), int(call.size))
	case C.HL_UCT_KNOCK:
		e.knock()
	case C.HL_UCT_FENCE:
		e.fence()
	case C.HL_UCT_FLUSH, C.HL_UCT_CANCEL:
		return e.flush(call.callback, call.verb == C.HL_UCT_CANCEL, call.id != 0), nil
	default:
		return e.translate(call)
	}
	return ok, nil
}

// translate starts a put, a get or an atomic. One that is copied, or has no result, is done as far as its caller can tell.
func (e *ep) translate(call *C.struct_hl_uct_call) (status, error) {
	at, copied := endpoint.Remote{Key: uint64(call.key), Address: uint64(call.address)}, call.verb == C.HL_UCT_PUT_COPIED
	b, err := locate(uint64(call.own_key), uintptr(call.buffer), uint64(call.size))
	if err != nil {
		return 0, err
	}
	err = e.access(b, call.callback, at.OnGPU(), func(r *endpoint.Request) error {
		switch call.verb {
		case C.HL_UCT_ATOMIC:
			return e.end.Atomic(r, b, at, endpoint.Change{Kind: uint64(call.id), Operand: uint64(call.operand), Expected: uint64(call.expected)})
		case C.HL_UCT_GET:
			return e.end.Get(r, b, at)
		}
		return e.end.Put(r, b, at, copied)
	})
	return bitIf(!copied && (call.verb != C.HL_UCT_ATOMIC || call.buffer != 0), inProgress), err
}

func locate(key uint64, address uintptr, size uint64) (endpoint.Buffer, error) {
	b, err := endpoint.LocateIn(key, address, size)
	if b.GPU != nil {
		cabi.UsesGPU()
	}
	return b, err
}

// allocate returns memory that C may keep.
func allocate(size int) []byte { return unsafe.Slice((*byte)(C.malloc(C.size_t(size))), size) }

func release(b []byte) { C.free(unsafe.Pointer(unsafe.SliceData(b))) }

func bitIf(condition bool, bit status) status {
	if condition {
		return bit
	}
	return 0
}
