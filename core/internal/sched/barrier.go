package sched

import (
	"iter"
	"slices"

	"github.com/hetlink/hetlink/core/internal/gpu/work"
)

// An abort lets a library's queued work run on, with undefined data, and its other ranks take that for a
// result. A rank therefore stops its own queue and ends its channels before it aborts its library, and
// nobody uses what a library delivers until those who made it have since shown that they had not aborted:
//
//	a collective   the island's ranks meet in a barrier, before the last stage leaves the island and at the end
//	a receive      the receiver asks for a receipt. The sender's host gives it, since its stream may be held up by others

// barrierRadix ranks meet in one round.
const barrierRadix = 8

var barrierPlane = newPlane(4, planeTraits{geometry: sliceGeometry, slotInside: noticeSlot}) // so that one launch has a barrier and what follows it

// barrierRound yields the paths of the round in which ranks meet those a multiple of stride away.
func barrierRound(t *Topology, stride int) iter.Seq[Path] {
	return func(yield func(Path) bool) {
		mates := t.islands[t.home]
		for ahead := stride; ahead < min(barrierRadix*stride, len(mates)); ahead += stride {
			if !yield(Path{barrierPlane, mates[(t.index+ahead)%len(mates)], true}) ||
				!yield(Path{barrierPlane, mates[(t.index+len(mates)-ahead)%len(mates)], false}) {
				return
			}
		}
	}
}

func barrierPaths(t *Topology) (paths []Path) {
	for stride := 1; stride < len(t.Mates()); stride *= barrierRadix {
		paths = slices.AppendSeq(paths, barrierRound(t, stride))
	}
	return paths
}

// addBarrier is addJoin, and waits for the island's other ranks too.
func (s *Schedule) addBarrier(t *Topology) {
	for stride := 1; stride < len(t.Mates()); stride *= barrierRadix {
		for p := range barrierRound(t, stride) {
			s.moves = append(s.moves, noticeOn(t.Way(p)))
		}
		s.addMoves(t, barrierPlane, work.NoFork)
	}
}
