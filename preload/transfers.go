package preload

// #include "call.h"
import "C"

import (
	"errors"
	"math/bits"
	"sync"
	"unsafe"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/core"
)

// maxBytes is what core allows in one buffer. Checking it here keeps sums from overflowing.
const maxBytes = 1 << 40

var inPlace sync.Once

// transfers spells a call out as sends and receives, so that it matches the
// same exchange made of those on another rank.
func (c *communicator) transfers(call *C.struct_hl_call) (list []core.Transfer, err error) {
	t, err := c.elementType(call._type)
	if err != nil {
		return nil, err
	}
	bytes := func(count C.size_t) uint64 {
		high, low := bits.Mul64(uint64(count), uint64(t.Size()))
		if high != 0 || low >= maxBytes {
			err = cabi.Invalid("a count of %d is too large: a buffer must be under 1 TiB", count)
		}
		return low
	}
	add := func(sends bool, peer int, offset, size uint64) {
		buffer, role := call.receive, "receive"
		if sends {
			buffer, role = call.send, "send"
		}
		if buffer == 0 && size > 0 {
			err = cabi.Invalid("the %s buffer is NULL", role)
		}
		list = append(list, core.Transfer{Peer: peer, Sends: sends, Address: uint64(buffer) + offset, Bytes: size})
	}
	size, peer, ranks := bytes(call.count), int(call.root), c.member.Size
	if peer < 0 || peer >= ranks {
		return nil, cabi.Invalid("peer or root %d is not one of the ranks 0 to %d", peer, ranks-1)
	}
	switch call.verb {
	case C.HL_SEND, C.HL_RECV:
		add(call.verb == C.HL_SEND, peer, 0, size)
	case C.HL_GATHER, C.HL_SCATTER:
		add(call.verb == C.HL_GATHER, peer, 0, size)
		for rank := 0; rank < ranks && c.member.Rank == peer; rank++ {
			add(call.verb == C.HL_SCATTER, rank, uint64(rank)*size, size)
		}
	case C.HL_ALL_TO_ALL:
		switch from, to, total := uint64(call.send), uint64(call.receive), uint64(ranks)*size; {
		case ranks == 1 || from >= to+total || to >= from+total:
		case from == to: // NCCL takes it too, and benchmarks time it
			inPlace.Do(func() { core.Report(errors.New("an all-to-all in place has no defined result, as in NCCL")) })
		default:
			return nil, cabi.Invalid("the send buffer at %#x and the receive buffer at %#x overlap", from, to)
		}
		for rank := range ranks {
			add(true, rank, uint64(rank)*size, size)
			add(false, rank, uint64(rank)*size, size)
		}
	default:
		for side, uneven := range call.uneven {
			if uneven.counts == nil || uneven.offsets == nil {
				return nil, cabi.Invalid("an array of counts or of displacements is NULL")
			}
			for rank, count := range unsafe.Slice(uneven.counts, ranks) {
				add(side == 0, rank, bytes(unsafe.Slice(uneven.offsets, ranks)[rank]), bytes(count))
			}
		}
	}
	return list, err
}

func (c *communicator) transfer(call *C.struct_hl_call) error {
	list, err := c.transfers(call)
	switch {
	case err != nil:
		return err
	case call.group == nil:
		return c.Exchange(list, uintptr(call.stream))
	}
	groupAt(call.group).batchOf(c).add(list, uintptr(call.stream))
	return nil
}
