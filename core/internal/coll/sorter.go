package coll

import (
	"cmp"
	"slices"

	"github.com/hetlink/hetlink/core/internal/fault"
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// move is a leg, and when it is due. Its other end has the same turn, so
// launches that take moves in that order cannot wait in a circle.
type move struct {
	gpu.Leg
	turn   uint64
	inside bool // the library carries its bytes, and the ring only a notice
}

// sorter holds what sorting a group's transfers needs, from one call to the next.
type sorter struct {
	moves  []move
	parts  []Part
	counts map[gpu.Way]uint64

	receipts []move // after the library's parts
	received []extent
	tangled  []int  // moves
	copies   []move // before all others
}

// sort gives each transfer its turn, which is the nth send to a peer and the nth receive from it.
func (s *sorter) sort(pl place, islands *archipelago, transfers []Transfer) error {
	s.moves = s.moves[:0]
	clear(s.counts)
	for _, t := range transfers {
		if t.Bytes == 0 {
			continue
		}
		leg := t.leg()
		leg.Way = t.path().way(pl.size)
		s.moves = append(s.moves, move{leg, s.counts[leg.Way]<<32 | uint64((pl.rank+t.Peer)%pl.size), islands.isMate(t.Peer)})
		s.counts[leg.Way]++
	}
	slices.SortFunc(s.moves, func(a, b move) int { return cmp.Or(cmp.Compare(a.turn, b.turn), cmp.Compare(a.Way, b.Way)) })
	return cmp.Or(s.findReceives(transfers), s.pairCopies(pl.rank))
}

// handOver gives the library the bytes of the moves inside its island, which leaves those as notices.
func (s *sorter) handOver(islands *archipelago) {
	s.parts, s.receipts = s.parts[:0], s.receipts[:0]
	for i := range s.moves {
		m := &s.moves[i]
		if !m.inside {
			continue
		}
		part := Part{Verb: Send, Send: m.Src, Receive: m.Dst, Bytes: m.Size}
		if part.Peer, _ = slices.BinarySearch(islands.mates(), m.Way.Peer()); !m.Way.Sends() {
			part.Verb, s.receipts = Receive, append(s.receipts, noticeOn(path{receiptPlane, m.Way.Peer(), true}.way(islands.ranks)))
		}
		s.parts, m.Src, m.Dst = append(s.parts, part), 0, 0
	}
}

// pairCopies makes one leg of a send to this rank itself and its receive.
func (s *sorter) pairCopies(rank int) error {
	kept := s.moves[:0]
	for i := 0; i < len(s.moves); i++ {
		m := s.moves[i]
		if m.Way.Peer() == rank {
			if i++; i == len(s.moves) || s.moves[i].turn != m.turn || s.moves[i].Size != m.Size {
				return fault.Usage.Errorf("a send to this rank itself needs a receive of the same size in its group, and a receive such a send")
			}
			m.Dst = s.moves[i].Dst
		}
		if m.Src != m.Dst {
			kept = append(kept, m)
		} else {
			s.spare(m.Dst)
		}
	}
	s.moves = kept
	return nil
}

// pack puts as many moves in an exchange as fit without parting a turn's two, and returns the rest.
func pack(x *gpu.Exchange, g wire.Geometry, moves []move) []move {
	count := min(len(moves), gpu.MaxLegs)
	if count < len(moves) && moves[count].turn == moves[count-1].turn {
		count--
	}
	x.Count, x.Slots, x.SlotSize = uint32(count), g.Slots, g.SlotSize
	for i, m := range moves[:count] {
		m.Piece = uint32(min(max(roundUp(divideUp(m.Size, uint64(g.Slots/2)), wire.ChunkAlign), minPiece), uint64(g.SlotSize)))
		for _, earlier := range x.Legs[:i] {
			if earlier.Way == m.Way {
				m.First += uint32(earlier.Chunks())
			}
		}
		x.Legs[i] = m.Leg
	}
	return moves[count:]
}
