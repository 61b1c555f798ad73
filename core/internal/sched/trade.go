package sched

import (
	"cmp"
	"slices"

	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// Trade is an all-to-all within one buffer, in which the device decides where each message lies and how long it is.
type Trade struct {
	Signature     wire.Signature
	Address, Size uint64
	Spans         uint64 // see work.Launch
	// Unless they are 0: the longest message that any rank may send in this trade, and in later ones like it.
	Longest, Expected uint64
}

var (
	tradePlane = newPlane(6, planeTraits{geometry: toAnyRank, bothWays: true})
	// Its FIFOs hold whole messages, so that a send ends without its receive.
	heldPlane = newPlane(7, planeTraits{geometry: func(t *Topology) wire.Geometry { return t.held }, bothWays: true})
)

// MostHeld is how many trades may have sent and not received.
const MostHeld = 2

// A message that is held has so many chunks at most, of this size at most.
const heldChunks, heldSlot = 64, 512 << 10

func (x *Trade) plane() Plane {
	if x.Longest > 0 {
		return heldPlane
	}
	return tradePlane
}

// pieceFor returns one that leaves the last of so many chunks short.
func (t *Topology) pieceFor(message, chunks uint64) uint64 {
	return wire.RoundUp(max(message/chunks+1, uint64(t.MinChunk)), wire.PageSize)
}

// PathsOf returns those that a trade needs. The first one with a Longest decides how much their FIFOs hold.
func (t *Topology) PathsOf(x *Trade) (paths []Path) {
	if x.Longest > 0 && t.held.Slots == 0 {
		chunks := min(x.Expected/uint64(t.MinChunk)+1, heldChunks)
		t.held = wire.Geometry{Slots: MostHeld * uint32(chunks), SlotSize: uint32(min(t.pieceFor(x.Expected, chunks), heldSlot))}
	}
	for peer := range t.Size {
		if peer != t.Rank {
			paths = append(paths, Path{x.plane(), peer, true}, Path{x.plane(), peer, false})
		}
	}
	return paths
}

// Holds reports whether the FIFOs hold all of a trade's sends. It follows PathsOf.
func (t *Topology) Holds(x *Trade) bool {
	return x.Longest > 0 && t.pieceFor(x.Longest, uint64(t.held.Slots/MostHeld)) <= uint64(t.held.SlotSize)
}

// Trade replaces the schedule by a trade's sends, its receives, or both. Sends alone end before they have left.
func (s *Schedule) Trade(t *Topology, x *Trade, sends, receives bool) {
	s.reset()
	s.signature, s.SpansAt, s.Reduction.Ranks, s.NeedsEveryRank = x.Signature, x.Spans, uint32(t.Size), true
	for peer := range t.Size {
		m := move{Transfer: work.Transfer{Size: x.Size, Flags: work.Variable}, turn: uint64((t.Rank + peer) % t.Size)}
		send, receive := m, m
		send.Src, send.Way, receive.Dst, receive.Way = x.Address, t.Way(Path{x.plane(), peer, true}), x.Address, t.Way(Path{x.plane(), peer, false})
		if peer == t.Rank {
			send.Dst = x.Address
		} else if receives {
			s.moves = append(s.moves, receive)
		}
		if sends {
			s.moves = append(s.moves, send)
		}
	}
	slices.SortStableFunc(s.moves, func(a, b move) int { return cmp.Compare(a.turn, b.turn) })
	step := Step{Geometry: t.GeometryOf(x.plane())}
	piece := step.Geometry.SlotSize
	if !receives {
		step.Ring.Hasty = 1
	}
	if t.Holds(x) { // so that many blocks can share a short message
		piece = uint32(t.pieceFor(x.Longest, uint64(t.held.Slots/MostHeld)))
	}
	s.addExchanges(t, step, s.moves)
	for _, step := range s.Steps {
		for i := range step.Transfers {
			step.Transfers[i].Piece = piece
		}
	}
}
