package coll

import (
	"fmt"
	"slices"

	"github.com/hetlink/hetlink/core/internal/wire"
)

// Like all of this file, these are part of the wire format.
const (
	smallBytes  = 64 << 10 // the most that goes through the tree
	chunkRoom   = 16 << 20 // what a rank keeps of one chunk
	treeArity   = 4
	treeFrom    = 8   // ranks; fewer single ones are quicker in their ring
	maxLaunches = 256 // in one call, to stay well inside a launch queue
)

// archipelago is a communicator's islands as one rank sees them. They form a
// ring, in which each rank deals with those that own the same part of a buffer,
// and their first ranks, the leaders, form a tree.
type archipelago struct {
	islands           [][]int
	home, index       int   // this rank is islands[home][index]
	branches          []int // the islands next to home in the tree
	ranks             int
	narrowest, widest int
	small, room       uint64 // smallBytes and chunkRoom, but in tests
	even              uint64 // a number of bytes that all ranks share out evenly
}

func newArchipelago(islands [][]int, rank int, small, room uint64) *archipelago {
	a := &archipelago{islands: islands, narrowest: len(islands[0]), small: small, room: room}
	multiple := uint64(1)
	for k, island := range islands {
		if i := slices.Index(island, rank); i >= 0 {
			a.home, a.index = k, i
		}
		n := len(island)
		a.ranks, a.narrowest, a.widest = a.ranks+n, min(a.narrowest, n), max(a.widest, n)
		for step := multiple; multiple%uint64(n) != 0 && multiple <= small; {
			multiple += step
		}
	}
	if a.home > 0 {
		a.branches = []int{(a.home - 1) / treeArity}
	}
	for k := treeArity*a.home + 1; k <= treeArity*(a.home+1) && k < len(islands); k++ {
		a.branches = append(a.branches, k)
	}
	if a.even = vector * uint64(len(islands)) * multiple; a.even > small {
		a.even = vector
	}
	if a.widest == 1 {
		a.room = small
	}
	return a
}

// archipelagoOf returns nil if the ring of all ranks is best for every call.
func archipelagoOf(members []wire.Member, rank int) *archipelago {
	islands := findIslands(members)
	if shareAProcess(members) || (len(islands) == len(members) && len(members) < treeFrom) {
		return nil
	}
	return newArchipelago(islands, rank, smallBytes, chunkRoom)
}

// describe takes nil too.
func (a *archipelago) describe() string {
	if a == nil {
		return "one ring"
	}
	return fmt.Sprintf("%d, with %d ranks on this one", len(a.islands), len(a.mates()))
}

// isMate reports whether the library has a rank too. It takes nil too.
func (a *archipelago) isMate(rank int) bool {
	if a == nil {
		return false
	}
	i, found := slices.BinarySearch(a.mates(), rank)
	return found && i != a.index
}

// hasLibraries reports whether any island has several ranks. It takes nil too.
func (a *archipelago) hasLibraries() bool { return a != nil && a.widest > 1 }

func (a *archipelago) mates() []int { return a.islands[a.home] }
func (a *archipelago) alone() bool  { return len(a.mates()) == 1 }

// ahead returns the island so many places further round the ring.
func (a *archipelago) ahead(places int) int {
	return (a.home + places + 2*len(a.islands)) % len(a.islands)
}

func (a *archipelago) islandOf(rank int) int {
	return slices.IndexFunc(a.islands, func(island []int) bool {
		_, found := slices.BinarySearch(island, rank)
		return found
	})
}

// partners returns the range of an island's ranks whose slices can overlap this rank's.
func (a *archipelago) partners(island int) (from, to int) {
	ours, theirs := len(a.mates()), len(a.islands[island])
	return a.index * theirs / ours, ((a.index+1)*theirs-1)/ours + 1
}

// towards returns the branch that leads to an island, or this one's own number.
func (a *archipelago) towards(island int) int {
	if island == a.home {
		return island
	}
	for ; island > a.home; island = (island - 1) / treeArity {
		if (island-1)/treeArity == a.home {
			return island
		}
	}
	return (a.home - 1) / treeArity
}

// scratchStride leaves room for each segment's slice to be rounded up.
func (a *archipelago) scratchStride() uint64 {
	return a.room + 3*vector*uint64(min(len(a.islands), maxLaunches))
}

// scratchSize is what a rank needs for the three chunks that are under way at once.
func (a *archipelago) scratchSize() uint64 { return 3 * a.scratchStride() }

// routes returns what this rank sends and receives on, for collectives.
func (a *archipelago) routes() (routes []path) {
	for _, sends := range []bool{true, false} {
		island := a.ahead(-1)
		if sends {
			island = a.ahead(1)
		}
		if from, to := a.partners(island); a.widest > 1 {
			for _, rank := range a.islands[island][from:to] {
				routes = append(routes, path{slicePlane, rank, sends})
			}
		}
		for _, branch := range a.branches {
			if a.index == 0 {
				routes = append(routes, path{treePlane, a.islands[branch][0], sends})
			}
		}
	}
	for stride := 1; stride < len(a.mates()); stride *= vouchRadix {
		routes = slices.AppendSeq(routes, a.vouchers(stride))
	}
	return routes
}
