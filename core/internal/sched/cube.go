package sched

import (
	"math/bits"

	"github.com/hetlink/hetlink/core/internal/wire"
)

// cube is how the butterfly sees the ranks: in order on the corners of a hypercube. If their number is no power of two,
// the first corners have two each, and the second of those deals only with the first. Hosts mostly have consecutive
// ranks, so the low dimensions stay inside a host.
type cube struct {
	dims, folded int // folded corners have two ranks
	along        []edges
	toFirst      edges // from the second ranks
	// A corner's mirror has its bits in reverse. Blocks that go there first can cross the dimensions in the other order.
	mirrors  bool
	toMirror edges
}

func newCube(hosts []int) cube {
	q := cube{dims: bits.Len(uint(len(hosts))) - 1}
	q.folded = len(hosts) - q.corners()
	between := func(other func(corner int) int) edges {
		return countEdges(hosts, func(rank int) int {
			if corner := q.cornerOf(rank); rank == q.rankAt(corner) {
				return q.rankAt(other(corner))
			}
			return rank
		})
	}
	for dim := range q.dims {
		q.along = append(q.along, between(func(corner int) int { return corner ^ 1<<dim }))
	}
	q.toFirst = countEdges(hosts, func(rank int) int { return q.rankAt(q.cornerOf(rank)) })
	q.mirrors, q.toMirror = q.along[0] < q.along[q.dims-1], between(q.mirror)
	return q
}

func (q *cube) corners() int { return 1 << q.dims }

// rankAt returns a corner's first rank, or after the last corner the number of ranks.
func (q *cube) rankAt(corner int) int { return corner + min(corner, q.folded) }

func (q *cube) cornerOf(rank int) int { return max(rank/2, rank-q.folded) }

func (q *cube) mirror(corner int) int { return int(bits.Reverse32(uint32(corner)) >> (32 - q.dims)) }

// cubePlane's FIFOs together pin a quarter of what the ring's do, unless there are so many that each would be too short.
var cubePlane = newPlane(3, planeTraits{bothWays: true, geometry: func(t *Topology) wire.Geometry {
	peers := t.dims + min(t.folded, 1)
	room := t.Slots * t.SlotSize / 4 >> bits.Len(uint(peers-1))
	slots := min(max(room/t.MinChunk, 8), 16)
	return wire.Geometry{Slots: slots, SlotSize: max(room/slots, t.MinChunk)}
}})

func cubePaths(t *Topology) (paths []Path) {
	if t.dims == 0 {
		return nil
	}
	with := func(rank int) {
		if rank != t.Rank {
			paths = append(paths, Path{cubePlane, rank, true}, Path{cubePlane, rank, false})
		}
	}
	corner := t.cornerOf(t.Rank)
	if first := t.rankAt(corner); first != t.Rank {
		with(first)
		return paths
	}
	with(t.rankAt(corner+1) - 1)
	for dim := range t.dims {
		with(t.rankAt(corner ^ 1<<dim))
	}
	if t.mirrors {
		with(t.rankAt(t.mirror(corner)))
	}
	return paths
}
