package ncclnet

import "slices"

// NCCL's numbers for its algorithms. The others do not use this network as these do.
const (
	tree = 0
	ring = 1
	pat  = 6
)

// Large collectives need many channels to keep the GPU's reads going. But NCCL
// spreads small ones over them all too, and here each message costs some
// microseconds whatever its size.
const (
	untunedUpTo = 16 << 10
	ringFrom    = 64 << 10
	perChannel  = 1 << 20
	untunedFrom = 8 * perChannel
)

// tunedFrom is the first version of the net plugin whose hosts all ask this tuner.
const tunedFrom = 9

// costTable is NCCL's estimate for each algorithm and protocol. A negative one is not allowed.
type costTable struct {
	costs     []float32
	protocols int
}

func allowed(cost float32) bool { return cost >= 0 }

func (t costTable) of(algorithm int) []float32 { return t.costs[algorithm*t.protocols:][:t.protocols] }

// forbid does nothing to an algorithm that this NCCL lacks.
func (t costTable) forbid(algorithm int) {
	for i := algorithm * t.protocols; i < min((algorithm+1)*t.protocols, len(t.costs)); i++ {
		t.costs[i] = -1
	}
}

// cheapest returns the algorithm that NCCL will take, or -1.
func (t costTable) cheapest() int {
	best, algorithm := float32(0), -1
	for i, cost := range t.costs {
		if allowed(cost) && (algorithm < 0 || cost < best) {
			best, algorithm = cost, i/t.protocols
		}
	}
	return algorithm
}

// tune returns the most channels that a collective should take, or 0 to leave
// that to NCCL. Ranks must answer alike, and so must releases.
func tune(hosts, ranks int, bytes uint64, t costTable) (channels int) {
	if hosts <= 1 { // the network is not used
		return 0
	}
	// Between two ranks all have a ring's hops. But a tree uses one direction at a time, and PAT takes up to three times as long.
	if ranks == 2 && bytes >= ringFrom && slices.ContainsFunc(t.of(ring), allowed) {
		t.forbid(tree)
		t.forbid(pat)
	}
	if bytes <= untunedUpTo || bytes >= untunedFrom || !slices.Contains([]int{tree, ring, pat}, t.cheapest()) {
		return 0
	}
	return max(int(bytes/perChannel), 2)
}
