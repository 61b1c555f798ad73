// Package host owns the device of a rank without a GPU. It does on the
// caller's thread what the kernel does on a GPU, and calls gpu and mem.
package host

import (
	"encoding/binary"
	"errors"
	"os"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/core/internal/fault"
	"github.com/hetlink/hetlink/core/internal/gpu"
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
	return &queue{Wiring: w, chunks: map[gpu.Way]uint64{}}, nil
}

// Use implements gpu.Device.
func (Device) Use(f func()) error {
	f()
	return nil
}

type queue struct {
	gpu.Wiring
	taken, given uint64             // chunks of earlier plans
	chunks       map[gpu.Way]uint64 // and of earlier exchanges
	backoff      spin.Backoff
	rings        [gpu.MaxLegs]mem.Segment // of the exchange that runs
}

func (*queue) Replayable() bool { return false }
func (*queue) Idle() bool       { return true }

func (*queue) Close(unused func()) { unused() }

// Run leaves Status.Done behind the plan's serial if it could not finish.
func (q *queue) Run(p *gpu.Plan, _ gpu.Stream) error {
	if err := checkBuffers(p); err != nil {
		return err
	}
	loadScalar(&p.Reduction)
	for i := range p.Items {
		it := p.Item(i)
		it.Taken, it.Given = it.Taken+q.taken, it.Given+q.given
		if !q.acquire(p, it) {
			return nil
		}
		q.move(p, it)
		if it.Does&gpu.Give != 0 {
			q.Out.Publish(it.Given, int(it.Size), uint64(p.Signature))
			q.Status.Sent.Add(it.Size)
		}
		if it.Does&gpu.Take != 0 {
			q.In.Free(it.Taken)
			q.Status.Received.Add(it.Size)
		}
		q.Pause(nil)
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

func (q *queue) acquire(p *gpu.Plan, it gpu.Item) bool {
	if it.Does&gpu.Give != 0 && !q.wait(func() bool { return q.Out.HasRoom(it.Given) }, gpu.NextCut, &q.Status.StarvedByNext) {
		return false
	}
	if it.Does&gpu.Take == 0 {
		return true
	}
	if !q.wait(func() bool { return q.In.Filled(it.Taken) }, gpu.PrevCut, &q.Status.StarvedByPrev) {
		return false
	}
	if theirs := q.In.Tag(it.Taken); theirs != uint64(p.Signature) {
		q.Status.Ours.Store(uint64(p.Signature))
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

func (q *queue) move(p *gpu.Plan, it gpu.Item) {
	if it.Size == 0 {
		return
	}
	var data, own, out, dst []byte
	if it.Does&gpu.Take != 0 {
		data = q.In.Slot(it.Taken)[:it.Size]
	}
	if it.Does&gpu.Give != 0 {
		out = q.Out.Slot(it.Given)[:it.Size]
	}
	if it.Does&gpu.Store != 0 {
		dst = gpu.BytesAt(p.Dst+it.Offset-p.DstStart, it.Size)
	}
	if it.Does&gpu.Load != 0 {
		own = gpu.BytesAt(p.Src+it.Offset-p.SrcStart, it.Size)
	}
	carry(&p.Reduction, it.Does, data, own, out, dst)
}

// carry writes what came, the rank's own or their reduction to a slot and a destination. Any may be nil.
func carry(r *gpu.Reduction, does uint32, data, own, out, dst []byte) {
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

func loadScalar(r *gpu.Reduction) {
	if r.ScaleAt != 0 {
		var scale [8]byte
		copy(scale[:], gpu.BytesAt(r.ScaleAt, uint64(r.Element.Bits/8)))
		r.Scale = binary.LittleEndian.Uint64(scale[:])
	}
}

// checkBuffers touches both ends of each buffer, which finds a wrong pointer,
// and most wrong counts, before any other rank is involved.
func checkBuffers(p *gpu.Plan) error {
	if p.Src != 0 && !Usable(p.Src, p.SrcLen, false) {
		return fault.Argument.Errorf("the send buffer (%d bytes at %#x) is not readable host memory, and this rank has no GPU", p.SrcLen, p.Src)
	}
	if p.Dst != 0 && !Usable(p.Dst, p.DstLen, true) {
		return fault.Argument.Errorf("the receive buffer (%d bytes at %#x) is not writable host memory, and this rank has no GPU", p.DstLen, p.Dst)
	}
	if p.ScaleAt != 0 && !Usable(p.ScaleAt, uint64(p.Element.Bits/8), false) {
		return fault.Argument.Errorf("the scalar at %#x is not readable host memory, and this rank has no GPU", p.ScaleAt)
	}
	return nil
}

// Usable reports whether both ends of a buffer can be touched. The kernel does
// the touching: a fault of our own could reach a handler that the host has put
// in place of Go's.
func Usable(address, size uint64, write bool) bool {
	var ends [2]byte
	local := []unix.Iovec{{Base: &ends[0], Len: 2}}
	remote := []unix.RemoteIovec{{Base: uintptr(address), Len: 1}, {Base: uintptr(address + size - 1), Len: 1}}
	n, err := unix.ProcessVMReadv(pid, local, remote, 0)
	if write && n == len(ends) {
		n, err = unix.ProcessVMWritev(pid, local, remote, 0)
	}
	if err != nil && !errors.Is(err, unix.EFAULT) { // a sandbox may forbid the calls
		return readable(address) && readable(address+size-1)
	}
	return n == len(ends)
}

// readable has the kernel read a signal mask there, for a call that it then refuses.
func readable(address uint64) bool {
	const noSuchAction, maskSize = ^uintptr(0), 8
	_, _, errno := unix.RawSyscall6(unix.SYS_RT_SIGPROCMASK, noSuchAction, uintptr(address&^(maskSize-1)), 0, maskSize, 0, 0)
	return errno == unix.EINVAL
}

var pid = os.Getpid()
