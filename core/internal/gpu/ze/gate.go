package ze

import (
	"sync"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/driver"
	"github.com/hetlink/hetlink/core/internal/spin"
	"github.com/hetlink/hetlink/internal/fifo"
)

// gate is a copies.Gate. A list waits for an event in its command streamer, which needs no preemption.
type gate struct {
	awaited uintptr // the driver needs it on the heap
	// hasFailed is set if a list may not wait for long. The calling thread then waits first, until this says to stop.
	hasFailed func(*spin.Backoff) bool

	mu sync.Mutex // never held while a list may block
	// These have no lists. Once a list has signalled an event, the driver may not let the host do so, nor wait for that.
	byLists, byHost *stream
	marks           fifo.Queue[mark]
	opened          uintptr // until its list has got past it
	serial          uint64
}

func (d *device) newGate(w gpu.Wiring) *gate {
	g := &gate{byLists: &stream{device: d}, byHost: &stream{device: d}}
	if d.requestLimit() != nil {
		g.hasFailed = w.HasFailed
	}
	return g
}

// mark is a stop or an end that a list has yet to reach.
type mark struct {
	reached, opens uintptr
	ticket, serial uint64
}

func (*gate) Copy(list uintptr, dst, src, size uint64) error {
	return zeCopy.Call(list, uintptr(dst), uintptr(src), uintptr(size), 0, 0, 0)
}

// add shows a mark to Poll last, since its event may seem signalled while it is being appended.
func (g *gate) add(list uintptr, m mark) (_ mark, err error) {
	g.mu.Lock()
	if m.reached, err = g.byLists.event(); err == nil && m.ticket != 0 {
		m.opens, err = g.byHost.event()
	}
	if g.mu.Unlock(); err == nil {
		err = zeBarrier.Call(list, m.reached, 0, 0)
	}
	if err == nil {
		g.mu.Lock()
		defer g.mu.Unlock()
		g.marks.Push(m)
	}
	return m, err
}

func (g *gate) Stop(list uintptr, ticket uint64, _ bool) error {
	m, err := g.add(list, mark{ticket: ticket})
	if g.awaited = m.opens; err != nil {
		return err
	}
	if g.hasFailed != nil {
		g.await(m.opens)
	}
	return zeBarrier.Call(list, 0, 1, driver.Ptr(&g.awaited))
}

func (g *gate) await(event uintptr) {
	var backoff spin.Backoff
	defer backoff.Reset()
	for zeEventQuery.Status(event) == notReady && !g.hasFailed(&backoff) {
		backoff.Pause()
	}
}

func (g *gate) End(list uintptr, serial uint64) error {
	_, err := g.add(list, mark{serial: serial})
	return err
}

// Poll leaves a GPU that is lost for the queue to notice.
func (g *gate) Poll() (ticket, serial uint64) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for g.marks.Len() > 0 && zeEventQuery.Status(g.marks.At(0).reached) == 0 {
		m := g.marks.Pop()
		_ = g.byLists.recycle(m.reached) // or else it is not used again
		if g.opened != 0 {
			_ = g.byHost.recycle(g.opened)
		}
		if g.opened = m.opens; m.ticket != 0 {
			return m.ticket, g.serial
		}
		g.serial = m.serial
	}
	return 0, g.serial
}

func (g *gate) Open() { zeEventSignal.Status(g.opened) }

func (g *gate) Close() {
	g.byLists.Close()
	g.byHost.Close()
}
