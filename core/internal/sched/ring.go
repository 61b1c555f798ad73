package sched

import (
	"math"

	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// The ring algorithm takes one launch, in which each rank takes chunks from the previous rank and gives chunks to the next.
func init() { register(algorithm{name: "ring", order: math.MaxInt32, build: buildRing}) }

// RingPlane joins neighbours in the ring of all ranks.
var RingPlane = newPlane(1, planeTraits{geometry: func(t *Topology) wire.Geometry { return t.Geometry }})

const take, load, store, give, finish = work.Take, work.Load, work.Store, work.Give, work.Finish

// phase is a run of like steps.
type phase struct {
	steps int
	does  uint32
}

func buildRing(s *Schedule, t *Topology, c Collective) bool {
	r := c.emptyRing(t)
	r.Total, r.Segment, r.First = c.Total, c.Total/uint64(r.Segments), uint32(t.Rank)%r.Segments
	own := uint32(store) // of this rank's own part, where that is only copied
	if c.inPlace() || c.Dst == 0 {
		own = 0
	}
	switch middle := t.Size - 2; {
	case c.Total == 0: // it has no buffers and waits for nobody, but the others must have made it too
		if c, r.Segments, s.Reduction = (Collective{Signature: c.Signature}), 0, (work.Reduction{}); t.Size > 1 {
			r.Notices = work.GiveNotice | work.OweNotice
		}
	case t.Size == 1 && c.reduces():
		lay(t, &r, phase{1, load | store})
	case t.Size == 1:
		lay(t, &r, phase{1, load | own})
	case c.Kind == wire.AllReduce && t.Size == 2 && c.Total <= uint64(t.RoundTrip):
		roundTrip(t, &r)
	case c.Kind == wire.AllReduce: // a reduce-scatter and then an all-gather, so every rank gets the same bits
		r.Segment = roundUp(divideUp(c.Total, uint64(t.Size)), vector)
		lay(t, &r, phase{1, load | give}, phase{middle, take | load | give}, phase{1, take | load | finish | store | give},
			phase{middle, take | store | give}, phase{1, take | store})
	case c.Kind == wire.ReduceScatter: // each segment starts just after the rank that keeps it
		r.First = uint32(t.Prev())
		lay(t, &r, phase{1, load | give}, phase{middle, take | load | give}, phase{1, take | load | finish | store})
	case c.Kind == wire.AllGather:
		lay(t, &r, phase{1, load | give | own}, phase{middle, take | store | give}, phase{1, take | store})
	case c.Kind == wire.Reduce:
		chain(t, &r, (c.Root+1)%t.Size, load, take|load, take|load|finish|store)
	default:
		chain(t, &r, c.Root, load|own, take|store, take|store)
	}
	s.addRing(t, &c, r)
	s.NeedsEveryRank = r.Segments > 1
	return true
}

// roundTrip has rank 1 finalise everything, which spares rank 0 a chunk and the wait for its
// acknowledgement. Rank 1 still starts with an empty one, or ranks that disagree might both only wait.
func roundTrip(t *Topology, r *work.Ring) {
	if r.Segment = roundUp(r.Total, vector); t.Rank == 0 {
		lay(t, r, phase{1, load | give}, phase{1, take}, phase{1, take | store})
	} else {
		lay(t, r, phase{1, give}, phase{1, take | load | finish | store | give})
	}
}

// chain is for data that starts at one rank and ends before it. The others would wait before they gave anything, and so begin with a notice.
func chain(t *Topology, r *work.Ring, start int, first, between, last uint32) {
	does := between | give
	switch r.Notices = work.GiveNotice | work.TakeNotice; start {
	case t.Rank:
		does, r.Notices = first|give, work.OweNotice
	case t.Prev():
		r.Notices = work.GiveNotice
	}
	if t.Next() == start { // which has done its part, and can do without the notice
		does, r.Hasty = last, 1
	}
	lay(t, r, phase{1, does})
}

// lay fills in the steps and cuts the segments into pieces.
func lay(t *Topology, r *work.Ring, phases ...phase) {
	for i, ph := range phases {
		steps := uint32(ph.steps)
		r.Steps += steps
		r.Until[i], r.Does[i] = r.Steps, ph.does
		if ph.does&take != 0 {
			r.Takes += steps
		}
		if ph.does&give != 0 {
			r.Gives += steps
		}
	}
	// A round fills half the FIFO, so one step can drain while the next fills.
	width := uint64(t.Slots / 2)
	pieces := max(divideUp(r.Segment, uint64(t.SlotSize)), min(r.Segment/uint64(t.MinChunk), width))
	rounds := divideUp(pieces, width)
	width = divideUp(pieces, rounds)
	r.Piece = uint32(roundUp(divideUp(r.Segment, rounds*width), wire.ChunkAlign))
	r.Rounds, r.Width = uint32(rounds), uint32(width)
	r.Items = r.Rounds * r.Steps * r.Width
}
