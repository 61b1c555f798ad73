package calls

// #include "request.h"
import "C"

import (
	"math/bits"
	"unsafe"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/core"
)

// maxBytes is what core allows in one buffer. Checking it here keeps sums from overflowing.
const maxBytes = 1 << 40

// transfers spells a call out as sends and receives, so that it matches the
// same exchange made of those on another rank. It fills an empty list.
func (c *Communicator) transfers(list []core.Transfer, r *Request, t core.Type) (_ []core.Transfer, err error) {
	bytes := func(count C.size_t) uint64 {
		high, low := bits.Mul64(uint64(count), uint64(t.Size()))
		if high != 0 || low >= maxBytes {
			err = cabi.Invalid("a count of %d is too large: a buffer must be under 1 TiB", count)
		}
		return low
	}
	add := func(sends bool, peer int, offset, size uint64) {
		buffer, role := r.receive, "receive"
		if sends {
			buffer, role = r.send, "send"
		}
		if buffer == 0 && size > 0 {
			err = cabi.Invalid("the %s buffer is NULL", role)
		}
		list = append(list, core.Transfer{Peer: peer, Sends: sends, Address: uint64(buffer) + offset, Bytes: size})
	}
	size, peer, ranks := bytes(r.count), int(r.root), c.Member.Size
	if peer < 0 || peer >= ranks {
		return nil, cabi.Invalid("peer or root %d is not one of the ranks 0 to %d", peer, ranks-1)
	}
	switch r.verb {
	case C.HL_SEND, C.HL_RECV:
		add(r.verb == C.HL_SEND, peer, 0, size)
	case C.HL_GATHER, C.HL_SCATTER:
		add(r.verb == C.HL_GATHER, peer, 0, size)
		for rank := 0; rank < ranks && c.Member.Rank == peer; rank++ {
			add(r.verb == C.HL_SCATTER, rank, uint64(rank)*size, size)
		}
	case C.HL_ALL_TO_ALL:
		for rank := range ranks {
			add(true, rank, uint64(rank)*size, size)
			add(false, rank, uint64(rank)*size, size)
		}
	default:
		for side, counts := range r.counts {
			if counts == nil || (r.offsets[side] == nil && !c.API.Packed) {
				return nil, cabi.Invalid("an array of counts or of displacements is NULL")
			}
			var offset C.size_t // it could wrap only after a count that is refused
			for rank, count := range unsafe.Slice(counts, ranks) {
				if !c.API.Packed {
					offset = unsafe.Slice(r.offsets[side], ranks)[rank]
				}
				add(side == 0, rank, bytes(offset), bytes(count))
				offset += count
			}
		}
	}
	return list, err
}

// pattern returns none for a send or a receive.
func (r *Request) pattern(t core.Type) core.Pattern {
	switch r.verb {
	case C.HL_GATHER:
		return core.Pattern{Kind: core.Gather, Count: uint64(r.count), Type: t, Root: int(r.root)}
	case C.HL_SCATTER:
		return core.Pattern{Kind: core.Scatter, Count: uint64(r.count), Type: t, Root: int(r.root)}
	case C.HL_ALL_TO_ALL:
		return core.Pattern{Kind: core.AllToAll, Count: uint64(r.count), Type: t}
	case C.HL_SEND, C.HL_RECV:
		return core.Pattern{}
	}
	return core.Pattern{Kind: core.UnevenAllToAll}
}

func (c *Communicator) transfer(r *Request, t core.Type, g *Group) (err error) {
	list := cabi.TransferLists.Get()
	defer cabi.TransferLists.Put(list)
	switch *list, err = c.transfers((*list)[:0], r, t); {
	case err != nil:
		return err
	case g == nil:
		return c.ExchangeAs(r.pattern(t), *list, uintptr(r.stream))
	}
	g.batchOf(c).add(r.pattern(t), *list, uintptr(r.stream))
	return nil
}
