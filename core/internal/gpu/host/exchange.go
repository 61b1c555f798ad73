package host

import (
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/mem"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// errand is a leg on its way.
type errand struct {
	*gpu.Leg
	ring        mem.Ring
	first, done uint64 // chunks
}

// Exchange leaves Status.Done behind the serial if it could not finish.
func (q *queue) Exchange(x *gpu.Exchange, _ gpu.Stream) error {
	var room [gpu.MaxLegs]errand
	errands, geometry := room[:x.Count], wire.Geometry{Slots: x.Slots, SlotSize: x.SlotSize}
	for i := range errands {
		l := &x.Legs[i]
		if _, err := q.Check(*l, gpu.Stream{}); err != nil {
			return err
		}
		errands[i] = errand{Leg: l, first: q.chunks[l.Way] + uint64(l.First)}
		if l.Ring != 0 {
			q.rings[i] = *mem.Over(gpu.BytesAt(l.Ring, uint64(geometry.RingSize())))
			errands[i].ring = mem.Ring{Segment: &q.rings[i], Geometry: geometry}
		}
	}
	loadScalar(&x.Reduction)
	defer q.backoff.Reset()
	for left := true; left; {
		moved := false
		left = false
		for i := range errands {
			e := &errands[i]
			before := e.done
			ended, stuck := q.advance(x, e, e.Follows && errands[i-1].done <= e.done)
			if stuck {
				return nil
			}
			left, moved = left || !ended, moved || e.done != before
		}
		switch {
		case moved:
			q.backoff.Reset()
			q.Pause(nil)
		case left && q.Status.Control.Load()&gpu.Abort != 0:
			return nil
		case left:
			q.Pause(&q.backoff)
		}
	}
	for _, e := range errands {
		if e.Ring != 0 {
			q.chunks[e.Way] += e.done
			q.Status.Exchanged[e.Route][e.Way%2].Add(e.Bytes())
		}
	}
	q.Status.Done.Store(x.Serial)
	return nil
}

// advance moves the leg's next chunk if it can, and unless its bytes have yet to be sent.
func (q *queue) advance(x *gpu.Exchange, e *errand, unsent bool) (ended, stuck bool) {
	n, offset := e.first+e.done, e.done*uint64(e.Piece)
	cut := e.Ring != 0 && e.ring.IsCut(e.Way.Sends()) // first: what came before the cut still counts
	if e.done > 0 && offset >= e.Bytes() {
		return e.Ring == 0 || !e.Way.Sends() || e.Route != gpu.Relayed || cut || e.ring.Freed(n-1), false
	}
	size, tag, does := min(uint64(e.Piece), e.Bytes()-offset), uint64(x.Signature|wire.TransferSignature(e.Size*uint64(x.Sized))), uint32(0)
	if x.Op = uint32(e.Op); e.Finishes {
		does = gpu.Finish
	}
	var own []byte
	if e.Src != 0 {
		own = gpu.BytesAt(e.Src+offset, size)
	}
	switch {
	case e.Ring == 0:
		copy(gpu.BytesAt(e.Dst+offset, size), own)
	case e.Way.Sends() && e.ring.HasRoom(n):
		carry(&x.Reduction, does, nil, own, e.ring.Slot(n)[:size], nil)
		e.ring.Publish(n, int(size), tag)
	case e.Way.Sends() || !e.ring.Filled(n):
		if e.Way == x.FromPrev && x.Sized != 0 && q.In.Filled(q.taken) && !e.ring.Filled(n) {
			q.Status.Awaited.Store(tag)
			q.Status.Instead.Store(q.In.Tag(q.taken))
		}
		if cut {
			q.Status.StarvedWay.Store(uint64(e.Way) + 1)
		}
		return false, cut
	case !wire.Signature(tag).Agrees(wire.Signature(e.ring.Tag(n))):
		q.Status.Ours.Store(tag)
		q.Status.Theirs.Store(e.ring.Tag(n))
		q.Status.MismatchedWay.Store(uint64(e.Way) + 1)
		return false, true
	case unsent:
		return false, false
	default:
		carry(&x.Reduction, does, e.ring.Slot(n)[:size], own, nil, gpu.BytesAt(e.Dst+offset, size))
		e.ring.Free(n)
	}
	e.done++
	return false, false
}
