package cabi

// #include "api.h"
import "C"

import (
	"context"
	"errors"
	"unsafe"

	"github.com/hetlink/hetlink/core"
)

// apiCall is a call of hetlink.h.
type apiCall C.struct_hl_api_call

var verbs = [C.HL_API_VERBS]func(*apiCall) error{
	C.HL_USE_LEVEL_ZERO:      func(c *apiCall) error { return core.UseLevelZero(uintptr(c.context), uintptr(c.device)) },
	C.HL_LISTEN:              listen,
	C.HL_ACCEPT:              on(&listeners, "listener", accept),
	C.HL_LISTENER_CLOSE:      ending(&listeners, "listener", func(ls *core.Listener) error { ls.Close(); return nil }),
	C.HL_DIAL:                dial,
	C.HL_SEND:                on(&channels, "channel", posting((*core.Channel).Send)),
	C.HL_RECEIVE:             on(&channels, "channel", posting((*core.Channel).Receive)),
	C.HL_WAIT:                waitForAny,
	C.HL_CHANNEL_CLOSE:       ending(&channels, "channel", func(c *core.Channel) error { return c.Close(context.Background()) }),
	C.HL_CHANNEL_ABORT:       ending(&channels, "channel", func(c *core.Channel) error { c.Abort(errAborted); return nil }),
	C.HL_DEREGISTER:          func(c *apiCall) error { core.Deregister(uintptr(c.buffer), uint64(c.size)); return nil },
	C.HL_NEW_ID:              newID,
	C.HL_JOIN:                join,
	C.HL_CALL:                on(&communicators, "communicator", makeCall),
	C.HL_COMMUNICATOR_STATUS: on(&communicators, "communicator", func(_ *apiCall, c *core.Communicator) error { return c.Err() }),
	C.HL_COMMUNICATOR_CLOSE:  ending(&communicators, "communicator", (*core.Communicator).Close),
	C.HL_COMMUNICATOR_ABORT:  ending(&communicators, "communicator", func(c *core.Communicator) error { c.Abort(); return nil }),
	C.HL_GROUP_JOIN:          meet,
	C.HL_GROUP_USE_GPU:       on(&groups, "group", useGPU),
	C.HL_GROUP_START:         on(&groups, "group", start),
	C.HL_GROUP_SEND:          on(&groups, "group", sendTagged),
	C.HL_GROUP_RECEIVE:       on(&groups, "group", receiveTagged),
	C.HL_GROUP_STATUS:        on(&groups, "group", func(_ *apiCall, g *core.Group) error { return g.Err() }),
	C.HL_GROUP_ABORT:         on(&groups, "group", abortGroup),
	C.HL_GROUP_CLOSE:         on(&groups, "group", closeGroup),
	C.HL_EXPERTS_MEASURE:     on(&groups, "group", measureExperts),
	C.HL_EXPERTS_START:       on(&groups, "group", startExperts),
	C.HL_EXPERTS_FINISH:      on(&groups, "group", finishExperts),
}

var statuses = map[error]C.int{
	core.ErrArgument:    C.HETLINK_ERROR_ARGUMENT,
	core.ErrUsage:       C.HETLINK_ERROR_USAGE,
	core.ErrRemote:      C.HETLINK_ERROR_REMOTE,
	core.ErrDevice:      C.HETLINK_ERROR_DEVICE,
	core.ErrUnsupported: C.HETLINK_ERROR_UNSUPPORTED,
}

//export hlgo_api
func hlgo_api(call *C.struct_hl_api_call) C.int {
	err := Guard(func() error { return verbs[call.verb]((*apiCall)(call)) })
	if err == nil {
		return C.HETLINK_OK
	}
	if errors.Is(err, errPending) {
		return C.HETLINK_PENDING
	}
	CopyString(unsafe.Pointer(call.error), C.HL_ERROR_SIZE, C.GoString(call.name)+": "+err.Error())
	if status, known := statuses[core.Kind(err)]; known {
		return status
	}
	return C.HETLINK_ERROR_SYSTEM
}

func (c *apiCall) notA(what string) error {
	return Invalid("%#x is not a %s, or has ended", c.handle, what)
}

// on gives f the object behind the call's handle.
func on[T any](handles *Handles[T], what string, f func(*apiCall, *T) error) func(*apiCall) error {
	return func(c *apiCall) error {
		object := handles.Get(uintptr(c.handle))
		if object == nil {
			return c.notA(what)
		}
		return f(c, object)
	}
}

// ending keeps the handle alive during f, so that another thread can abort.
func ending[T any](handles *Handles[T], what string, f func(*T) error) func(*apiCall) error {
	return on(handles, what, func(c *apiCall, object *T) error {
		defer handles.Remove(uintptr(c.handle))
		return f(object)
	})
}

// giving puts a handle for the new object where the caller wants it.
func giving[T any](c *apiCall, handles *Handles[T], create func() (*T, error)) error {
	if c.out == nil {
		return Invalid("the pointer for the handle is NULL")
	}
	*c.out = 0
	object, err := create()
	if err == nil {
		*c.out = C.uint64_t(handles.Add(object))
	}
	return err
}
