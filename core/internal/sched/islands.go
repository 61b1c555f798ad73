package sched

import (
	"slices"

	"github.com/hetlink/hetlink/core/internal/wire"
)

func hasLibrary(m wire.Member) bool {
	return m.Library != "" && (m.Vendor == wire.CUDA || m.Vendor == wire.ROCm)
}

// findIslands groups the ranks that one vendor library can take, which it cannot
// if two share a GPU. Islands are in the order of their first ranks.
func findIslands(members []wire.Member) (islands [][]int) {
	type kind struct {
		vendor          wire.Vendor
		library, island string
	}
	type seat struct {
		kind
		machine string
		gpu     [16]byte
	}
	// The nth rank on a GPU joins the nth island of its kind.
	sharers, ofKind := map[seat]int{}, map[kind][]int{}
	for rank, m := range members {
		if !hasLibrary(m) {
			islands = append(islands, []int{rank})
			continue
		}
		k := kind{m.Vendor, m.Library, m.Island}
		n := sharers[seat{k, m.Machine, m.GPU}]
		if sharers[seat{k, m.Machine, m.GPU}]++; n == len(ofKind[k]) {
			ofKind[k], islands = append(ofKind[k], len(islands)), append(islands, nil)
		}
		islands[ofKind[k][n]] = append(islands[ofKind[k][n]], rank)
	}
	return islands
}

// OneIsland reports whether the vendor's library can take the whole communicator.
func OneIsland(members []wire.Member) bool {
	return len(findIslands(members)) == 1 && hasLibrary(members[0])
}

// shareAProcess reports whether one thread may drive several ranks, in which
// case a vendor's call that waits for its peers could wait for ever.
func shareAProcess(members []wire.Member) bool {
	nodes := make([]uint64, len(members))
	for i, m := range members {
		nodes[i] = m.Address.Node
	}
	slices.Sort(nodes)
	return len(slices.Compact(nodes)) < len(members)
}
