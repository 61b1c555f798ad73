// Package host owns the device of a rank without a GPU. It does on the
// caller's thread what the kernel does on a GPU, and calls gpu and mem.
package host

import (
	"encoding/binary"
	"sync/atomic"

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
func (Device) Open(w gpu.Wiring) (gpu.Queue, error) {
	return &queue{Wiring: w, chunks: map[work.Way]uint64{}}, nil
}

// Use implements gpu.Device.
func (Device) Use(f func()) error {
	f()
	return nil
}

type queue struct {
	gpu.Wiring
	taken, given uint64              // chunks of earlier launches
	chunks       map[work.Way]uint64 // and of earlier exchanges
	owed         uint64              // the last of those taken, which are notices still to be compared
	backoff      spin.Backoff
	fifos        [work.MaxTransfers]mem.Segment // of the exchange that runs
}

func (*queue) Replayable() bool { return false }
func (*queue) Idle() bool       { return true }

func (*queue) Close(unused func()) { unused() }

// Run leaves Status.Done behind the launch's serial if it could not finish.
func (q *queue) Run(p *work.Ring, _ gpu.Stream) error {
	if err := checkBuffers(p); err != nil {
		return err
	}
	if loadScalar(&p.Reduction); p.Signature != 0 && !q.open(p) {
		return nil
	}
	for i := range p.Items {
		it := p.Item(i)
		it.Taken, it.Given = it.Taken+q.taken, it.Given+q.given
		if !q.acquire(p.Signature, it) {
			return nil
		}
		q.move(p, it)
		q.release(p.Signature, it)
	}
	taken, given := p.Chunks()
	q.taken, q.given = q.taken+taken, q.given+given
	// A next rank that is gone needs nothing more, and our result is whole.
	if q.Flush && p.Hasty == 0 && q.given > 0 && !q.wait(func() bool { return q.Out.Freed(q.given - 1) }, gpu.NextCut, nil) &&
		q.Status.Control.Load()&gpu.NextCut == 0 {
		return nil
	}
	q.Status.Done.Store(p.Serial)
	return nil
}

// open deals with the launch's notices, and with those that earlier launches owe.
func (q *queue) open(p *work.Ring) bool {
	if p.Notices&work.GiveNotice != 0 && !q.passNotice(p.Signature, work.Give, q.given) {
		return false
	}
	most := uint64(0)
	if p.Notices&work.OweNotice != 0 {
		most = uint64(min(q.In.Slots/2, gpu.MaxOwed))
	}
	for ; q.owed > 0 && (q.owed >= most || q.In.Filled(q.taken-q.owed)); q.owed-- {
		if chunk := q.taken - q.owed; !q.passNotice(wire.Signature(q.Status.Owed[chunk%gpu.MaxOwed].Signature.Load()), work.Take, chunk) {
			return false
		}
	}
	if owed := &q.Status.Owed[q.taken%gpu.MaxOwed]; most > 0 {
		owed.Signature.Store(uint64(p.Signature))
		owed.Chunk.Store(q.taken + 1)
		q.owed++
	}
	return p.Notices&work.TakeNotice == 0 || q.passNotice(p.Signature, work.Take, q.taken)
}

func (q *queue) passNotice(s wire.Signature, does uint32, chunk uint64) bool {
	it := work.Item{Does: does, Taken: chunk, Given: chunk}
	passes := q.acquire(s, it)
	if passes {
		q.release(s, it)
	}
	return passes
}

func (q *queue) release(s wire.Signature, it work.Item) {
	if it.Does&work.Give != 0 {
		q.Out.Publish(it.Given, int(it.Size), uint64(s))
		q.Status.Sent.Add(it.Size)
	}
	if it.Does&work.Take != 0 {
		q.In.Free(it.Taken)
		q.Status.Received.Add(it.Size)
	}
	q.Pause(nil)
}

func (q *queue) acquire(s wire.Signature, it work.Item) bool {
	if it.Does&work.Give != 0 && !q.wait(func() bool { return q.Out.HasRoom(it.Given) }, gpu.NextCut, &q.Status.StarvedByNext) {
		return false
	}
	if it.Does&work.Take == 0 {
		return true
	}
	if !q.wait(func() bool { return q.In.Filled(it.Taken) }, gpu.PrevCut, &q.Status.StarvedByPrev) {
		return false
	}
	if theirs := q.In.Tag(it.Taken); !s.Agrees(wire.Signature(theirs)) {
		q.Status.Ours.Store(uint64(s))
		q.Status.Theirs.Store(theirs)
		q.Status.Mismatch.Store(1)
		return false
	}
	return true
}

func (q *queue) wait(ready func() bool, cut uint64, starved *atomic.Uint64) bool {
	defer q.backoff.Reset()
	for {
		control := q.Status.Control.Load() // first: what came before the cut still counts
		switch {
		case ready():
			return true
		case control&(gpu.Abort|cut) == 0:
			q.Pause(&q.backoff)
		case control&gpu.Abort == 0 && starved != nil:
			starved.Store(1)
			return false
		default:
			return false
		}
	}
}

func (q *queue) move(p *work.Ring, it work.Item) {
	if it.Size == 0 {
		return
	}
	var data, own, out, dst []byte
	if it.Does&work.Take != 0 {
		data = q.In.Slot(it.Taken)[:it.Size]
	}
	if it.Does&work.Give != 0 {
		out = q.Out.Slot(it.Given)[:it.Size]
	}
	if it.Does&work.Store != 0 {
		dst = gpu.BytesAt(p.Dst+it.Offset-p.DstStart, it.Size)
	}
	if it.Does&work.Load != 0 {
		own = gpu.BytesAt(p.Src+it.Offset-p.SrcStart, it.Size)
	}
	carry(&p.Reduction, it.Does, data, own, out, dst)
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

func loadScalar(r *work.Reduction) {
	if r.ScaleAt != 0 {
		var scale [8]byte
		copy(scale[:], gpu.BytesAt(r.ScaleAt, uint64(r.Element.Bits/8)))
		r.Scale = binary.LittleEndian.Uint64(scale[:])
	}
}
