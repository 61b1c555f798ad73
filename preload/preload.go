// Package preload owns the NCCL and RCCL API for communicators that mix
// islands. The C in shim exports that API, keeps the vendor's own handles
// away from here, and passes the rest in as one struct. It calls cabi and core.
package preload

// #include "call.h"
import "C"

import (
	"cmp"
	"errors"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/cabi/calls"
	"github.com/hetlink/hetlink/cabi/nccl"
	"github.com/hetlink/hetlink/core"
)

// communicator is what an ncclComm_t of ours stands for.
type communicator struct {
	calls.Communicator
	library nccl.Library            // for its children
	growing atomic.Pointer[core.ID] // from ncclCommGetUniqueId, until it is used
}

var (
	api = calls.API{Prefix: "nccl", Types: len(nccl.Types)}

	communicators cabi.Handles[communicator]
	givenOut      sync.Map // cells, and the vendor's handles
)

//export hlgo_nccl
func hlgo_nccl(call *C.struct_hl_call) C.int { return report(call, dispatch(call)) }

func request(call *C.struct_hl_call) *calls.Request { return (*calls.Request)(unsafe.Pointer(call)) }

// report gives an error to the log and to ncclGetLastError, and returns its code.
func report(call *C.struct_hl_call, err error) C.int {
	switch {
	case err == nil:
		return C.NCCL_SUCCESS
	case errors.Is(err, nccl.ErrInProgress):
		return C.NCCL_IN_PROGRESS
	}
	return C.int(request(call).Report(err))
}

func dispatch(call *C.struct_hl_call) (err error) {
	defer cabi.Recover(&err)
	switch call.verb {
	case C.HL_GET_ID:
		if call.out == nil {
			return cabi.Invalid("the pointer for the unique id is NULL")
		}
		*(*core.ID)(call.out), err = core.NewSharedID()
		return err
	case C.HL_INIT:
		return initRank(call)
	case C.HL_INIT_ALL:
		return initAll(call)
	case C.HL_SETTLE:
		return settle(call)
	case C.HL_RECOGNISE:
		if _, given := givenOut.Load(uintptr(call.comm)); given || communicators.Get(uintptr(call.comm)) != nil {
			*(*C.int)(call.out) = 1
		}
		return nil
	case C.HL_GROUP_END:
		return groups.End(request(call), (*group).end)
	}
	comm := communicators.Get(uintptr(call.comm))
	if comm == nil {
		return request(call).NoCommunicator()
	}
	if call.verb < C.HL_CREATE_OP {
		return comm.submit(call)
	}
	switch call.verb {
	case C.HL_SPLIT, C.HL_SHRINK, C.HL_GROW:
		return comm.derive(call)
	case C.HL_GET_GROWING_ID, C.HL_DEVICE, C.HL_ASYNC_ERROR:
		return comm.query(call)
	case C.HL_REVOKE:
		if call.op != 0 {
			return cabi.Invalid("the flags must be 0, not %d", call.op)
		}
		return comm.Revoke()
	case C.HL_FINALIZE:
		return comm.Finalize()
	case C.HL_DESTROY:
		// The handle lives on meanwhile, so that another thread can abort.
		defer communicators.Remove(uintptr(call.comm))
		return comm.Close()
	case C.HL_ABORT:
		defer communicators.Remove(uintptr(call.comm))
		comm.Abort()
		return nil
	}
	return comm.Manage(request(call))
}

func (c *communicator) query(call *C.struct_hl_call) error {
	out := (*C.int)(call.out)
	if out == nil {
		return calls.ErrNoResult
	}
	switch call.verb {
	case C.HL_GET_GROWING_ID:
		id, err := core.NewID()
		if *(*core.ID)(call.out) = id; err != nil {
			return err
		}
		c.growing.Store(&id)
	case C.HL_DEVICE:
		*out = C.int(c.Member.Device.Ordinal())
	case C.HL_ASYNC_ERROR:
		*out = report(call, c.Err())
	}
	return nil
}

// group is the calls that one thread has deferred until ncclGroupEnd.
type group struct {
	calls.Group
	inits []*initCall
}

var groups calls.Groups[group]

func (g *group) end() error {
	inits := g.inits
	g.inits = nil
	made := runInits(inits)
	return cmp.Or(nccl.Begun(made), g.Run(), made) // an init that is in progress must hide no error
}

// collectiveConfig is ncclCollConfig_t. What it leaves out only tunes NCCL's kernels.
type collectiveConfig struct {
	size     uint64
	magic    uint32
	_        [60]byte
	launched uintptr // an event
}

// configure records the event before the launch, as NCCL does under older drivers.
func (c *communicator) configure(config *collectiveConfig, stream uintptr) error {
	switch {
	case config == nil:
	case config.magic != configMagic:
		return cabi.Invalid("the ncclCollConfig_t was not set up with NCCL_COLLCONFIG_INITIALIZER")
	case config.size >= uint64(unsafe.Sizeof(*config)) && config.launched != 0:
		return c.Member.Device.Record(config.launched, stream)
	}
	return nil
}

// submit takes a call that moves data.
func (c *communicator) submit(call *C.struct_hl_call) error {
	if err := c.configure((*collectiveConfig)(call.config), uintptr(call.stream)); err != nil {
		return err
	}
	if g := groups.Of(request(call)); g != nil {
		return c.Submit(request(call), &g.Group)
	}
	return c.Submit(request(call), nil)
}
