package host

import (
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/mem"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// task is a transfer on its way.
type task struct {
	*work.Transfer
	fifo        mem.FIFO
	first, done uint64 // chunks
}

// Exchange leaves Status.Done behind the serial if it could not finish.
func (q *queue) Exchange(x *work.Exchange, _ gpu.Stream) error {
	var room [work.MaxTransfers]task
	tasks, geometry := room[:x.Count], wire.Geometry{Slots: x.Slots, SlotSize: x.SlotSize}
	for i := range tasks {
		l := &x.Transfers[i]
		if _, err := q.Check(*l, gpu.Stream{}); err != nil {
			return err
		}
		tasks[i] = task{Transfer: l, first: q.chunks[l.Way] + uint64(l.First)}
		if l.FIFO != 0 {
			q.fifos[i] = *mem.Over(gpu.BytesAt(l.FIFO, uint64(geometry.FIFOSize())))
			tasks[i].fifo = mem.FIFO{Segment: &q.fifos[i], Geometry: geometry}
		}
	}
	loadScalar(&x.Reduction)
	defer q.backoff.Reset()
	for left := true; left; {
		moved := false
		left = false
		for i := range tasks {
			e := &tasks[i]
			before := e.done
			ended, stuck := q.advance(x, e, e.Follows && tasks[i-1].done <= e.done)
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
	for _, e := range tasks {
		if e.FIFO != 0 {
			q.chunks[e.Way] += e.done
			q.Status.Exchanged[e.Via][e.Way%2].Add(e.Bytes())
		}
	}
	q.Status.Done.Store(x.Serial)
	return nil
}

// advance moves the transfer's next chunk if it can, and unless its bytes have yet to be sent.
func (q *queue) advance(x *work.Exchange, e *task, unsent bool) (ended, stuck bool) {
	n, offset := e.first+e.done, e.done*uint64(e.Piece)
	cut := e.FIFO != 0 && e.fifo.IsCut(e.Way.Sends()) // first: what came before the cut still counts
	if e.done > 0 && offset >= e.Bytes() {
		return e.FIFO == 0 || !e.Way.Sends() || e.Via != work.Proxied || cut || e.fifo.Freed(n-1), false
	}
	size, tag, does := min(uint64(e.Piece), e.Bytes()-offset), uint64(x.Signature|wire.TransferSignature(e.Size*uint64(x.Sized))), uint32(0)
	if x.Op = uint32(e.Op); e.Finishes {
		does = work.Finish
	}
	var own []byte
	if e.Src != 0 {
		own = gpu.BytesAt(e.Src+offset, size)
	}
	switch {
	case e.FIFO == 0:
		copy(gpu.BytesAt(e.Dst+offset, size), own)
	case e.Way.Sends() && e.fifo.HasRoom(n):
		carry(&x.Reduction, does, nil, own, e.fifo.Slot(n)[:size], nil)
		e.fifo.Publish(n, int(size), tag)
	case e.Way.Sends() || !e.fifo.Filled(n):
		if e.Way == x.FromPrev && x.Sized != 0 && q.In.Filled(q.taken) && !e.fifo.Filled(n) {
			q.Status.Awaited.Store(tag)
			q.Status.Instead.Store(q.In.Tag(q.taken))
		}
		if cut {
			q.Status.StarvedWay.Store(uint64(e.Way) + 1)
		}
		return false, cut
	case !wire.Signature(tag).Agrees(wire.Signature(e.fifo.Tag(n))):
		q.Status.Ours.Store(tag)
		q.Status.Theirs.Store(e.fifo.Tag(n))
		q.Status.MismatchedWay.Store(uint64(e.Way) + 1)
		return false, true
	case unsent:
		return false, false
	default:
		carry(&x.Reduction, does, e.fifo.Slot(n)[:size], own, nil, gpu.BytesAt(e.Dst+offset, size))
		e.fifo.Free(n)
	}
	e.done++
	return false, false
}
