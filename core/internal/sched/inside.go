package sched

import (
	"time"

	"github.com/hetlink/hetlink/core/internal/wire"
)

// The inside algorithm is for ranks that are all one island, and yet have a communicator of ours.
// The library makes the whole call, between the notice that compares it and the barrier that vouches for it.
func init() {
	register(algorithm{name: "inside", library: true, offer: offerInside, build: buildInside, paths: barrierPaths})
}

var verbs = map[wire.Collective]Verb{
	wire.AllReduce: AllReduce, wire.Reduce: Reduce, wire.ReduceScatter: ReduceScatter, wire.Broadcast: Broadcast, wire.AllGather: AllGather,
}

func offerInside(t *Topology, c Collective) (int, time.Duration) {
	divides := wire.Op(c.Op) == wire.Avg && !c.Scales() // which a library is never asked to
	if !t.isOneIsland() || c.Total == 0 || c.reducesFP8() || divides {
		return 0, never
	}
	fixed, flowing := t.libraryTimes(c.Total)
	return 0, t.stepTime(t.ring, 0) + fixed + c.passes()*flowing
}

func buildInside(s *Schedule, t *Topology, c Collective, _ int) {
	s.addNotice(t, &c)
	part := Part{Verb: verbs[c.Kind], Send: c.Src, Receive: c.Dst, Bytes: c.Total, Peer: c.Root}
	switch {
	case c.blocks():
		part.Bytes /= uint64(t.Size)
	case c.Kind == wire.Broadcast && c.Src == 0:
		part.Send = c.Dst
	case c.Kind == wire.Broadcast && c.Dst == 0:
		part.Receive = c.Src
	}
	s.parts = append(s.parts, part)
	s.addParts(t)
	s.addBarrier(t)
}
