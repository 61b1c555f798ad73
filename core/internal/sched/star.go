package sched

import (
	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// The star algorithm is for an all-reduce so short that the islands' libraries, and the barriers that follow them, would
// take most of its time. Each island's first rank trades with the others itself, on the barrier's connectors, and the sum crosses through the tree.
func init() { register(algorithm{name: "star", order: 0, build: buildStar, needs: starNeeds}) }

func (t *Topology) suitsAStar() bool { return t.HasLibraries() && t.widest <= barrierRadix }

func starNeeds(t *Topology) Needs {
	if !t.suitsAStar() {
		return Needs{}
	}
	return Needs{Paths: append(treePaths(t), barrierPaths(t)...), Probe: 8}
}

func buildStar(s *Schedule, t *Topology, c Collective) bool {
	if !t.suitsAStar() || c.Kind != wire.AllReduce || c.Total == 0 || c.Total > uint64(t.RoundTrip) {
		return false
	}
	s.addNotice(t, &c)
	add := func(on Plane, rank int, sends bool, x work.Transfer) {
		x.Size, x.Way = c.Total, t.Way(Path{on, rank, sends})
		s.moves = append(s.moves, move{Transfer: x})
	}
	sum := work.Transfer{Src: c.Src, Op: wire.Op(c.Op)}
	reduce := func(on Plane, rank int, isLast bool) {
		if sum.Dst = c.Dst; isLast && t.home == 0 {
			sum.Flags = work.Finishes
		}
		add(on, rank, false, sum)
		s.addMoves(t, on, work.NoFork) // one after another, because they add to the same bytes
		if sum.Src, sum.Dst = c.Dst, 0; c.Scales() {
			sum.Op = wire.Sum
		}
	}
	ask := func(on Plane, rank int) {
		add(on, rank, true, sum)
		s.addMoves(t, on, work.NoFork)
		add(on, rank, false, work.Transfer{Dst: c.Dst})
		s.addMoves(t, on, work.NoFork)
	}
	if t.index > 0 {
		ask(barrierPlane, t.Mates()[0])
		return true
	}
	mates, children := t.Mates()[1:], t.branches[min(t.home, 1):]
	for i, rank := range mates {
		reduce(barrierPlane, rank, len(children) == 0 && i == len(mates)-1)
	}
	for i, island := range children {
		reduce(treePlane, t.islands[island][0], i == len(children)-1)
	}
	if t.home > 0 {
		ask(treePlane, t.islands[t.branches[0]][0])
	}
	for _, island := range children {
		add(treePlane, t.islands[island][0], true, work.Transfer{Src: c.Dst})
	}
	s.addMoves(t, treePlane, work.NoFork)
	for _, rank := range mates {
		add(barrierPlane, rank, true, work.Transfer{Src: c.Dst})
	}
	s.addMoves(t, barrierPlane, work.NoFork)
	return true
}
