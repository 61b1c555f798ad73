package inspect

import (
	"github.com/hetlink/hetlink/core/internal/gpu/driver"
	"github.com/hetlink/hetlink/core/internal/gpu/ze"
)

// Malloc returns a GPU's memory of the kind that a program has, for good.
func Malloc(g GPU, size uint64) (uint64, error) {
	if d, ok := g.(*driver.Device); ok {
		return d.Malloc(size)
	}
	address, _, err := g.Alloc(size)
	return address, err
}

// Stream is one of a program's own, which lasts as long as the process.
type Stream interface {
	// Handle returns it as a core.Call takes it.
	Handle() uintptr
	// Idle reports whether all its work has ended. Nothing may be added between a false answer and a true one.
	Idle() (bool, error)
}

// Capturer is a Stream whose vendor has graphs.
type Capturer interface {
	// Capture makes a graph of what enqueue puts on the stream. Each replay enqueues that again.
	Capture(enqueue func() error) (replay, destroy func() error, err error)
}

// NewStream takes a GPU of one of the Drivers.
func NewStream(g GPU) (Stream, error) {
	if d, ok := g.(*driver.Device); ok {
		return d.NewStream()
	}
	l, err := ze.ListOn(g)
	return &list{List: l}, err
}

// list is Level Zero's, which can be asked only through an event.
type list struct {
	*ze.List
	mark uintptr
}

func (l *list) Handle() uintptr { return l.Stream() }

func (l *list) Idle() (idle bool, err error) {
	if l.mark == 0 {
		if l.mark, err = l.Mark(); err != nil {
			return false, err
		}
	}
	if idle, err = l.Reached(l.mark); idle {
		l.mark, err = 0, l.Recycle(l.mark)
	}
	return idle, err
}
