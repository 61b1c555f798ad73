package ze

import (
	"cmp"
	"sync"

	"github.com/hetlink/hetlink/core/internal/gpu/driver"
	"github.com/hetlink/hetlink/internal/fifo"
)

// gate is a copies.Gate. A list waits for an event in its command streamer, where no watchdog minds.
type gate struct {
	awaited uintptr // the driver needs it on the heap

	mu     sync.Mutex // never held while a list may block
	events *stream    // which has no list
	marks  fifo.Queue[mark]
	opened uintptr // until its list has got past it
	serial uint64
}

// mark is a stop or an end that a list has yet to reach.
type mark struct {
	reached, opens uintptr
	ticket, serial uint64
}

func (*gate) Copy(list uintptr, dst, src, size uint64) error {
	return zeCopy.Call(list, uintptr(dst), uintptr(src), uintptr(size), 0, 0, 0)
}

func (g *gate) add(m mark) (_ mark, err error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if m.reached, err = g.events.event(); err == nil && m.ticket != 0 {
		m.opens, err = g.events.event()
	}
	if err == nil {
		g.marks.Push(m)
	}
	return m, err
}

func (g *gate) Stop(list uintptr, ticket uint64, _ bool) error {
	m, err := g.add(mark{ticket: ticket})
	if g.awaited = m.opens; err != nil {
		return err
	}
	return cmp.Or(zeBarrier.Call(list, m.reached, 0, 0), zeBarrier.Call(list, 0, 1, driver.Ptr(&g.awaited)))
}

func (g *gate) End(list uintptr, serial uint64) error {
	m, err := g.add(mark{serial: serial})
	if err != nil {
		return err
	}
	return zeBarrier.Call(list, m.reached, 0, 0)
}

// Poll leaves a GPU that is lost for the queue to notice.
func (g *gate) Poll() (ticket, serial uint64) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for g.marks.Len() > 0 && zeEventQuery.Status(g.marks.At(0).reached) == 0 {
		m := g.marks.Pop()
		for _, event := range [2]uintptr{m.reached, g.opened} {
			if event != 0 {
				_ = g.events.recycle(event)
			}
		}
		if g.opened = m.opens; m.ticket != 0 {
			return m.ticket, g.serial
		}
		g.serial = m.serial
	}
	return 0, g.serial
}

func (g *gate) Open() { zeEventSignal.Status(g.opened) }

func (g *gate) Close() { g.events.Close() }
