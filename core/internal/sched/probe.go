package sched

import (
	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// TokenSize is that of the token which a rank passes on each path as it joins.
const TokenSize = 8

// Probe replaces the schedule by one that sends the token at an address on every path, and receives
// that of the ith path into the ith place after it. All sends come first, so no rank waits for a chain of others.
func (s *Schedule) Probe(t *Topology, paths []Path, address uint64) {
	s.reset()
	s.NeedsEveryRank, s.IsProbe, s.signature = true, true, wire.TransferSignature(TokenSize)
	for _, sends := range []bool{true, false} {
		for on := range Plane(len(planes)) {
			for i, p := range paths {
				x := work.Transfer{Src: address, Size: TokenSize, Way: t.Way(p)}
				if !sends {
					x.Src, x.Dst = 0, address+uint64(i+1)*TokenSize
				}
				if p.Plane == on && p.Sends == sends {
					s.moves = append(s.moves, move{Transfer: x, turn: uint64(i)})
				}
			}
			if len(s.moves) > 0 {
				s.addMoves(t, on, work.NoFork)
			}
		}
	}
}

// LibraryProbe returns the bytes in an all-reduce that has every library connect its ranks, or 0 if there is none.
func (t *Topology) LibraryProbe() uint64 {
	if !t.HasLibraries() {
		return 0
	}
	return 2 * uint64(t.Small)
}
