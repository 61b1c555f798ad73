package calls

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
	bytes := func(count uint64) uint64 {
		high, low := bits.Mul64(count, uint64(t.Size()))
		if high != 0 || low >= maxBytes {
			err = cabi.Invalid("a count of %d is too large: a buffer must be under 1 TiB", count)
		}
		return low
	}
	add := func(sends bool, peer int, offset, size uint64) {
		buffer, role := r.Receive, "receive"
		if sends {
			buffer, role = r.Send, "send"
		}
		if buffer == 0 && size > 0 {
			err = cabi.Invalid("the %s buffer is NULL", role)
		}
		list = append(list, core.Transfer{Peer: peer, Sends: sends, Address: uint64(buffer) + offset, Bytes: size})
	}
	size, peer, ranks := bytes(r.Count), r.Root, c.Member.Size
	if peer < 0 || peer >= ranks {
		return nil, cabi.Invalid("peer or root %d is not one of the ranks 0 to %d", peer, ranks-1)
	}
	switch r.Verb {
	case send, receive:
		add(r.Verb == send, peer, 0, size)
	case gather, scatter:
		add(r.Verb == gather, peer, 0, size)
		for rank := 0; rank < ranks && c.Member.Rank == peer; rank++ {
			add(r.Verb == scatter, rank, uint64(rank)*size, size)
		}
	case allToAll:
		for rank := range ranks {
			add(true, rank, uint64(rank)*size, size)
			add(false, rank, uint64(rank)*size, size)
		}
	default:
		for side, shares := range r.Shares {
			if shares.Counts == nil || (shares.Offsets == nil && !shares.Packed) {
				return nil, cabi.Invalid("an array of counts or of displacements is NULL")
			}
			var offset uint64 // it could wrap only after a count that is refused
			for rank, count := range shares.Counts {
				if !shares.Packed {
					offset = shares.Offsets[rank]
				}
				add(side == 0, rank, bytes(offset), bytes(count))
				offset += count
			}
		}
	}
	return list, err
}

// pattern returns none for sends, receives and an uneven all-to-all, whose ranks need not agree.
func (r *Request) pattern(t core.Type) core.Pattern {
	switch r.Verb {
	case gather:
		return core.Pattern{Kind: core.Gather, Count: r.Count, Type: t, Root: r.Root}
	case scatter:
		return core.Pattern{Kind: core.Scatter, Count: r.Count, Type: t, Root: r.Root}
	case allToAll:
		return core.Pattern{Kind: core.AllToAll, Count: r.Count, Type: t}
	}
	return core.Pattern{}
}

func (c *Communicator) transfer(r *Request, t core.Type, g *Group) (err error) {
	list := cabi.TransferLists.Get()
	defer cabi.TransferLists.Put(list)
	switch *list, err = c.transfers((*list)[:0], r, t); {
	case err != nil:
		return err
	case g == nil:
		return c.ExchangeAs(r.pattern(t), *list, r.Stream)
	}
	g.batchOf(c).add(r.pattern(t), *list, r.Stream)
	return nil
}

// ByRank returns a C array of size_t that has an entry for each rank, or nil for NULL.
func (c *Communicator) ByRank(array unsafe.Pointer) []uint64 {
	if array == nil {
		return nil
	}
	return unsafe.Slice((*uint64)(array), c.Member.Size)
}
