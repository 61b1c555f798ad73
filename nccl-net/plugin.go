// Package ncclnet owns the NCCL and RCCL net plugin: each of NCCL's
// connections is a plain endpoint. The C in shim adapts each version of the
// interface to one struct, and polls finished requests. It calls cabi and endpoint.
package ncclnet

// #include "call.h"
import "C"

import (
	"errors"
	"fmt"
	"sync"
	"unsafe"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/core/endpoint"
)

type call = C.struct_hl_net_call

// quiet is an error that needs no line in NCCL's log.
type quiet struct{ error }

func (r quiet) Unwrap() error { return r.error }

//export hlgo_net
func hlgo_net(c *C.struct_hl_net_call) C.int {
	err := dispatch(c)
	if err == nil {
		return C.NCCL_SUCCESS
	}
	if !errors.As(err, new(quiet)) {
		say(c, "%v", err)
	}
	return C.int(cabi.NCCLCode(err))
}

// say leaves a line for NCCL's log.
func say(c *call, format string, args ...any) {
	cabi.CopyString(unsafe.Pointer(c.message), C.HL_ERROR_SIZE, fmt.Sprintf(format, args...))
}

func dispatch(c *call) (err error) {
	defer cabi.Recover(&err)
	if c.verb <= C.HL_NET_CONNECT {
		return setUp(c)
	}
	switch c.verb {
	case C.HL_NET_TUNE:
		costs := unsafe.Slice((*float32)(c.costs), c.count*c.protocols)
		*(*C.int)(c.out) = C.int(tune(int(c.hosts), int(c.ranks), uint64(*c.sizes), costTable{costs, int(c.protocols)}))
		return nil
	case C.HL_NET_ACCEPT, C.HL_NET_CLOSE_LISTENER:
		return useListener(c)
	}
	var conn *connection
	if c.connection != nil {
		conn = connections.Get(uintptr(c.connection.handle))
	}
	switch {
	case conn == nil && c.verb == C.HL_NET_CLOSE && c.connection == nil:
	case conn == nil:
		return cabi.Invalid("%p is not an open connection", c.connection)
	case c.verb == C.HL_NET_POLL:
		conn.Poll()
	case c.verb == C.HL_NET_FAILURE:
		return conn.failure(conn.Err())
	case c.verb == C.HL_NET_RELEASE:
		return conn.release(uintptr(c.region))
	case c.verb == C.HL_NET_ENROLL:
		return conn.enroll(c)
	case c.verb == C.HL_NET_CLOSE:
		conn.close()
	default:
		return conn.post(c)
	}
	return nil
}

// settingUp guards devices and dials. No call that moves data takes it.
var settingUp sync.Mutex

func setUp(c *call) error {
	settingUp.Lock()
	defer settingUp.Unlock()
	switch c.verb {
	case C.HL_NET_INIT:
		return initialize(c)
	case C.HL_NET_FINALIZE:
		return finalize(uintptr(c.context))
	case C.HL_NET_DEVICES:
		*(*C.int)(c.out) = C.int(devices.visible)
		return nil
	case C.HL_NET_MERGE:
		if c.count < 1 || c.count > C.HL_NET_MERGED {
			return cabi.Invalid("a virtual device has 1 to %d members, not %d", C.HL_NET_MERGED, c.count)
		}
		index, err := devices.merge(unsafe.Slice((*int32)(c.numbers), c.count))
		*(*C.int)(c.out) = C.int(index)
		return err
	case C.HL_NET_CONNECT:
		*(*uintptr)(c.out) = 0
	}
	switch {
	case c.device < 0 || int(c.device) >= len(devices.list):
		return cabi.Invalid("there is no device %d; there are %d", c.device, devices.visible)
	case c.verb == C.HL_NET_LISTEN:
		return devices.list[c.device].listen(c)
	case c.verb == C.HL_NET_CONNECT:
		return devices.list[c.device].connect(c)
	}
	devices.list[c.device].describe(bool(c.has_tuner) && c.version >= tunedFrom, (*C.struct_hl_device)(c.out))
	return nil
}

// communicator is what init returns from version 11 on.
type communicator struct{ trafficClass int }

var communicators cabi.Handles[communicator]

func initialize(c *call) error {
	interfaces, err := endpoint.Interfaces(true)
	if err != nil {
		return err
	}
	say(c, "using %s", devices.start(interfaces, c.out != nil))
	*c.may_merge, *c.has_dmabuf = C.bool(devices.mayMerge()), C.bool(devices.has(dmaBufPointer))
	if c.out != nil {
		*(*uintptr)(c.out) = communicators.Add(&communicator{int(c.traffic_class)})
	}
	return nil
}

func finalize(context uintptr) error {
	if context == 0 {
		return nil // NCCL 2.28 finalizes after an init that failed
	}
	if !communicators.Remove(context) {
		return cabi.Invalid("%#x is not a context that init returned", context)
	}
	abandonDials(context)
	devices.users--
	return nil
}
