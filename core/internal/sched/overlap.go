package sched

import (
	"cmp"
	"slices"

	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/fault"
	"github.com/hetlink/hetlink/internal/span"
)

// A group's sends read what their buffers held before any of its receives. In an all-to-all in place, which
// the peer runs as one call too, each chunk is received after it has been sent.
// Any other send that a receive overlaps goes from a copy. Receives must not overlap each other.

// findReceives leaves their spans in the order of their addresses.
func (g *Group) findReceives(transfers []Transfer) error {
	g.received = g.received[:0]
	for _, t := range transfers {
		if !t.Sends && t.Bytes > 0 {
			g.received = append(g.received, span.Of(t.Address, t.Bytes))
		}
	}
	slices.SortFunc(g.received, func(a, b span.Span) int { return cmp.Compare(a.Start, b.Start) })
	for i := 1; i < len(g.received); i++ {
		if a, b := g.received[i-1], g.received[i]; b.Start < a.End {
			return fault.Argument.Errorf("two receives of one group overlap: %d bytes at %#x and %d bytes at %#x", a.Size(), a.Start, b.Size(), b.Start)
		}
	}
	return nil
}

// spare takes a receive of a rank's own bytes, in their place, for none.
func (g *Group) spare(address uint64) {
	g.received = slices.DeleteFunc(g.received, func(e span.Span) bool { return e.Start == address })
}

func (g *Group) isOverwritten(address, size uint64) bool {
	i, _ := slices.BinarySearchFunc(g.received, address+1, func(e span.Span, end uint64) int { return cmp.Compare(e.End, end) })
	return i < len(g.received) && g.received[i].Start < address+size
}

// Untangle orders the swaps, and lists the sends that need a copy. It returns the room for those.
func (g *Group) Untangle(swaps bool) (room uint64) {
	g.tangled = g.tangled[:0]
	for i, m := range g.moves {
		if m.Src == 0 || !g.isOverwritten(m.Src, m.Size) {
			continue
		}
		if next := &g.moves[min(i+1, len(g.moves)-1)]; swaps && !m.inside && !next.inside && m.Dst == 0 && next.turn == m.turn && next.Dst == m.Src && next.Size == m.Size {
			next.Flags |= work.Follows
			continue
		}
		g.tangled, room = append(g.tangled, i), room+wire.RoundUp(m.Size, wire.ChunkAlign)
	}
	return room
}

// copyAside has the tangled sends go from copies at an address.
func (s *Schedule) copyAside(t *Topology, g *Group, address uint64) {
	for n, i := range g.tangled {
		m := &g.moves[i]
		s.moves = append(s.moves, move{Transfer: work.Transfer{Src: m.Src, Dst: address, Size: m.Size, Way: work.WayOf(t.Rank, true)}, turn: uint64(n)})
		m.Src, address = address, address+wire.RoundUp(m.Size, wire.ChunkAlign)
	}
	s.addExchanges(t, Step{Geometry: t.GeometryOf(UserPlane), Local: true}, s.moves)
	s.moves = s.moves[:0]
}
