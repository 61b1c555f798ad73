package spin

import (
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Bell lets other goroutines cut one waiter's pauses short.
type Bell struct {
	rung    atomic.Uint32
	napping atomic.Bool
	wake    chan struct{}
	timer   *time.Timer
}

// futex operations, for this process alone.
const futexWait, futexWake = 128, 129

// NewBell returns one that has not rung.
func NewBell() *Bell { return &Bell{wake: make(chan struct{}, 1), timer: time.NewTimer(0)} }

// Ring ends the waiter's pause, and each later one until it calls Take.
func (b *Bell) Ring() {
	switch {
	case b.rung.Swap(1) != 0:
	case b.napping.Load():
		_, _, _ = unix.RawSyscall(unix.SYS_FUTEX, uintptr(unsafe.Pointer(&b.rung)), futexWake, 1)
	default:
		select {
		case b.wake <- struct{}{}:
		default:
		}
	}
}

// Take reports whether the bell has rung since the last call.
func (b *Bell) Take() bool { return b.rung.Load() != 0 && b.rung.Swap(0) != 0 }

// Sleep waits for the bell, for at most so long.
func (b *Bell) Sleep(d time.Duration) {
	b.timer.Reset(d)
	defer b.timer.Stop()
	for b.rung.Load() == 0 {
		select {
		case <-b.wake:
		case <-b.timer.C:
			return
		}
	}
}

// nap is Sleep on the thread, since Go's timers are too coarse.
func (b *Bell) nap(ts *unix.Timespec) {
	b.napping.Store(true)
	_, _, _ = unix.Syscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(&b.rung)), futexWait, 0, uintptr(unsafe.Pointer(ts)), 0, 0)
	b.napping.Store(false)
}
