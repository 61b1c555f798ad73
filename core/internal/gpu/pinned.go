package gpu

import (
	"fmt"
	"sync"

	"github.com/hetlink/hetlink/core/internal/mem"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/internal/logging"
)

// Pinned is host memory that a device can use. The zero value is none.
type Pinned struct {
	*mem.Segment
	Address uint64 // as the device sees it
	release func()
}

// Pin takes over a segment, and closes it if it cannot be pinned.
func Pin(d Device, s *mem.Segment) (Pinned, error) {
	g, ok := d.(GPU)
	if !ok {
		return Pinned{s, AddressOf(s.Bytes), s.Close}, nil
	}
	address, unpin, err := g.Pin(s.Bytes)
	if err != nil {
		s.Close()
		return Pinned{}, fmt.Errorf("pin %d bytes of staging memory: %w", len(s.Bytes), err)
	}
	return counted(s, address, func() { unpin(); s.Close() }), nil
}

var refusal sync.Once

// NewPinned returns zeroed memory for this process alone.
func NewPinned(d Device, size int) (Pinned, error) {
	if d.Info().OwnHostMemory {
		p, err := allocHost(d.(GPU), size)
		if err != nil {
			return p, fmt.Errorf("allocate %d bytes of staging memory: %w", size, err)
		}
		return p, nil
	}
	s, err := mem.NewPrivate(size)
	if err != nil {
		return Pinned{}, err
	}
	p, refused := Pin(d, s)
	if refused == nil {
		return p, nil
	}
	if p, err = allocHost(d.(GPU), size); err != nil {
		return p, fmt.Errorf("%w; nor has the driver any of its own: %w", refused, err)
	}
	metrics.Fallbacks[metrics.NoPinning].Note(refused)
	refusal.Do(func() { logging.Log.Info("staging through the driver's own host memory", "cause", refused) })
	return p, nil
}

func allocHost(g GPU, size int) (Pinned, error) {
	b, address, free, err := g.AllocHost(size)
	if err != nil {
		return Pinned{}, err
	}
	clear(b)
	return counted(mem.Over(b), address, free), nil
}

func counted(s *mem.Segment, address uint64, release func()) Pinned {
	size := int64(len(s.Bytes))
	metrics.Pinned.Add(size)
	return Pinned{s, address, func() { release(); metrics.Pinned.Add(-size) }}
}

// Close gives the memory back. It belongs inside Release.
func (p Pinned) Close() {
	if p.release != nil {
		p.release()
	}
}
