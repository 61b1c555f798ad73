package sched

import (
	"time"

	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// The ring algorithm takes one launch, in which each rank takes chunks from the previous rank and gives chunks to the next.
func init() { register(algorithm{name: "ring", offer: offerRing, build: buildRing}) }

// RingPlane joins neighbours in the ring of all ranks.
var RingPlane = newPlane(1, planeTraits{geometry: func(t *Topology) wire.Geometry { return t.Geometry }})

const take, load, store, give, finish = work.Take, work.Load, work.Store, work.Give, work.Finish

// phase is a run of like steps.
type phase struct {
	steps int
	does  uint32
}

// swaps reports whether two ranks each send their whole input and add the other's. That is one
// chunk, so one block takes both steps, and the first has read the buffer before the second writes it.
func swaps(t *Topology, c *Collective) bool {
	return c.Kind == wire.AllReduce && t.Size == 2 && c.Total < uint64(min(t.MinChunk, t.SlotSize)) && c.addsAsItSends()
}

// halves reports whether a segment is quicker as two chunks. Over TCP the proxies carry such halves
// on their own threads, while a longer chunk waits for a thread to wake at each end.
func (t *Topology) halves(segment uint64) bool {
	return t.hop(t.ring).Latency >= overLoopback.Latency && divideUp(segment, wire.MaxCopied) == 2
}

// offerRing takes every call.
func offerRing(t *Topology, c Collective) (int, time.Duration) {
	steps, segment, hop := c.passes()*time.Duration(t.Size-1), c.Total/uint64(t.Size), t.hop(t.ring)
	if c.rooted() || swaps(t, &c) {
		steps, segment = time.Duration(t.Size-1), c.Total
	}
	// The first chunk has to go through every step, and every byte over the slowest edge.
	leading, flowing := steps*(t.lap/time.Duration(t.Size)+t.chunkTime(segment)), flowTime(segment, hop.Rate)
	if c.rooted() {
		return 0, leading + (steps-1)*flowTime(min(segment, uint64(t.MinChunk)), hop.Rate) + flowing
	}
	return 0, max(leading+steps*flowTime(min(segment, uint64(t.MinChunk)), hop.Rate), t.stepTime(t.ring, 0)+steps*flowing)
}

func buildRing(s *Schedule, t *Topology, c Collective, _ int) {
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
	case swaps(t, &c):
		r.Segments, r.Segment, r.First = 1, c.Total, 0
		lay(t, &r, phase{1, load | give}, phase{1, take | load | finish | store})
	case c.Kind == wire.AllReduce: // a reduce-scatter and then an all-gather, so every rank gets the same bits
		r.Segment = wire.RoundUp(divideUp(c.Total, uint64(t.Size)), vector)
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
	s.NeedsEveryRank = c.Total > 0 && t.Size > 1 && !c.rooted()
	s.Steps[0].NeedsEveryRank = s.NeedsEveryRank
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
	if isSwap := r.Segments == 1 && r.Steps > 1; t.halves(r.Segment) && !isSwap {
		pieces = max(pieces, 2)
	}
	rounds := divideUp(pieces, width)
	width = divideUp(pieces, rounds)
	r.Piece = uint32(wire.RoundUp(divideUp(r.Segment, rounds*width), wire.ChunkAlign))
	r.Rounds, r.Width = uint32(rounds), uint32(width)
	r.Items = r.Rounds * r.Steps * r.Width
}
