package preload

// #include "call.h"
import "C"

import (
	"cmp"
	"unsafe"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/cabi/calls"
)

// group is the calls that one thread has deferred until ncclGroupEnd.
type group struct {
	calls.Group
	inits []*initCall
}

var groups cabi.Slots[group]

func groupSlot(call *C.struct_hl_call) *uintptr { return (*uintptr)(unsafe.Pointer(call.group)) }

func (g *group) end() error {
	inits := g.inits
	g.inits = nil
	return cmp.Or(runInits(inits), g.Run())
}

// submit takes a call that moves data.
func (c *communicator) submit(call *C.struct_hl_call) error {
	r := calls.Request{
		Verb: calls.Verb(call.verb), Send: uintptr(call.send), Receive: uintptr(call.receive), Stream: uintptr(call.stream),
		Count: uint64(call.count), Type: int(call._type), Op: int(call.op), Root: int(call.root),
	}
	for side, uneven := range call.uneven {
		r.Shares[side] = calls.Shares{Counts: c.ByRank(unsafe.Pointer(uneven.counts)), Offsets: c.ByRank(unsafe.Pointer(uneven.offsets))}
	}
	if call.group == nil {
		return c.Submit(&r, nil)
	}
	return c.Submit(&r, &groups.At(groupSlot(call)).Group)
}
