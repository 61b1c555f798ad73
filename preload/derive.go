package preload

// #include "call.h"
import "C"

import (
	"cmp"
	"context"
	"errors"
	"unsafe"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/core"
)

// shrinkAbort is NCCL_SHRINK_ABORT.
const shrinkAbort = 1

// derive is ncclCommSplit, ncclCommShrink and ncclCommGrow. A child whose ranks form one island is the vendor's.
func (c *communicator) derive(call *C.struct_hl_call) error {
	in, err := newInit(call)
	if err != nil {
		return err
	}
	in.parent, in.member = &c.Communicator, c.Member
	in.offer(c.library)
	if call.verb == C.HL_GROW {
		return c.grow(call, in)
	}
	color, key, flags := int32(call.color), int32(call.key), call.op
	var excluded []int
	if call.verb == C.HL_SHRINK {
		if call.excluded == nil || call.nranks <= 0 || int(call.nranks) >= c.Member.Size || flags&^shrinkAbort != 0 {
			return cabi.Invalid("shrinking needs a list of 1 to %d ranks, and flags of 0 or NCCL_SHRINK_ABORT", c.Member.Size-1)
		}
		for _, rank := range unsafe.Slice(call.excluded, call.nranks) {
			excluded = append(excluded, int(rank))
		}
	}
	in.meet = func(context.Context) (core.Child, error) {
		if excluded == nil {
			return c.Split(color, key, in.member.Library)
		}
		return c.Shrink(excluded, flags == shrinkAbort, in.member.Library)
	}
	return submitInits(call, in)
}

// grow is for a rank that has a communicator already. As in NCCL, only the one that made the id needs to know it.
func (c *communicator) grow(call *C.struct_hl_call, in *initCall) error {
	if call.rank != -1 {
		return cabi.Invalid("a rank of the old communicator keeps its place and must give -1, not %d", call.rank)
	}
	size, id := int(call.nranks), (*core.ID)(nil)
	if call.id != nil {
		id = new(core.ID)
		*id = *(*core.ID)(unsafe.Pointer(call.id))
	}
	in.meet = func(context.Context) (core.Child, error) {
		child, err := c.Grow(size, cmp.Or(id, c.growing.Load()), in.member.Library)
		if !errors.Is(err, core.ErrArgument) {
			c.growing.Store(nil)
		}
		return child, err
	}
	return submitInits(call, in)
}

// initAll is ncclCommInitAll in a process without a vendor's library.
func initAll(call *C.struct_hl_call) error {
	count := int(call.nranks)
	if call.out == nil || count < 1 {
		return cabi.Invalid("the array for the communicators is NULL, or their number is not positive")
	}
	current, err := cabi.CurrentDevice()
	if err != nil {
		return err
	}
	id, err := core.NewID()
	if err != nil {
		return err
	}
	var inits []*initCall
	for rank, out := 0, unsafe.Slice((*uintptr)(call.out), count); rank < count; rank++ {
		ordinal := rank
		if call.devices != nil {
			ordinal = int(unsafe.Slice(call.devices, count)[rank])
		}
		in := &initCall{out: &out[rank], member: core.Member{Rank: rank, Size: count}}
		if in.member.Device, err = current.Sibling(ordinal); err != nil {
			return err
		}
		out[rank], inits = 0, append(inits, in.with(id))
	}
	return submitInits(call, inits...)
}
