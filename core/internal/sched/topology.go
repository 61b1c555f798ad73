package sched

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/hetlink/hetlink/core/internal/wire"
)

// Topology is a communicator as one rank sees it. All ranks form a ring and a cube. If there are islands, those
// form a ring too, in which each rank deals with the ranks that own the same part of a buffer.
type Topology struct {
	Rank, Size int
	wire.Sizes
	cube        // without dimensions if the ring does as well
	wish string // the algorithm that some rank has asked for

	held wire.Geometry // of the heldPlane, once it is known

	hosts int
	ring  edges
	lap   time.Duration // the latencies of all those edges

	islands           [][]int // nil unless one has several ranks
	home, index       int     // this rank is islands[home][index]
	narrowest, widest int
	even              uint64 // a number of bytes that all ranks share out evenly
	spread            bool   // some island is on several hosts
	intel             bool   // this rank's vendor
}

// NewTopology returns a rank's view of a roster.
func NewTopology(roster wire.Roster, rank int) *Topology {
	members, firstOn := roster.Members, map[string]int{}
	t := &Topology{Rank: rank, Size: len(members), Sizes: roster.Sizes, intel: members[rank].Vendor == wire.XPU}
	hosts := make([]int, t.Size) // each by its first rank
	for i, m := range slices.Backward(members) {
		firstOn[m.Machine], t.wish = i, cmp.Or(m.Algorithm, t.wish)
	}
	for i, m := range members {
		hosts[i] = firstOn[m.Machine]
	}
	for i := range hosts {
		if hosts[i] == hosts[(i+1)%t.Size] {
			t.lap += time.Duration(t.Near.Latency)
		} else {
			t.lap += time.Duration(t.Far.Latency)
		}
	}
	t.hosts, t.ring = len(firstOn), countEdges(hosts, func(rank int) int { return (rank + 1) % t.Size })
	if t.Size > 2 && members[0].Features&wire.FeatureLight == 0 {
		t.cube = newCube(hosts)
	}
	if islands := findIslands(members); len(islands) < t.Size && !shareAProcess(members) && (t.wish == Library || gainFromLibraries(members, islands)) {
		t.settle(islands, hosts)
	}
	return t
}

func (t *Topology) settle(islands [][]int, hosts []int) {
	t.islands, t.narrowest = islands, t.Size
	multiple := uint64(1)
	for k, island := range islands {
		if i := slices.Index(island, t.Rank); i >= 0 {
			t.home, t.index = k, i
		}
		n := len(island)
		t.narrowest, t.widest = min(t.narrowest, n), max(t.widest, n)
		t.spread = t.spread || slices.ContainsFunc(island, func(rank int) bool { return hosts[rank] != hosts[island[0]] })
		for step := multiple; multiple%uint64(n) != 0 && multiple <= uint64(t.Small); {
			multiple += step
		}
	}
	if t.even = vector * uint64(len(islands)) * multiple; t.even > uint64(t.Small) {
		t.even = vector
	}
}

// Next returns the rank after this one in the ring.
func (t *Topology) Next() int { return (t.Rank + 1) % t.Size }

// Prev returns the rank before it.
func (t *Topology) Prev() int { return (t.Rank + t.Size - 1) % t.Size }

// HasLibraries reports whether any island has several ranks.
func (t *Topology) HasLibraries() bool { return t.widest > 1 }

// InOneCCL reports whether the library of this rank's island, if it has one, is Intel's.
// That gets no sends or receives, for which it would make the host wait.
func (t *Topology) InOneCCL() bool { return t.intel }

func (t *Topology) isOneIsland() bool { return len(t.islands) == 1 }

// Islands returns their number. Without libraries, each rank counts as one.
func (t *Topology) Islands() int { return cmp.Or(len(t.islands), t.Size) }

// Mates returns the ranks of this one's island, in order.
func (t *Topology) Mates() []int {
	if t.islands == nil {
		return []int{t.Rank}
	}
	return t.islands[t.home]
}

// IsMate reports whether another rank is in this one's island.
func (t *Topology) IsMate(rank int) bool {
	return t.HasLibraries() && rank != t.Rank && contains(t.islands[t.home], rank)
}

func (t *Topology) String() string {
	if t.islands == nil {
		return "one ring"
	}
	return fmt.Sprintf("%d, with %d ranks on this one", len(t.islands), len(t.Mates()))
}

func (t *Topology) alone() bool { return len(t.islands[t.home]) == 1 }

// ahead returns the island so many places further round the ring of islands.
func (t *Topology) ahead(places int) int {
	return (t.home + places + 2*len(t.islands)) % len(t.islands)
}

func (t *Topology) islandOf(rank int) int {
	return slices.IndexFunc(t.islands, func(island []int) bool { return contains(island, rank) })
}

func contains(island []int, rank int) bool {
	_, found := slices.BinarySearch(island, rank)
	return found
}

func hasLibrary(m wire.Member) bool { return m.Library != "" && m.Vendor != wire.Host }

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

// FirstMates returns, for each rank, the first of its island.
func FirstMates(members []wire.Member) []int {
	first := make([]int, len(members))
	for _, island := range findIslands(members) {
		for _, rank := range island {
			first[rank] = island[0]
		}
	}
	return first
}

// OneIsland reports whether the vendor's library is to take the whole communicator.
func OneIsland(members []wire.Member) bool {
	stays := func(m wire.Member) bool { return m.Features&wire.FeatureStays != 0 }
	return len(findIslands(members)) == 1 && hasLibrary(members[0]) && !slices.ContainsFunc(members, stays)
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

// gainFromLibraries reports false if all that they would do is carry bytes over TCP, which the kernel and the proxy do faster.
func gainFromLibraries(members []wire.Member, islands [][]int) bool {
	for _, island := range islands {
		machines := map[string]bool{}
		for _, rank := range island {
			m := members[rank]
			if m.Features&wire.FeatureCopies != 0 || machines[m.Machine] || (len(island) > 1 && m.Features&wire.FeatureSockets == 0) {
				return true
			}
			machines[m.Machine] = true
		}
	}
	return len(islands) == 1
}
