package gpu

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"slices"
	"time"

	"github.com/hetlink/hetlink/core/internal/spin"
	"github.com/hetlink/hetlink/internal/awake"
	"github.com/hetlink/hetlink/internal/fault"
	"github.com/hetlink/hetlink/internal/logging"
)

// Copier runs one copy or one batch at a time, between any memory that its GPU can use.
type Copier interface {
	Start(dst, src, size uint64) error
	// StartAll may fail after it has started some, and Done then waits for those.
	StartAll(*Batch) error
	Done() (bool, error)
	Close()
}

// Batch is copies that may run in any order, as three lists of one length.
type Batch struct{ Dst, Src, Size []uint64 }

// Add joins a copy to the one before it where it can.
func (b *Batch) Add(dst, src, size uint64) {
	if i := len(b.Size) - 1; i >= 0 && b.Dst[i]+b.Size[i] == dst && b.Src[i]+b.Size[i] == src {
		b.Size[i] += size
		return
	}
	b.Dst, b.Src, b.Size = append(b.Dst, dst), append(b.Src, src), append(b.Size, size)
}

// Each stops at the first error.
func (b *Batch) Each(start func(dst, src, size uint64) error) (err error) {
	for i := 0; i < len(b.Size) && err == nil; i++ {
		err = start(b.Dst[i], b.Src[i], b.Size[i])
	}
	return err
}

// ErrEndless means that a Probe is still running.
var ErrEndless = fault.Device.Errorf("a copy on the GPU did not end")

// Workspace copies on a GPU for one owner, and holds what that owner has taken from it. Freeing
// waits for the whole GPU, so all of it stays until Vacate. One goroutine at a time may use it.
type Workspace struct {
	GPU GPU
	// Endless is set while a Probe has not ended. No driver can cancel one, so nothing may be given back.
	Endless error

	copier Copier
	begun  bool
	held   []func()
}

// Hold leaves the undoing of something to Vacate.
func (w *Workspace) Hold(undo func()) { w.held = append(w.held, undo) }

// Alloc returns the GPU's memory.
func (w *Workspace) Alloc(size uint64) (uint64, error) {
	address, free, err := w.GPU.Alloc(size)
	if err == nil {
		w.Hold(free)
	}
	return address, err
}

// Stage returns pinned memory.
func (w *Workspace) Stage(size int) (Pinned, error) {
	p, err := NewPinned(w.GPU, size)
	w.Hold(p.Close)
	return p, err
}

func (w *Workspace) open() (err error) {
	if w.Endless != nil || w.copier != nil {
		return w.Endless
	}
	copier, err := w.GPU.NewCopier()
	if err == nil {
		w.copier = copier
		w.Hold(copier.Close)
	}
	return err
}

func (w *Workspace) start(dst, src, size uint64) error {
	if err := w.open(); err != nil {
		return err
	}
	return w.copier.Start(dst, src, size)
}

// ProbeRounds returns what a probe sends, in this order, to the same place. Some GPUs keep constant bytes compressed
// where no other device sees them. Random ones go first, or what an older probe left there could pass for them.
func ProbeRounds(size int) [][]byte {
	random := make([]byte, size)
	_, _ = rand.Read(random) // never fails
	return [][]byte{random, bytes.Repeat([]byte{0xa5}, size)}
}

// Probe copies between buffers of hetlink's own, and waits for at most the limit.
func (w *Workspace) Probe(dst, src, size uint64, limit time.Duration) error {
	if err := w.start(dst, src, size); err != nil {
		return err
	}
	if ended, err := await(w.copier, limit); ended {
		return err
	}
	w.Endless = fault.Device.Errorf("%w within %v", ErrEndless, limit)
	return w.Endless
}

// Recheck clears Endless if the copy has ended after all, and returns it.
func (w *Workspace) Recheck() error {
	if done, _ := w.copier.Done(); done {
		w.Endless = nil
	}
	return w.Endless
}

// Copy copies and waits for as long as that takes, since nobody may have the buffers back sooner. At the limit
// it calls giveUp, unless that is nil, so that others need not wait too. It then ends with that error.
func (w *Workspace) Copy(dst, src, size uint64, limit time.Duration, giveUp func(error)) error {
	if err := w.start(dst, src, size); err != nil {
		return err
	}
	return w.finish(limit, giveUp)
}

// CopyAll is Copy for a batch, which it empties.
func (w *Workspace) CopyAll(b *Batch, limit time.Duration, giveUp func(error)) error {
	return cmp.Or(w.Begin(b), w.Finish(limit, giveUp))
}

// Begin is the half of CopyAll that does not wait. Finish must follow, even after an error.
func (w *Workspace) Begin(b *Batch) error {
	defer func() { *b = Batch{b.Dst[:0], b.Src[:0], b.Size[:0]} }()
	if len(b.Size) == 0 {
		return nil
	}
	if err := w.open(); err != nil {
		return err
	}
	if w.begun = true; len(b.Size) > 1 {
		return w.copier.StartAll(b)
	}
	err := w.copier.Start(b.Dst[0], b.Src[0], b.Size[0])
	w.begun = err == nil // one that is refused never ends
	return err
}

// Finish is the other half. It does nothing unless copies have begun.
func (w *Workspace) Finish(limit time.Duration, giveUp func(error)) error {
	if !w.begun {
		return nil
	}
	w.begun = false
	return w.finish(limit, giveUp)
}

func (w *Workspace) finish(limit time.Duration, giveUp func(error)) error {
	var overdue error
	for wait := limit; ; wait, limit = limit, 2*limit {
		if ended, err := await(w.copier, wait); ended {
			return cmp.Or(overdue, err)
		}
		logging.Log.Warn("still waiting for a copy on the GPU, which no driver can cancel", "after", limit)
		if overdue == nil && giveUp != nil {
			overdue = fault.Device.Errorf("a copy on the GPU did not end within %v", limit)
			giveUp(overdue)
		}
	}
}

// Vacate gives back what workspaces hold, in one Release.
func Vacate(all ...*Workspace) {
	var held []func()
	for _, w := range all {
		if w.Endless == nil {
			held, w.held = append(held, w.held...), nil
		}
	}
	Release(func() {
		for _, undo := range slices.Backward(held) {
			undo()
		}
	})
}

// await reports whether the copy ended within the limit, well or not.
func await(c Copier, limit time.Duration) (ended bool, err error) {
	var backoff spin.Backoff
	defer backoff.Reset()
	for watch, late := new(awake.Stopwatch), false; !late; backoff.Pause() {
		if done, err := c.Done(); done || err != nil {
			return true, err
		}
		late = watch.Elapsed() > limit
	}
	return false, nil
}
