package ze

import (
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/driver"
)

// List is an immediate command list that events order with another runtime's work. It lasts as long as the process.
type List struct {
	s       *stream
	awaited uintptr // the driver needs it on the heap
}

// NewList takes what Choose does, and leaves the thread's choice alone.
func NewList(context, handle uintptr) (*List, error) {
	d, err := adopt(context, handle)
	if err != nil {
		return nil, err
	}
	s, err := d.newStream(d.computes)
	return &List{s: s}, err
}

// GPU returns the one that runs the list.
func (l *List) GPU() gpu.GPU { return l.s.device }

// Stream returns Level Zero's handle.
func (l *List) Stream() uintptr { return l.s.list }

// Follow makes the list's later work wait for an event, which must stay until a later Mark has been reached.
func (l *List) Follow(event uintptr) error {
	l.awaited = event
	return zeBarrier.Call(l.s.list, 0, 1, driver.Ptr(&l.awaited))
}

// Mark returns an event that is signalled after all that the list holds.
func (l *List) Mark() (uintptr, error) { return l.s.barrier(l.s.list, 0, 0) }

// Reached reports whether a Mark has been signalled.
func (l *List) Reached(mark uintptr) (bool, error) { return isSignalled(mark) }

// Recycle takes back a Mark that has been reached, and that nothing waits for any more.
func (l *List) Recycle(mark uintptr) error { return l.s.recycle(mark) }
