package sched

import (
	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// The islands' first ranks form a tree, in which each has so many children.
const treeArity = 4

var treePlane = newPlane(3, planeTraits{geometry: func(t *Topology) wire.Geometry {
	return wire.Geometry{Slots: 4, SlotSize: uint32(roundUp(uint64(t.Small/2), wire.ChunkAlign))}
}})

// branchesOf returns an island's parent, if it has one, and its children.
func branchesOf(island, islands int) (branches []int) {
	if island > 0 {
		branches = []int{(island - 1) / treeArity}
	}
	for k := treeArity*island + 1; k <= treeArity*(island+1) && k < islands; k++ {
		branches = append(branches, k)
	}
	return branches
}

func treePaths(t *Topology) (paths []Path) {
	for _, branch := range t.branches {
		if first := t.islands[branch][0]; t.index == 0 {
			paths = append(paths, Path{treePlane, first, true}, Path{treePlane, first, false})
		}
	}
	return paths
}

// towards returns the branch that leads from one island to another, or the island itself.
func towards(from, island int) int {
	if island == from {
		return island
	}
	for ; island > from; island = (island - 1) / treeArity {
		if (island-1)/treeArity == from {
			return island
		}
	}
	return (from - 1) / treeArity
}

// climb reduces a segment towards the hub, and delivers it from there.
func (h *hierarchical) climb(g segment, fork work.Fork) {
	if h.index != 0 {
		return
	}
	add := func(island int, sends bool, r role) {
		h.move(g, 0, g.size, Path{treePlane, h.islands[island][0], sends}, r, 0)
	}
	launch := func() { h.out.addMoves(h.Topology, treePlane, fork) }
	up, fresh := towards(h.home, h.hub), true
	for _, branch := range h.branches {
		if branch != up && h.reduces() {
			add(branch, false, role{fresh: fresh, finishes: up == h.home && branch == h.branches[len(h.branches)-1]})
			launch() // one after another, because they add to the same bytes
			fresh = false
		}
	}
	if up != h.home && h.reduces() {
		add(up, true, role{fresh: fresh})
		launch()
	}
	if up != h.home && h.delivers() {
		add(up, false, role{final: true})
		launch()
	}
	for _, branch := range h.branches {
		if branch != up && h.delivers() {
			add(branch, true, role{final: true})
		}
	}
	launch()
}
