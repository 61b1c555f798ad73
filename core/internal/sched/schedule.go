// Package sched turns a topology and a call into the steps that one rank takes. It is pure: it does
// no I/O, touches no buffer, and calls only work, wire, span and fault. Package exec runs the steps.
//
// An algorithm calls register, and a cost model chooses among them. The tests run every registered algorithm on random
// topologies and calls, and compare each rank's result with the definition.
package sched

import (
	"cmp"
	"slices"

	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// Schedule is one rank's steps for one call. It keeps its memory from one call to the next.
type Schedule struct {
	Steps []Step
	// NeedsEveryRank is false if the call can end although some rank has gone.
	NeedsEveryRank bool
	// IsProbe has short transfers take the way of long ones, so that it is tried.
	IsProbe bool

	// What all its steps have in common; see work.Launch.
	signature wire.Signature // of the exchanges
	Sized     bool
	SpansAt   uint64
	Type      wire.Type
	Reduction work.Reduction

	transfers []work.Transfer
	parts     []Part
	sealed    int    // parts that belong to a step
	moves     []move // of the next exchange
}

// Step is one launch, or one group of calls to the island's library. Each is ordered after the one before,
// except that Parts need not wait for an exchange that forks. A Ring without a signature only waits for both.
type Step struct {
	Signature wire.Signature
	Ring      work.Ring
	Transfers []work.Transfer // without the addresses of their FIFOs
	Geometry  wire.Geometry   // of those FIFOs
	Fork      work.Fork
	Local     bool // no peer learns of it
	// NeedsEveryRank marks the start of a call that is bound to fail if any rank has gone.
	NeedsEveryRank bool

	Parts []Part
}

// Verb is a kind of Part.
type Verb uint8

// The verbs.
const (
	AllReduce Verb = iota
	Reduce
	ReduceScatter
	Broadcast
	AllGather
	Send
	Receive
)

// Part is one call to an island's library.
type Part struct {
	Verb          Verb
	Send, Receive uint64
	Bytes         uint64 // for each rank
	Peer          int    // or root, by its place in the island
}

// Reduces reports whether the part combines elements.
func (p Part) Reduces() bool { return p.Verb <= ReduceScatter }

// Touches returns how many bytes a collective's part reads and writes on this rank.
func (p Part) Touches(t *Topology) (read, written uint64) {
	switch all := p.Bytes * uint64(len(t.Mates())); {
	case p.Verb == ReduceScatter:
		return all, p.Bytes
	case p.Verb == AllGather:
		return p.Bytes, all
	case p.Verb == Reduce && p.Peer != t.index:
		return p.Bytes, 0
	case p.Verb == Broadcast && p.Peer != t.index:
		return 0, p.Bytes
	}
	return p.Bytes, p.Bytes
}

// LibraryFollows reports whether the library works between a step and a later launch.
func (s *Schedule) LibraryFollows(step int) bool {
	rest := s.Steps[step+1:]
	return len(rest) > 1 && rest[0].Parts != nil && slices.ContainsFunc(rest, func(later Step) bool { return later.Parts == nil })
}

// Copy replaces the schedule by one local step within another's call. An operation that scales does so.
func (s *Schedule) Copy(t *Topology, within *Schedule, dst, src, size uint64, op wire.Op) {
	s.reset()
	s.Reduction = within.Reduction
	s.moves = append(s.moves, move{Transfer: work.Transfer{Src: src, Dst: dst, Size: size, Op: op, Way: work.WayOf(t.Rank, true)}})
	s.addExchanges(t, Step{Geometry: t.GeometryOf(UserPlane), Local: true}, s.moves)
}

func (s *Schedule) reset() {
	*s = Schedule{Steps: s.Steps[:0], transfers: s.transfers[:0], parts: s.parts[:0], moves: s.moves[:0]}
}

// addRing takes a call for its buffers and its signature.
func (s *Schedule) addRing(t *Topology, c *Collective, r work.Ring) {
	s.transfers = append(s.transfers, work.Transfer{Src: c.Src, Size: c.SrcLen, Way: t.Way(t.ToNext())}, work.Transfer{Dst: c.Dst, Size: c.DstLen, Way: t.Way(t.FromPrev())})
	s.Steps = append(s.Steps, Step{Signature: c.Signature, Ring: r, Transfers: s.transfers[len(s.transfers)-2:], Geometry: t.Geometry, Local: c.Signature == 0, NeedsEveryRank: r.Segments > 1})
}

func (s *Schedule) addJoin(t *Topology) { s.addRing(t, &Collective{}, work.Ring{Rounds: 1, Width: 1}) }

// Join returns a step that only orders streams.
func Join(t *Topology) Step {
	var s Schedule
	s.addJoin(t)
	return s.Steps[0]
}

// addParts makes a step of the parts that have been appended since the last, and reports whether there were any.
func (s *Schedule) addParts(t *Topology) bool {
	parts := s.parts[s.sealed:]
	if s.sealed = len(s.parts); len(parts) > 0 {
		if t.InOneCCL() { // its kernels spin, and Intel's driver may reset a GPU that waits in one for a late rank
			s.addBarrier(t)
		}
		s.Steps = append(s.Steps, Step{Parts: parts})
	}
	return len(parts) > 0
}

// move is a transfer, and when it is due. Its other end has the same turn, so
// launches that take moves in that order cannot wait in a circle.
type move struct {
	work.Transfer
	turn   uint64
	inside bool // the library carries its bytes, and the FIFO only a notice
}

// noticeOn returns an empty chunk with a turn of its own.
func noticeOn(way work.Way) move {
	return move{Transfer: work.Transfer{Size: 1, Way: way}, turn: uint64(way)}
}

// addMoves takes the moves that have been appended since the last. They become a phase of the last launch if they fit it, and otherwise steps.
func (s *Schedule) addMoves(t *Topology, on Plane, fork work.Fork) {
	slices.SortStableFunc(s.moves, func(a, b move) int { return cmp.Compare(a.turn, b.turn) })
	step, last := Step{Geometry: t.GeometryOf(on), Fork: fork}, len(s.Steps)-1
	if len(s.moves) > 0 && last >= 0 && !s.Sized && s.Steps[last].hasRoom(&step, len(s.moves)) {
		if s.transfers[len(s.transfers)-1].Flags&work.OnRing == 0 {
			s.moves[0].Flags |= work.Waits
		}
		s.extend(t, &s.Steps[last], s.moves)
	} else {
		s.addExchanges(t, step, s.moves)
	}
	s.moves = s.moves[:0]
}

func (step *Step) hasRoom(like *Step, transfers int) bool {
	return step.Parts == nil && step.Ring.Rounds == 0 && step.Geometry == like.Geometry && step.Fork == like.Fork && len(step.Transfers)+transfers <= work.MaxTransfers
}

// addExchanges puts as many moves in each launch as fit without parting a turn's two.
func (s *Schedule) addExchanges(t *Topology, step Step, moves []move) {
	for step.Signature = s.signature; len(moves) > 0; {
		count := min(len(moves), work.MaxTransfers)
		if count < len(moves) && moves[count].turn == moves[count-1].turn {
			count--
		}
		s.Steps = append(s.Steps, step)
		s.extend(t, &s.Steps[len(s.Steps)-1], moves[:count])
		moves = moves[count:]
	}
}

// extend gives the last step more transfers.
func (s *Schedule) extend(t *Topology, step *Step, moves []move) {
	g, first := step.Geometry, len(s.transfers)-len(step.Transfers)
	for _, m := range moves {
		m.Piece = uint32(min(max(wire.RoundUp(divideUp(m.Size, uint64(g.Slots/2)), wire.ChunkAlign), uint64(t.MinChunk)), uint64(g.SlotSize)))
		if m.Flags&work.Short != 0 {
			m.Piece = work.ShortSlot
		}
		for _, earlier := range s.transfers[first:] {
			if earlier.Way == m.Way {
				m.First += uint32(earlier.Chunks())
			}
		}
		s.transfers = append(s.transfers, m.Transfer)
	}
	step.Transfers = s.transfers[first:]
}

func divideUp(a, b uint64) uint64 { return (a + b - 1) / b }
