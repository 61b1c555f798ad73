package sched

import (
	"cmp"
	"slices"

	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/fault"
	"github.com/hetlink/hetlink/internal/span"
)

// Transfer is a send or a receive. One of no bytes does nothing, and needs no match.
type Transfer struct {
	Peer           int
	Sends          bool
	Address, Bytes uint64
}

// WorkOf returns a transfer as a launch takes it, which has no buffer if there are no bytes.
func WorkOf(x Transfer) work.Transfer {
	switch way := work.WayOf(x.Peer, x.Sends); {
	case x.Bytes == 0:
		return work.Transfer{}
	case x.Sends:
		return work.Transfer{Src: x.Address, Size: x.Bytes, Way: way}
	default:
		return work.Transfer{Dst: x.Address, Size: x.Bytes, Way: way}
	}
}

// Group is a program's sends and receives that run together. It keeps its memory from one call to the next.
// Sort comes first, then Untangle, and then Schedule.Group.
type Group struct {
	moves    []move
	counts   map[work.Way]uint64
	received []span.Span
	tangled  []int // moves
}

// Check refuses transfers whose arguments are wrong, each by itself or in their overlap.
func (g *Group) Check(t *Topology, transfers []Transfer) error {
	for _, x := range transfers {
		switch {
		case x.Peer < 0 || x.Peer >= t.Size:
			return fault.Argument.Errorf("peer %d is not one of the ranks 0 to %d", x.Peer, t.Size-1)
		case x.Bytes > wire.MaxBytes:
			return fault.Argument.Errorf("%d bytes are too many: a buffer must be under 1 TiB", x.Bytes)
		case x.Bytes > 0 && x.Address == 0:
			return fault.Argument.Errorf("the buffer for peer %d is NULL", x.Peer)
		}
	}
	return g.findReceives(transfers)
}

// Sort checks the transfers and gives each its turn, which is the nth send to a peer and the nth receive from it.
// Short ones inside an island pass the library by, on the ways for which both ends have agreed on that.
func (g *Group) Sort(t *Topology, transfers []Transfer, isDirect func(work.Way) bool) error {
	if err := g.Check(t, transfers); err != nil {
		return err
	}
	if g.moves = g.moves[:0]; g.counts == nil {
		g.counts = map[work.Way]uint64{}
	}
	clear(g.counts)
	for _, x := range transfers {
		if w := WorkOf(x); x.Bytes > 0 {
			if t.IsShort(Path{UserPlane, x.Peer, x.Sends}) {
				w.Flags = work.Short
			}
			inside := w.Flags == work.Short && (x.Bytes > t.longestDirect() || !isDirect(w.Way))
			g.moves = append(g.moves, move{w, g.counts[w.Way]<<32 | uint64((t.Rank+x.Peer)%t.Size), inside})
			g.counts[w.Way]++
		}
	}
	slices.SortFunc(g.moves, func(a, b move) int { return cmp.Or(cmp.Compare(a.turn, b.turn), cmp.Compare(a.Way, b.Way)) })
	return g.pairCopies(t.Rank)
}

// Count returns how many of its transfers are on a way.
func (g *Group) Count(way work.Way) uint64 { return g.counts[way] }

// longestDirect is the longest send inside an island that the FIFO carries. Through the library it would wait for more launches and a receipt.
func (t *Topology) longestDirect() uint64 {
	if t.wish == Library {
		return 0
	}
	return uint64(t.Small)
}

// pairCopies makes one transfer of a send to this rank itself and its receive.
func (g *Group) pairCopies(rank int) error {
	kept := g.moves[:0]
	for i := 0; i < len(g.moves); i++ {
		m := g.moves[i]
		if m.Way.Peer() == rank {
			if i++; i == len(g.moves) || g.moves[i].turn != m.turn || g.moves[i].Size != m.Size {
				return fault.Usage.Errorf("a send to this rank itself needs a receive of the same size in its group, and a receive such a send")
			}
			m.Dst = g.moves[i].Dst
		}
		if m.Src != m.Dst {
			kept = append(kept, m)
		} else {
			g.spare(m.Dst)
		}
	}
	g.moves = kept
	return nil
}

// Lacking returns the paths that the group needs and the rank does not have. If one is
// from the previous rank, it also returns the bytes of the first receive on it.
func (g *Group) Lacking(t *Topology, has func(work.Way) bool) (paths []Path, fromPrev uint64) {
	for _, m := range g.moves {
		peer, sends := m.Way.Peer(), m.Way.Sends()
		if peer == t.Rank || m.turn>>32 > 0 || has(m.Way) {
			continue
		}
		if paths = append(paths, Path{UserPlane, peer, sends}); m.inside {
			paths = append(paths, Path{ReceiptPlane, peer, !sends})
		}
		if m.Way == work.WayOf(t.Prev(), false) {
			fromPrev = m.Size
		}
	}
	return paths, fromPrev
}

// Group replaces the schedule by a group's, which uses the memory at scratch that Untangle has asked for.
// The library carries the long sends that stay inside the island, beside an exchange that has a notice for each.
func (s *Schedule) Group(t *Topology, g *Group, signature wire.Signature, scratch uint64) {
	s.reset()
	s.signature, s.Sized = signature, true
	user := Step{Geometry: t.GeometryOf(UserPlane)}
	s.copyAside(t, g, scratch)
	for i := range g.moves {
		if m := &g.moves[i]; m.inside {
			s.handOver(t, m)
		}
	}
	if len(s.parts) == 0 {
		s.addExchanges(t, user, g.moves)
		return
	}
	s.addJoin(t)
	user.Fork = work.ForkForProgress
	s.addExchanges(t, user, g.moves)
	if s.addParts(t); len(s.moves) == 0 {
		s.addJoin(t)
	}
	s.addMoves(t, ReceiptPlane, work.NoFork)
}

// UsesLibrary reports whether any step is the library's.
func (s *Schedule) UsesLibrary() bool { return len(s.parts) > 0 }

// handOver gives the library a move's bytes, which leaves the move as a notice.
func (s *Schedule) handOver(t *Topology, m *move) {
	part := Part{Verb: Send, Send: m.Src, Receive: m.Dst, Bytes: m.Size}
	if part.Peer, _ = slices.BinarySearch(t.Mates(), m.Way.Peer()); !m.Way.Sends() {
		part.Verb, s.moves = Receive, append(s.moves, noticeOn(t.Way(Path{ReceiptPlane, m.Way.Peer(), true})))
	}
	s.parts, m.Src, m.Dst = append(s.parts, part), 0, 0
}
