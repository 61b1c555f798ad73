package host

import (
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// ring reports whether it got to the end.
func (q *queue) ring(l *work.Launch) bool {
	p, out, in := &l.Ring, &q.ends[work.ToNext], &q.ends[work.FromPrev]
	if l.Signature != 0 && !q.open(l, in, out) {
		return false
	}
	for i := range p.Items {
		it := p.Item(i)
		it.Taken, it.Given = it.Taken+in.first, it.Given+out.first
		if !q.pass(l, it) {
			return false
		}
	}
	in.done, out.done = p.Chunks()
	return true
}

// open deals with the launch's notices, and with those that earlier launches owe.
func (q *queue) open(l *work.Launch, in, out *end) bool {
	notices, most := l.Ring.Notices, uint64(0)
	if notices&work.GiveNotice != 0 && !q.pass(l, work.Item{Does: work.Give, Given: out.first}) {
		return false
	}
	if notices&work.OweNotice != 0 {
		most = uint64(min(l.Slots/2, gpu.MaxOwed))
	}
	if !q.pay(in, most) {
		return false
	}
	if owed := &q.Status.Owed[in.first%gpu.MaxOwed]; most > 0 {
		owed.Signature.Store(uint64(l.Signature))
		owed.Chunk.Store(in.first + 1)
		q.owed++
	}
	return notices&work.TakeNotice == 0 || q.pass(l, work.Item{Does: work.Take, Taken: in.first})
}

// pay compares the notices that earlier launches owe: those that have come, and as many more as leaves fewer than most.
func (q *queue) pay(in *end, most uint64) bool {
	for ; q.owed > 0 && (q.owed >= most || in.fifo.Filled(in.first-q.owed)); q.owed-- {
		chunk := in.first - q.owed
		if !q.wait(in, func() bool { return in.fifo.Filled(chunk) }) || !q.isSameCall(in, wire.Signature(q.Status.Owed[chunk%gpu.MaxOwed].Signature.Load()), chunk) {
			return false
		}
		in.fifo.Free(chunk)
		q.Pause(nil)
	}
	return true
}

// pass waits for an item's slots, and moves it.
func (q *queue) pass(l *work.Launch, it work.Item) bool {
	out, in := &q.ends[work.ToNext], &q.ends[work.FromPrev]
	gives, takes := it.Does&work.Give != 0, it.Does&work.Take != 0
	if (gives && !q.wait(out, func() bool { return out.fifo.HasRoom(it.Given) })) ||
		(takes && !(q.wait(in, func() bool { return in.fifo.Filled(it.Taken) }) && q.isSameCall(in, l.Signature, it.Taken))) {
		return false
	}
	var data, own, slot, dst []byte
	if takes {
		var whole bool
		if data, whole = q.take(in, it.Taken, it.Size); !whole {
			return false
		}
		in.bytes += it.Size
	}
	if gives {
		slot, out.bytes = out.fifo.Slot(it.Given)[:it.Size], out.bytes+it.Size
	}
	if it.Does&work.Store != 0 {
		dst = gpu.BytesAt(in.Dst+it.Offset-l.Ring.DstStart, it.Size)
	}
	if it.Does&work.Load != 0 {
		own = gpu.BytesAt(out.Src+it.Offset-l.Ring.SrcStart, it.Size)
	}
	if it.Size > 0 {
		carry(&l.Reduction, it.Does, data, own, slot, dst)
	}
	if gives {
		out.fifo.Publish(it.Given, int(it.Size), uint64(l.Signature))
	}
	if takes {
		in.fifo.Free(it.Taken)
	}
	q.Pause(nil)
	return true
}
