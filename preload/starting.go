package preload

// #include <stdlib.h>
// #include "call.h"
import "C"

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/cabi/nccl"
	"github.com/hetlink/hetlink/core"
)

// starting is a non-blocking init. Its caller needs a handle before anyone knows
// whether that will be ours or the vendor's, and so gets a cell that will hold either.
type starting struct {
	cancel context.CancelCauseFunc
	done   chan struct{}
	err    error
}

var (
	starts sync.Map // by the cell's handle

	errGivenUp = fmt.Errorf("%w: the communicator was aborted while its ranks were joining", core.ErrRemote)
)

// start joins in the background. The cell is never freed, so a stale handle does no harm.
func (in *initCall) start() error {
	cell := (*atomic.Uintptr)(C.calloc(1, 8))
	handle := uintptr(unsafe.Pointer(cell)) | C.HL_CELL | cabi.Mark
	ctx, cancel := context.WithCancelCause(context.Background())
	s := &starting{cancel: cancel, done: make(chan struct{})}
	starts.Store(handle, s)
	givenOut.Store(handle, nil)
	// The vendor may keep the address at which it was to leave its handle.
	*in.out, in.out = handle, (*uintptr)(C.calloc(1, 8))
	go func() {
		defer close(s.done)
		defer cabi.Recover(&s.err)
		if s.err = in.join(ctx); s.err == nil && in.vendorID != nil {
			s.err = in.joinVendor()
		}
		if s.err == nil || errors.Is(s.err, nccl.ErrInProgress) {
			s.err = nil
			cell.Store(*in.out)
			starts.Delete(handle)
		}
	}()
	return nccl.ErrInProgress
}

// settle takes a call on a cell that is still empty. If it is full afterwards, the shim makes the call.
func settle(call *C.struct_hl_call) error {
	value, found := starts.Load(uintptr(call.comm))
	if !found {
		if (*atomic.Uintptr)(unsafe.Add(nil, call.comm&C.HL_CELL_ADDRESS)).Load() != 0 {
			return nil
		}
		return request(call).NoCommunicator()
	}
	s, verb, result := value.(*starting), call.op, (*C.int)(call.out)
	if verb == C.HL_ABORT {
		s.cancel(errGivenUp)
	}
	if verb == C.HL_ASYNC_ERROR && result != nil {
		select {
		case <-s.done:
			*result = report(call, s.err)
		default:
			*result = C.NCCL_IN_PROGRESS
		}
		return nil
	}
	if <-s.done; verb == C.HL_ABORT || verb == C.HL_DESTROY {
		starts.Delete(uintptr(call.comm))
		return nil
	}
	return s.err
}
