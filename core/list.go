package core

import (
	"github.com/hetlink/hetlink/core/internal/gpu/ze"
	"github.com/hetlink/hetlink/core/internal/spin"
)

// List is a stream on an Intel GPU for a caller that has none to give, as one with a SYCL queue. Level Zero's
// events order the two. It lasts as long as the process, and one thread at a time may use it.
type List struct{ l *ze.List }

// NewList takes the handles that UseLevelZero does.
func NewList(context, device uintptr) (*List, error) {
	l, err := ze.NewList(context, device)
	if err != nil {
		return nil, err
	}
	return &List{l}, nil
}

// Device returns the GPU that runs the list.
func (l *List) Device() Device { return Device{l.l.GPU()} }

// Stream returns the list as a Call takes it.
func (l *List) Stream() uintptr { return l.l.Stream() }

// Follow makes the list's later work wait for an event, which must stay until a later Mark has been signalled.
func (l *List) Follow(event uintptr) error { return l.l.Follow(event) }

// Mark returns an event that is signalled after all that the list holds.
func (l *List) Mark() (event uintptr, err error) { return l.l.Mark() }

// Recycle takes back a Mark that has been signalled, and that nothing waits for any more.
func (l *List) Recycle(mark uintptr) error { return l.l.Recycle(mark) }

// Wait returns when all that the list holds has ended, or as soon as failure returns an error.
func (l *List) Wait(failure func() error) error {
	var backoff spin.Backoff
	defer backoff.Reset()
	mark, err := l.l.Mark()
	for reached := false; err == nil; backoff.Pause() {
		if reached, err = l.l.Reached(mark); reached {
			return l.l.Recycle(mark)
		} else if err == nil {
			err = failure()
		}
	}
	return err
}
