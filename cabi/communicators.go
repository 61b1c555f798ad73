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

// call is a hetlink_call in Go's memory.
type call struct {
	core.Call
	kind      C.hetlink_kind
	op        core.Op
	root      int
	transfers []core.Transfer
}

// mostInArray bounds the transfers of an exchange, and the calls that start together.
const mostInArray = 1 << 24

// readCall appends any transfers to room. It relies on hetlink.h having the core's codes.
func readCall(from *C.hetlink_call, stream C.uintptr_t, room []core.Transfer) (k call, err error) {
	switch {
	case from.kind > C.HETLINK_ALL_TO_ALL:
		return k, Invalid("%d is not a hetlink_kind", int32(from.kind))
	case from._type > C.HETLINK_FLOAT8_E5M2_FNUZ:
		return k, Invalid("%d is not a hetlink_type", int32(from._type))
	case from.op > C.HETLINK_AVERAGE:
		return k, Invalid("%d is not a hetlink_op", int32(from.op))
	case from.kind < C.HETLINK_EXCHANGE:
	case (from.send == nil && from.count > 0) || from.count > mostInArray:
		return k, Invalid("the array of transfers is NULL, or has more than %d", mostInArray)
	default:
		transfers := unsafe.Slice((*C.hetlink_transfer)(from.send), from.count)
		for i := range transfers {
			t := &transfers[i]
			room = append(room, core.Transfer{Peer: int(t.peer), Sends: t.sends != 0, Address: wordAt(&t.buffer), Bytes: uint64(t.size)})
		}
	}
	data := core.Call{Send: uintptr(wordAt(&from.send)), Receive: uintptr(wordAt(&from.receive)), Count: uint64(from.count), Type: core.Type(from._type), Stream: uintptr(stream)}
	return call{data, from.kind, core.Op(from.op), int(from.root), room}, nil
}

// wordAt never holds the value as a pointer, since Go ends a process that has one to the first page.
func wordAt(p *unsafe.Pointer) uint64 { return *(*uint64)(unsafe.Pointer(p)) }

func (k *call) run(comm *core.Communicator) error {
	switch k.kind {
	case C.HETLINK_ALL_REDUCE:
		return comm.AllReduce(k.Call, k.op)
	case C.HETLINK_REDUCE:
		return comm.Reduce(k.Call, k.op, k.root)
	case C.HETLINK_REDUCE_SCATTER:
		return comm.ReduceScatter(k.Call, k.op)
	case C.HETLINK_ALL_GATHER:
		return comm.AllGather(k.Call)
	case C.HETLINK_BROADCAST:
		return comm.Broadcast(k.Call, k.root)
	case C.HETLINK_ALL_TO_ALL:
		return comm.ExchangeAs(core.Pattern{Kind: core.UnevenAllToAll}, k.transfers, k.Stream)
	default:
		return comm.Exchange(k.transfers, k.Stream)
	}
}

func makeCall(c *apiCall, comm *core.Communicator) error {
	list := TransferLists.Get()
	defer TransferLists.Put(list)
	k, err := readCall((*C.hetlink_call)(c.token), c.stream, (*list)[:0])
	if err != nil {
		return err
	}
	*list = k.transfers
	return k.run(comm)
}
