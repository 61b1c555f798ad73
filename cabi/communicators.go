package cabi

// #include "api.h"
import "C"

import (
	"context"
	"unsafe"

	"github.com/hetlink/hetlink/core"
)

var (
	communicators Handles[core.Communicator]

	errNoID = Invalid("the pointer to the id is NULL")
)

// TransferLists are room for the transfers of one call.
var TransferLists Spares[[]core.Transfer]

func newID(c *apiCall) (err error) {
	if c.token == nil {
		return errNoID
	}
	*(*core.ID)(c.token), err = core.NewID()
	return err
}

func join(c *apiCall) error {
	return giving(c, &communicators, func() (*core.Communicator, error) {
		if c.token == nil {
			return nil, errNoID
		}
		device, err := CurrentDevice()
		if err != nil {
			return nil, err
		}
		joined, _, err := core.Join(context.Background(), *(*core.ID)(c.token), core.Member{Rank: int(c.rank), Size: int(c.ranks), Device: device})
		return joined, err
	})
}

// collective relies on hetlink.h having the core's codes.
func collective(c *apiCall, comm *core.Communicator) error {
	if c._type < 0 || c._type > C.HETLINK_FLOAT8_E5M2_FNUZ {
		return Invalid("%d is not a hetlink_type", c._type)
	}
	if c.op < 0 || c.op > C.HETLINK_AVERAGE {
		return Invalid("%d is not a hetlink_op", c.op)
	}
	call := core.Call{Send: uintptr(c.buffer), Receive: uintptr(c.receive), Count: uint64(c.size), Type: core.Type(c._type), Stream: uintptr(c.stream)}
	switch c.verb {
	case C.HL_API_ALL_REDUCE:
		return comm.AllReduce(call, core.Op(c.op))
	case C.HL_API_REDUCE:
		return comm.Reduce(call, core.Op(c.op), int(c.rank))
	case C.HL_API_REDUCE_SCATTER:
		return comm.ReduceScatter(call, core.Op(c.op))
	case C.HL_API_ALL_GATHER:
		return comm.AllGather(call)
	default:
		return comm.Broadcast(call, int(c.rank))
	}
}

func exchange(c *apiCall, comm *core.Communicator) error {
	const most = 1 << 24
	if (c.token == nil && c.size > 0) || c.size > most {
		return Invalid("the array of transfers is NULL, or has more than %d", most)
	}
	list := TransferLists.Get()
	defer TransferLists.Put(list)
	*list = (*list)[:0]
	for _, t := range unsafe.Slice((*C.hetlink_transfer)(c.token), c.size) {
		*list = append(*list, core.Transfer{Peer: int(t.peer), Sends: t.sends != 0, Address: uint64(uintptr(t.buffer)), Bytes: uint64(t.size)})
	}
	return comm.Exchange(*list, uintptr(c.stream))
}
