// Package calls owns what NCCL's API and oneCCL's have in common: the calls that both
// have alike, and groups. Both use nccl's codes for types and reductions. It calls cabi and core.
package calls

// #define _GNU_SOURCE
// #include "../pytorch.h"
// #include "request.h"
import "C"

import (
	"cmp"
	"sync/atomic"
	"unsafe"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/cabi/nccl"
	"github.com/hetlink/hetlink/core"
	"github.com/hetlink/hetlink/internal/logging"
)

// The same FP8 codes mean other types on some AMD GPUs. But PyTorch gives them to the OCP types everywhere.
var fnuz = map[core.Type]core.Type{core.Float8E4M3: core.Float8E4M3FNUZ, core.Float8E5M2: core.Float8E5M2FNUZ}

// API is what tells the two apart.
type API struct {
	Prefix string // of its names
	Types  int    // how many of nccl.Types it has
	Packed bool   // the shares of its uneven all-to-all lie end to end, and need no offsets
	// Under PyTorch the scalar for a sum of bfloat16 is a float.
	WideScalar bool
}

// Communicator is what a handle of either API stands for.
type Communicator struct {
	*core.Communicator
	API     API
	Member  core.Member
	userOps userOps
}

// Request is the start of either API's call, with the API's own codes.
type Request C.struct_hl_request

// ErrNoResult refuses a call that has nowhere to leave its answer.
var ErrNoResult = cabi.Invalid("the pointer for the result is NULL")

// NoCommunicator refuses a request whose handle stands for nothing.
func (r *Request) NoCommunicator() error {
	return cabi.Invalid("%#x is not a communicator, or has been destroyed", r.comm)
}

// Report gives an error to the log and to the shim, and returns its ncclResult_t.
func (r *Request) Report(err error) int {
	logging.Report(err)
	cabi.CopyString(unsafe.Pointer(r.error), C.HL_ERROR_SIZE, C.GoString(r.name)+": "+err.Error())
	return cabi.NCCLCode(err)
}

// Submit runs a request that moves data or, unless the group is nil, leaves it to the group.
func (c *Communicator) Submit(r *Request, g *Group) error {
	t, err := c.elementType(r._type)
	switch {
	case err != nil:
	case r.verb <= C.HL_BROADCAST:
		err = c.collective(r, t, g)
	default:
		err = c.transfer(r, t, g)
	}
	if g != nil { // many programs check only its end
		g.refused = cmp.Or(g.refused, err)
	}
	if g != nil || r.stream != 0 {
		return err
	}
	return cmp.Or(err, c.Wait())
}

// Manage takes the other verbs of request.h.
func (c *Communicator) Manage(r *Request) error {
	switch {
	case r.verb == C.HL_CREATE_OP:
		return c.createOp(r)
	case r.verb == C.HL_DESTROY_OP:
		_, err := c.findOp(int(r.op), true)
		return err
	case r.verb == C.HL_DEREGISTER:
	case r.out == nil:
		return ErrNoResult
	case r.verb == C.HL_REGISTER: // data goes through the FIFOs, so there is nothing to keep
		*(*C.uintptr_t)(r.out) = r.send
	case r.verb == C.HL_COUNT:
		*(*C.int)(r.out) = C.int(c.Member.Size)
	case r.verb == C.HL_USER_RANK:
		*(*C.int)(r.out) = C.int(c.Member.Rank)
	}
	return nil
}

// Looking takes the loader's lock. Only a yes is kept, since PyTorch may be loaded later.
var sawPyTorch atomic.Bool

func underPyTorch() bool {
	if !sawPyTorch.Load() && bool(C.hl_has_pytorch()) {
		sawPyTorch.Store(true)
	}
	return sawPyTorch.Load()
}

func (c *Communicator) elementType(code C.int) (core.Type, error) {
	if code < 0 || int(code) >= c.API.Types {
		return 0, cabi.Invalid("%d is not an %sDataType_t", code, c.API.Prefix)
	}
	if other, differs := fnuz[nccl.Types[code]]; differs && c.Member.Device.FNUZ() && !underPyTorch() {
		return other, nil
	}
	return nccl.Types[code], nil
}
