// Package ucxtl owns the UCX transport. The C in shim is built once for each UCX,
// holds its tables and its pending queues, and runs all of its callbacks, so none
// has Go beneath it. It calls cabi and core.
//
// An interface has one channel with each peer for active messages. An endpoint that
// puts or gets opens another, which the peer serves whether its worker progresses or not.
package ucxtl

// #include <stdlib.h>
// #include "call.h"
import "C"

import (
	"errors"
	"unsafe"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/core"
	"github.com/hetlink/hetlink/core/face"
)

type (
	callback = C.struct_hl_uct_callback
	gate     = C.int
	port     = C.struct_hl_uct_port
	status   = C.int64_t
)

const (
	maxMessage, maxInline, messageIDs, maxEvents = C.HL_UCT_MESSAGE, C.HL_UCT_INLINE, C.HL_UCT_MESSAGE_IDS, C.HL_UCT_EVENTS

	gateOpen, gateShut, gateWaiting   = C.HL_GATE_OPEN, C.HL_GATE_SHUT, C.HL_GATE_WAITING
	mayPut, mayGet, mayChange, keyGPU = C.HL_MAY_PUT, C.HL_MAY_GET, C.HL_MAY_CHANGE, C.HL_KEY_GPU

	ok, inProgress, busy = C.HL_UCS_OK, C.HL_UCS_INPROGRESS, C.HL_UCS_ERR_BUSY
)

var (
	interfaces cabi.Handles[iface]
	endpoints  cabi.Handles[endpoint]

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
		face.Report(err)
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

func nameAt(name unsafe.Pointer) face.Name { return (*face.ShortName)(name).Name() }

func ofProcess(call *C.struct_hl_uct_call) (status, error) {
	switch call.verb {
	case C.HL_UCT_REGISTER:
		key, err := register(uint64(call.buffer), uint64(call.size), int(call.id))
		call.key = C.uint64_t(key)
		return ok, err
	case C.HL_UCT_DEREGISTER:
		deregister(uint64(call.key), call.id != 0)
	case C.HL_UCT_VENDOR:
		if !face.HasDriver() {
			return C.HL_NO_DRIVER, nil
		}
		device, err := deviceAt(uintptr(call.buffer))
		return vendors[device.Vendor()], err
	case C.HL_UCT_COPY:
		return ok, face.Copy(uintptr(call.address), uintptr(call.buffer), uint64(call.size))
	case C.HL_UCT_REACH:
		reachable, local := nameAt(call.name).Reach()
		return bitIf[status](reachable, C.HL_REACHABLE) | bitIf[status](local, C.HL_LOCAL), nil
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
	switch call.verb {
	case C.HL_UCT_PROGRESS:
		i.port.peers = C.int(len(i.peers))
		return status(i.progress()), nil
	case C.HL_UCT_ARM:
		return bitIf[status](!i.arm(), busy), nil
	case C.HL_UCT_IS_FLUSHED:
		return bitIf[status](!i.isFlushed(), inProgress), nil
	case C.HL_UCT_FENCE_ALL:
		for e := range i.eps {
			e.fence()
		}
		return ok, nil
	}
	e, err := i.connect(nameAt(call.name), (*gate)(call.out))
	if err != nil {
		return 0, err
	}
	e.handle = endpoints.Add(e)
	return status(e.handle), nil
}

func (e *endpoint) dispatch(call *C.struct_hl_uct_call) (status, error) {
	if call.verb == C.HL_UCT_DESTROY {
		e.destroy()
		return ok, nil
	}
	e.iface.Lock()
	defer e.iface.Unlock()
	h, buffer := head{key: uint64(call.key), address: uint64(call.address), size: uint64(call.size)}, uintptr(call.buffer)
	switch call.verb {
	case C.HL_UCT_SEND:
		e.sent = e.peer.send(uint64(call.id), int(call.size))
	case C.HL_UCT_KNOCK:
		e.knock()
	case C.HL_UCT_FENCE:
		e.fence()
	case C.HL_UCT_FLUSH, C.HL_UCT_CANCEL:
		return e.flush(call.callback, call.verb == C.HL_UCT_CANCEL, call.id != 0), nil
	case C.HL_UCT_ATOMIC:
		return e.change(h, change{uint64(call.id), uint64(call.operand), uint64(call.expected)}, buffer, call.callback), nil
	case C.HL_UCT_GET:
		return e.access(tagGet, h, false, buffer, call.callback)
	default:
		return e.access(tagPut, h, call.verb == C.HL_UCT_PUT_COPIED, buffer, call.callback)
	}
	return ok, nil
}

func deviceAt(address uintptr) (core.Device, error) {
	device, err := core.DeviceAt(address)
	if device.Ordinal() >= 0 {
		cabi.UsesGPU()
	}
	return device, err
}

func onGPU(address uintptr) (bool, error) {
	device, err := deviceAt(address)
	return device.Ordinal() >= 0, err
}

// allocate returns memory that C may keep.
func allocate(size int) []byte { return unsafe.Slice((*byte)(C.malloc(C.size_t(size))), size) }

func release(b []byte) { C.free(unsafe.Pointer(unsafe.SliceData(b))) }

func bitIf[T status | uint64](condition bool, bit T) T {
	if condition {
		return bit
	}
	return 0
}
