// Package host owns the device of a rank without a GPU. It does on the
// caller's thread what the kernel does on a GPU, and calls gpu, kernel, codec and mem.
package host

import (
	"encoding/binary"
	"slices"

	"github.com/hetlink/hetlink/core/internal/codec"
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/mem"
	"github.com/hetlink/hetlink/core/internal/spin"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// Device is the host's CPU.
type Device struct{}

// Info implements gpu.Device.
func (Device) Info() gpu.Info { return gpu.Info{Vendor: wire.Host, Ordinal: -1} }

// Open implements gpu.Device.
func (Device) Open(w gpu.Wiring) (gpu.Queue, error) { return newQueue(w), nil }

// Runner does launches on memory that needs no checking.
type Runner interface {
	// Carry reports whether it got to the end. Otherwise the status says why, unless it was aborted.
	Carry(*work.Launch) bool
}

// NewRunner returns one that leaves Status.Done to its caller.
func NewRunner(w gpu.Wiring) Runner { return newQueue(w) }

func newQueue(w gpu.Wiring) *queue { return &queue{Wiring: w, chunks: map[work.Way]uint64{}} }

// Use implements gpu.Device.
func (Device) Use(f func()) error {
	f()
	return nil
}

type queue struct {
	gpu.Wiring
	chunks  map[work.Way]uint64 // of earlier launches
	owed    uint64              // the last of those from the previous rank, which are notices still to be compared
	backoff spin.Backoff
	ends    [work.MaxTransfers]end
	room    []byte // for a chunk that came packed
}

// end is a transfer on its way.
type end struct {
	*work.Transfer
	fifo               mem.FIFO
	segment            mem.Segment
	first, done, bytes uint64 // chunks before it and of it, and what those had
	saved              uint64 // of those bytes
	ended              bool
}

func (*queue) Replayable() bool    { return false }
func (*queue) Idle() bool          { return true }
func (*queue) Close(unused func()) { unused() }

// Run leaves Status.Done behind the serial if it could not finish.
func (q *queue) Run(l *work.Launch, _ gpu.Stream) error {
	for i := range l.Count {
		if i > work.FromPrev && l.Transfers[0].Flags&work.OnRing != 0 {
			break
		}
		if _, err := q.Check(l.Transfers[i], gpu.Stream{}); err != nil {
			return err
		}
	}
	err := checkWords(l)
	if err == nil && q.Carry(l) {
		q.Status.Done.Store(l.Serial)
	}
	return err
}

func (q *queue) Carry(l *work.Launch) bool {
	q.Status.Mark.Store(gpu.Running)
	defer q.Status.Mark.Store(uint64(l.Leaves))
	ends := q.ends[:l.Count]
	for i := range ends {
		t, e, geometry := &l.Transfers[i], &ends[i], wire.Geometry{Slots: l.Slots, SlotSize: l.SlotSize}
		if t.Flags&work.OnRing != 0 {
			geometry = q.In.Geometry
		} else if t.Flags&work.Short != 0 {
			geometry.SlotSize = work.ShortSlot
		}
		if *e = (end{Transfer: t, first: q.chunks[t.Way] + uint64(t.First)}); t.FIFO != 0 {
			e.segment = *mem.Over(gpu.BytesAt(t.FIFO, uint64(geometry.FIFOSize())))
			e.fifo = mem.FIFO{Segment: &e.segment, Geometry: geometry}
		}
	}
	if l.ScaleAt != 0 {
		var scale [8]byte
		copy(scale[:], gpu.BytesAt(l.ScaleAt, uint64(l.Element.Bits/8)))
		l.Scale = binary.LittleEndian.Uint64(scale[:])
	}
	defer q.backoff.Reset()
	if (l.Ring.Rounds > 0 && !q.ring(l)) || (l.Ring.Rounds == 0 && !q.exchange(l, ends)) {
		return false
	}
	for i := range ends {
		e := &ends[i]
		if e.FIFO == 0 {
			continue
		}
		q.chunks[e.Way] += e.done
		q.Status.Moved[e.Via][e.Way%2].Add(e.bytes - e.saved)
		if e.saved > 0 {
			e.fifo.Saved(false).Add(e.saved)
		}
		// A peer that is gone needs nothing more, and our result is whole.
		if n := e.first + e.done; e.Way.Sends() && e.Via == work.Proxied && l.Ring.Hasty == 0 && n > 0 &&
			!q.wait(e, func() bool { return e.fifo.Freed(n-1) || e.fifo.IsCut(true) }) {
			return false
		}
	}
	return true
}

// wait reports false after an abort, or if the peer is gone.
func (q *queue) wait(e *end, ready func() bool) bool {
	for q.backoff.Reset(); ; q.Pause(&q.backoff) {
		switch cut := e.fifo.IsCut(e.Way.Sends()); { // first: what came before the cut still counts
		case ready():
			q.backoff.Reset()
			return true
		case q.Status.Control.Load()&gpu.Abort != 0:
			return false
		case cut:
			q.Status.Starved.Store(uint64(e.Way) + 1)
			return false
		}
	}
}

// isSameCall says so in the status if it is not.
func (q *queue) isSameCall(e *end, ours wire.Signature, chunk uint64) bool {
	theirs := e.fifo.Tag(chunk)
	if ours.Agrees(wire.Signature(theirs)) {
		return true
	}
	q.Status.Ours.Store(uint64(ours))
	q.Status.Theirs.Store(theirs)
	q.Status.Mismatched.Store(uint64(e.Way) + 1)
	return false
}

// take returns a chunk of a known size. If that is damaged, it says so in the status.
func (q *queue) take(e *end, chunk, size uint64) (data []byte, whole bool) {
	packed := e.fifo.Chunk(chunk)
	if e.Packing == 0 || uint64(len(packed)) >= size {
		return e.fifo.Slot(chunk)[:size], true
	}
	q.room = slices.Grow(q.room[:0], int(size))[:size]
	if codec.Fastest.Unpack(q.room, packed) != nil {
		q.Status.Damaged.Store(uint64(e.Way) + 1)
		return nil, false
	}
	e.saved += size - uint64(len(packed))
	return q.room, true
}

// carry writes what came, the rank's own or their reduction to a slot and a destination. Any may be nil.
func carry(r *work.Reduction, does uint32, data, own, out, dst []byte) {
	switch {
	case own == nil:
	case data == nil && wire.Op(r.Op) < wire.Avg:
		data = own
	case dst != nil:
		data, dst = reduce(r, does, dst, data, own), nil
	default:
		data, out = reduce(r, does, out, data, own), nil
	}
	copy(out, data)
	copy(dst, data)
}
