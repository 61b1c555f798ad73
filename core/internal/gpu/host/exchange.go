package host

import (
	"unsafe"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// exchange reports whether it got to the end.
func (q *queue) exchange(l *work.Launch, ends []end) bool {
	if len(ends) > 0 && ends[0].Flags&work.OnRing != 0 && !q.pay(&ends[work.FromPrev], 0) {
		return false
	}
	for left := true; left; {
		moved, busy := false, false // that is, a phase is
		left = false
		for i := 0; i < len(ends) && (!busy || ends[i].Flags&work.Waits == 0); i++ {
			e := &ends[i]
			before := e.done
			if !e.ended && !q.advance(l, i, e.Flags&work.Follows != 0 && ends[i-1].done <= e.done) {
				return false
			}
			left, moved, busy = left || !e.ended, moved || e.done != before, busy || (!e.ended && e.Flags&work.OnRing == 0)
		}
		switch {
		case moved:
			q.backoff.Reset()
			q.Pause(nil)
		case left && q.Status.Control.Load()&gpu.Abort != 0:
			return false
		case left:
			q.Pause(&q.backoff)
		}
	}
	return true
}

// advance moves a transfer's next chunk if it can, and unless its bytes have yet to be sent. It reports false if it never will.
func (q *queue) advance(l *work.Launch, i int, unsent bool) bool {
	e := &q.ends[i]
	n, sends, variable := e.first+e.done, e.Way.Sends(), e.Flags&work.Variable != 0
	signature := l.Signature | wire.TransferSignature(e.Size*uint64(l.Sized))
	switch cut := e.FIFO != 0 && e.fifo.IsCut(sends); { // first: what came before the cut still counts
	case e.FIFO == 0, sends && e.fifo.HasRoom(n):
	case sends || !e.fifo.Filled(n):
		if taken := q.chunks[q.InWay]; e.Way == q.FromPrev && l.Sized != 0 && q.In.Filled(taken) && !e.fifo.Filled(n) {
			q.Status.Awaited.Store(uint64(signature))
			q.Status.Instead.Store(q.In.Tag(taken))
		}
		if cut {
			q.Status.Starved.Store(uint64(e.Way) + 1)
		}
		return !cut
	case !q.isSameCall(e, signature, n):
		return false
	case unsent:
		return true
	}
	size, src, dst := min(uint64(e.Piece), e.Bytes()-e.bytes), e.Src+e.bytes, e.Dst+e.bytes
	if variable {
		if sends {
			size = min(uint64(e.Piece), spanOf(l, e.Way).Size-e.bytes)
		} else {
			size = uint64(min(e.Piece, uint32(len(e.fifo.Chunk(n)))))
		}
		if (e.Src != 0 && !q.enterSpan(l, e, e.Way, &src, size)) || (e.Dst != 0 && !q.enterSpan(l, e, e.Way|1, &dst, size)) {
			return false
		}
	}
	var own []byte
	if l.Op = uint32(e.Op); e.Src != 0 {
		own = gpu.BytesAt(src, size)
	}
	switch does := uint32(e.Flags&work.Finishes) * work.Finish; {
	case e.FIFO == 0:
		carry(&l.Reduction, does, nil, own, nil, gpu.BytesAt(dst, size))
	case sends:
		carry(&l.Reduction, does, nil, own, e.fifo.Slot(n)[:size], nil)
		e.fifo.Publish(n, int(size), uint64(signature))
	default:
		data, whole := q.take(e, n, size)
		if !whole {
			return false
		}
		carry(&l.Reduction, does, data, own, nil, gpu.BytesAt(dst, size))
		e.fifo.Free(n)
	}
	e.done, e.bytes = e.done+1, e.bytes+size
	if e.ended = size < uint64(e.Piece) || (!variable && e.bytes == e.Bytes()); e.ended && variable && e.Dst != 0 {
		spanOf(l, e.Way|1).Got = e.bytes
	}
	return true
}

func spanOf(l *work.Launch, way work.Way) *work.Span {
	return (*work.Span)(unsafe.Add(nil, l.SpansAt+work.SpanSize*uint64(uint32(way)%(2*l.Ranks))))
}

// enterSpan moves the address of a variable transfer's next chunk to its span. If it does not fit, it says so in the status.
func (q *queue) enterSpan(l *work.Launch, e *end, way work.Way, address *uint64, size uint64) bool {
	switch s, total := spanOf(l, way), e.bytes+size; {
	case int64(s.Size) < 0:
		q.Status.Misfit.Store(s.Size)
	case s.Start > e.Size || s.Size > e.Size-s.Start || total > s.Size || (!way.Sends() && size < uint64(e.Piece) && total < s.Least):
		q.Status.Misfit.Store(uint64(way) + 1)
	default:
		*address += s.Start
		return true
	}
	return false
}
