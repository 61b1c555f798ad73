package sched

import (
	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/span"
)

// How the butterfly turns a part of the call's buffer into a transfer. It passes over an empty one.

func (b *butterfly) inScratch(part span.Span) uint64 { return b.Scratch + part.Start - b.whole.Start }

// kept returns where this rank puts a part: in its receive buffer if that has room for it.
func (b *butterfly) kept(part span.Span) uint64 {
	if b.Dst != 0 && span.Of(b.DstStart, b.DstLen).Contains(part) {
		return b.Dst + part.Start - b.DstStart
	}
	return b.inScratch(part)
}

// held returns a transfer that reads what this rank has of a part.
func (b *butterfly) held(part span.Span) work.Transfer {
	x := work.Transfer{Src: b.kept(part), Size: part.Size(), Op: wire.Op(b.Op)}
	if b.fresh && span.Of(b.SrcStart, b.SrcLen).Contains(part) {
		x.Src = b.Src + part.Start - b.SrcStart
		return x
	}
	if b.Kind == wire.ReduceScatter { // even its own block came as a part of more
		x.Src = b.inScratch(part)
	}
	if b.Scales() { // which has been done
		x.Op = wire.Sum
	}
	return x
}

func (b *butterfly) move(peer int, sends bool, x work.Transfer) {
	if x.Way = b.Way(Path{cubePlane, peer, sends}); x.Size > 0 {
		b.out.moves = append(b.out.moves, move{Transfer: x})
	}
}

func (b *butterfly) send(peer int, part span.Span) { b.move(peer, true, b.held(part)) }

func (b *butterfly) receive(peer int, part span.Span) {
	b.move(peer, false, work.Transfer{Dst: b.kept(part), Size: part.Size()})
}

// copy scales what is fresh, as a send does.
func (b *butterfly) copy(part span.Span) {
	x := b.held(part)
	x.Dst = b.kept(part)
	b.move(b.Rank, true, x)
}

// add receives a part and reduces it with this rank's, which ends a phase.
func (b *butterfly) add(peer int, part span.Span, finishes bool) {
	x, earlier := b.held(part), b.out.moves
	if x.Dst = b.kept(part); finishes {
		x.Flags = work.Finishes
	}
	if len(earlier) > 0 && earlier[len(earlier)-1].Src == x.Dst {
		x.Flags |= work.Follows
	}
	b.move(peer, false, x)
	b.endPhase()
	b.fresh = false
}

func (b *butterfly) endPhase() { b.out.addMoves(b.Topology, cubePlane, work.NoFork) }
