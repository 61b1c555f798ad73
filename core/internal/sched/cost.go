package sched

import (
	"cmp"
	"math/bits"
	"slices"
	"time"

	"github.com/hetlink/hetlink/core/internal/wire"
)

// The cost model. Its figures follow from the ranks' lanes and NICs, and never from a clock: the algorithm decides
// the order of a sum, and a job that runs twice must get the same bits. It works in integers, so that all CPUs choose alike.

const (
	libraryTime = 12 * time.Microsecond // a group of calls to the island's library

	// In ns.
	rdmaLatency, tcpLatency  = 8_000, 20_000
	kernelLaunch, copyLaunch = 6_000, 35_000 // after another on its stream

	// In MB/s.
	blockRate   = 8_000  // at which one chunk is written and then read
	stagedRate  = 20_000 // through pinned memory
	copiedRate  = 2_300  // without the kernel
	unknownRate = 3_125  // of a network that does not say
	socketRate  = 4_000  // of a library that has only TCP, at most
)

var (
	overIPC      = wire.Hop{Latency: 4_000, Rate: 50_000}
	overSHM      = wire.Hop{Latency: 5_000, Rate: stagedRate}
	overLoopback = wire.Hop{Latency: 15_000, Rate: 10_000}
	betweenGPUs  = wire.Hop{Latency: 2_000, Rate: 150_000} // by their library
)

// rateNetwork takes the slowest of what the ranks have. Local says that they all share memory, and ipc that they map each other's GPUs.
func rateNetwork(members []wire.Member, local, ipc bool) wire.Network {
	all := func(has func(wire.Member) bool) bool {
		return !slices.ContainsFunc(members, func(m wire.Member) bool { return !has(m) })
	}
	some := func(feature uint64) bool {
		return slices.ContainsFunc(members, func(m wire.Member) bool { return m.Features&feature != 0 })
	}
	n, rate, nics := wire.Network{Near: overLoopback, LibraryNear: betweenGPUs, NICs: 1, Launch: kernelLaunch}, uint32(1<<32-1), map[string]wire.NICs{}
	for _, m := range members {
		rate = min(rate, cmp.Or(m.Speed/8, unknownRate))
		nics[m.Machine] |= m.Address.NICs
	}
	// A library may have a fast network that hetlink cannot even see, such as Slingshot.
	n.Far, n.LibraryFar = wire.Hop{Latency: tcpLatency, Rate: min(rate, overLoopback.Rate)}, wire.Hop{Latency: rdmaLatency, Rate: betweenGPUs.Rate}
	if all(func(m wire.Member) bool { return m.Address.NICs != 0 }) {
		n.Far, n.NICs = wire.Hop{Latency: rdmaLatency, Rate: min(rate, stagedRate)}, wire.MaxNICs
		for _, ports := range nics {
			n.NICs = min(n.NICs, uint32(bits.OnesCount32(uint32(ports))))
		}
		if n.LibraryFar.Rate = rate; all(func(m wire.Member) bool { return m.Features&wire.FeatureDirect != 0 }) {
			n.Far.Rate = rate
		}
	}
	if some(wire.FeatureSockets) {
		n.LibraryFar = wire.Hop{Latency: tcpLatency, Rate: min(rate, socketRate)}
	}
	if ipc {
		n.Near = overIPC
	} else if all(func(m wire.Member) bool { return m.Address.Lanes&wire.OffersSHM != 0 }) {
		n.Near = overSHM
	}
	if local { // whatever NCCL_HOSTID says
		n.Far, n.NICs = n.Near, wire.MaxRanks
	}
	if some(wire.FeatureCopies) {
		n.Near.Rate, n.Far.Rate, n.Launch = min(n.Near.Rate, copiedRate), min(n.Far.Rate, copiedRate), copyLaunch
	}
	return n
}

// flowTime returns how long so many bytes take at a rate in MB/s.
func flowTime(bytes uint64, rate uint32) time.Duration {
	return time.Duration(bytes * 1000 / uint64(rate))
}

// edges are sends that ranks make at the same time. They are the most that leave any one host, and so 0 if none does.
type edges uint32

// countEdges takes the rank to which each sends.
func countEdges(hosts []int, peerOf func(rank int) int) (most edges) {
	leaving := make([]edges, len(hosts))
	for rank, host := range hosts {
		if hosts[peerOf(rank)] != host {
			leaving[host]++
			most = max(most, leaving[host])
		}
	}
	return most
}

// hop returns that of the slowest of such sends.
func (t *Topology) hop(e edges) wire.Hop {
	if e == 0 {
		return t.Near
	}
	return wire.Hop{Latency: t.Far.Latency, Rate: max(uint32(uint64(t.Far.Rate)*uint64(min(t.NICs, uint32(e)))/uint64(e)), 1)}
}

// chunkTime returns what the first chunk of so many bytes takes in the kernels.
func (t *Topology) chunkTime(bytes uint64) time.Duration {
	return flowTime(min(bytes, uint64(t.MinChunk)), blockRate)
}

// stepTime returns how long such sends of so many bytes take, if nothing overlaps them.
func (t *Topology) stepTime(e edges, bytes uint64) time.Duration {
	hop := t.hop(e)
	return time.Duration(hop.Latency) + t.chunkTime(bytes) + flowTime(bytes, hop.Rate)
}

// passes returns how often a call's buffer passes through the ranks.
func (c *Collective) passes() time.Duration {
	if c.Kind == wire.AllReduce {
		return 2
	}
	return 1
}

// libraryTimes returns what one pass of the libraries over a buffer takes with the barrier after it: the fixed part, and that for the bytes.
func (t *Topology) libraryTimes(bytes uint64) (fixed, flowing time.Duration) {
	hop, barrier := t.LibraryNear, t.Near
	if t.spread {
		hop, barrier = wire.Hop{Latency: t.LibraryFar.Latency, Rate: uint32(min(uint64(t.LibraryFar.Rate)*uint64(t.hostNICs()), uint64(hop.Rate)))}, t.Far
	}
	depth := time.Duration(bits.Len(uint(t.widest - 1)))
	fixed = libraryTime + depth*time.Duration(hop.Latency) + time.Duration(t.Launch) + (depth+2)/3*time.Duration(barrier.Latency)
	return fixed, flowTime(bytes-bytes/uint64(t.widest), hop.Rate)
}

// hostNICs returns how many the ranks of a host use together.
func (t *Topology) hostNICs() uint32 { return min(t.NICs, uint32(t.Size/t.hosts)) }
