package ze

import (
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/driver"
	"github.com/hetlink/hetlink/internal/fifo"
)

// Handles is part of gpu.LevelZero, like the next two.
func (d *device) Handles() (context, device uintptr) { return d.context, d.handle }

func (d *device) Holds(address uint64) bool {
	p, owner, err := inspect(d.context, address)
	return err == nil && p.kind == memoryDevice && owner == d.handle
}

func (d *device) NewMarks() gpu.Marks { return &marks{stream: &stream{device: d}} }

// marks has events, and no list of its own.
type marks struct {
	*stream
	awaited   uintptr             // the driver needs it on the heap
	following fifo.Queue[uintptr] // for each Follow that a list has yet to get past
}

func (m *marks) Mark(list uintptr) (uintptr, error) { return m.barrier(list, 0, 0) }

func (m *marks) Follow(list, event uintptr) error {
	m.Followed()
	m.awaited = event
	passed, err := m.barrier(list, 1, driver.Ptr(&m.awaited))
	if err == nil {
		m.following.Push(passed)
	}
	return err
}

func (m *marks) Followed() bool {
	for m.following.Len() > 0 && m.Reached(m.following.At(0)) {
		_ = m.recycle(m.following.Pop()) // or else it is not used again
	}
	return m.following.Len() == 0
}

// After any other error nothing is running either.
func (*marks) Reached(mark uintptr) bool { return zeEventQuery.Status(mark) != notReady }

func (m *marks) Recycle(mark uintptr) error { return m.recycle(mark) }
