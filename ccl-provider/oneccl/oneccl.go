// Package oneccl owns oneCCL's C API. The C in shim exports it, both by name and
// as a plugin, and does all the talking to SYCL, whose exceptions must not meet
// Go's frames. It calls cabi and core.
//
// The shim gives each call a core.List in place of its queue. A call on the memory of that list's GPU
// goes there and returns at once. Any other waits for the list, and has ended when it returns.
package oneccl

// #include "call.h"
import "C"

import (
	"cmp"
	"context"
	"slices"
	"sync/atomic"
	"unsafe"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/cabi/calls"
	"github.com/hetlink/hetlink/cabi/nccl"
	"github.com/hetlink/hetlink/core"
)

// communicator is what an onecclComm_t stands for.
type communicator struct {
	calls.Communicator
	device  int // SYCL's index
	aborted atomic.Bool

	launched chan struct{} // wakes watch
	ended    context.Context
	end      context.CancelFunc
}

func newCommunicator(made *core.Communicator, member core.Member, device int) *communicator {
	c := &communicator{Communicator: calls.Communicator{Communicator: made, API: api, Member: member}, device: device, launched: make(chan struct{}, 1)}
	c.ended, c.end = context.WithCancel(context.Background())
	go c.watch()
	return c
}

// group is the calls that one thread has deferred until onecclGroupEnd.
type group struct {
	calls.Group
	joins calls.Joins
	used  []*communicator
}

var (
	api = calls.API{Prefix: "oneccl", Types: slices.Index(nccl.Types, core.BFloat16) + 1, Packed: true, WideScalar: true}

	communicators cabi.Handles[communicator]
	groups        calls.Groups[group]

	// By ncclResult_t. oneCCL has no code for another rank's failure.
	codes = map[int]C.int{
		C.NCCL_INVALID_ARGUMENT: C.CCL_INVALID_ARGUMENT, C.NCCL_INVALID_USAGE: C.CCL_INVALID_USAGE, C.NCCL_DEVICE_ERROR: C.CCL_GPU_FAILURE,
	}
)

//export hlgo_ccl
func hlgo_ccl(call *C.struct_hl_ccl_call) C.int {
	if err := dispatch(call); err != nil {
		return cmp.Or(codes[request(call).Report(err)], C.CCL_SYSTEM_ERROR)
	}
	return C.CCL_SUCCESS
}

func request(call *C.struct_hl_ccl_call) *calls.Request {
	return (*calls.Request)(unsafe.Pointer(call))
}

func dispatch(call *C.struct_hl_ccl_call) (err error) {
	defer cabi.Recover(&err)
	switch call.verb {
	case C.HL_CCL_GET_ID:
		return newID(call)
	case C.HL_CCL_INIT:
		return initRank(call)
	case C.HL_CCL_LEAVE:
		core.Exit(true)
		return nil
	case C.HL_CCL_GROUP_END:
		return groups.End(request(call), func(g *group) error {
			defer func() {
				noteAborts(call, g.used...)
				for _, c := range g.used {
					c.expect()
				}
				g.used = slices.Delete(g.used, 0, len(g.used))
			}()
			return cmp.Or(g.joins.Run(), g.Run())
		})
	}
	comm := communicators.Get(uintptr(call.comm))
	if comm == nil {
		return request(call).NoCommunicator()
	}
	defer noteAborts(call, comm)
	if call.verb < C.HL_CREATE_OP {
		return comm.submit(call)
	}
	return comm.manage(call)
}

// noteAborts excuses a failure if the program has aborted a communicator, and no other has failed.
func noteAborts(call *C.struct_hl_ccl_call, used ...*communicator) {
	call.aborted = C.bool(slices.ContainsFunc(used, func(c *communicator) bool { return c.aborted.Load() }) &&
		!slices.ContainsFunc(used, func(c *communicator) bool { return !c.aborted.Load() && c.Err() != nil }))
}

// submit takes a call that moves data.
func (c *communicator) submit(call *C.struct_hl_ccl_call) error {
	stream, err := c.streamFor(uintptr(call.stream), uintptr(call.send), uintptr(call.receive))
	if err != nil {
		return err
	}
	call.stream = C.uintptr_t(stream)
	r := request(call)
	g := groups.Of(r)
	if g == nil {
		defer c.expect()
		return c.Submit(r, nil)
	}
	g.used = append(g.used, c)
	return c.Submit(r, &g.Group)
}

func (c *communicator) manage(call *C.struct_hl_ccl_call) error {
	switch call.verb {
	case C.HL_CCL_SPLIT:
		return c.split(call)
	case C.HL_CCL_DEVICE:
		return c.tellDevice((*C.int)(call.out))
	case C.HL_CCL_ASYNC_ERROR:
		return c.Err()
	case C.HL_CCL_FINALIZE:
		err := c.Flush()
		c.notice(err)
		return err
	case C.HL_CCL_DESTROY:
		defer communicators.Remove(uintptr(call.comm))
		c.notice(c.Finalize()) // before Close lets the queue go on
		c.end()
		return c.Close()
	case C.HL_CCL_ABORT: // the handle stays, for a thread that was about to call
		c.aborted.Store(true)
		c.end()
		c.Abort()
		return nil
	}
	return c.Manage(request(call))
}

func (c *communicator) tellDevice(out *C.int) error {
	switch {
	case out == nil:
		return calls.ErrNoResult
	case c.Member.Device.Ordinal() < 0:
		return nccl.Errorf(C.NCCL_INVALID_USAGE, "the communicator has no GPU, because onecclSetDevice did not come before it")
	}
	*out = C.int(c.device)
	return nil
}
