package tagged

import (
	"time"

	"github.com/hetlink/hetlink/core/endpoint"
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/mem"
)

const (
	// earlyRoom is the most that is kept of one peer's sends. NCCL's buffers take as much, and programs
	// have come to rely on that: two ranks may each wait for a send before either receives.
	earlyRoom = 4 << 20
	// earlyUnit is the least that a message counts for in that room: a page.
	earlyUnit = 4 << 10
	// patience is how long each 64 KiB wait for their receive first, so that the second copy adds little to the wait.
	patience = time.Millisecond
)

// early is a payload that is taken before a receive has asked for it.
type early struct {
	*mem.Segment
	err   error
	taken chan struct{}
}

func (o *offer) room() uint64 { return max(o.Size, earlyUnit) }

// keepLater is for an offer that has found no receive. The caller holds mu.
func (t *Table) keepLater(o *offer) {
	if o.Size > earlyRoom {
		return
	}
	o.overdue = time.AfterFunc(patience*time.Duration(1+o.Size>>16), func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		if o.matched || t.receiving.Err() != nil || t.sources[o.peer] != nil || t.kept[o.peer]+o.room() > earlyRoom {
			return
		}
		segment, err := mem.NewPrivate(int(o.room()))
		if err != nil {
			return // the send waits for its receive instead
		}
		e := &early{Segment: segment, taken: make(chan struct{})}
		o.early, t.unclaimed[e] = e, true
		t.kept[o.peer] += o.room()
		t.fetch(o, endpoint.Buffer{Address: gpu.AddressOf(e.Bytes), Size: o.Size}, func(err error) {
			e.err = err
			close(e.taken)
		})
	})
}

// handOver is for a caller that holds mu.
func (t *Table) handOver(o *offer, to endpoint.Buffer, done func(error)) {
	delete(t.unclaimed, o.early)
	t.takes.Go(func() {
		defer o.early.Close()
		if <-o.early.taken; o.early.err != nil {
			done(o.early.err)
		} else {
			done(o.end.Store(to, o.early.Bytes[:o.Size]))
		}
	})
}
