package ncclnet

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
	perChannel  = 512 << 10
	untunedFrom = 8 * perChannel
)

// channelsFor returns the most channels that a collective should take, or 0 to leave that
// to NCCL. The costs are NCCL's, by algorithm and protocol. Ranks must answer alike, and so must releases.
func channelsFor(bytes uint64, costs []float32, protocols int) int {
	if bytes <= untunedUpTo || bytes >= untunedFrom {
		return 0
	}
	cheapest := -1
	for i, cost := range costs {
		if cost >= 0 && (cheapest < 0 || cost < costs[cheapest]) {
			cheapest = i
		}
	}
	switch wanted := int(bytes / perChannel); {
	case cheapest < 0:
	case cheapest/protocols == tree: // its messages are four times a ring's
		return max(wanted, 4)
	case cheapest/protocols == ring || cheapest/protocols == pat:
		return max(wanted, 2)
	}
	return 0
}
