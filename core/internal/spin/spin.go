// Package spin owns how a goroutine waits for memory that nothing will signal,
// such as a flag that a GPU writes. It calls nothing of hetlink's.
package spin

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// How long a waiter polls without sleeping, and how long one that lingers does.
const (
	HotFor    = 300 * time.Microsecond
	LingerFor = 2 * time.Millisecond
)

const (
	busyFor  = 20 * time.Microsecond // keep the core, and then offer it to other threads
	napShare = 16                    // then nap for this fraction of the wait so far
	maxNap   = 200 * time.Microsecond
	napFor   = time.Second // then sleep
	// maxSleep is the runtime's shortest in an idle process. In a busy one, many waiters that woke sooner would take all its time.
	maxSleep = time.Millisecond
)

// holders counts the waiters that keep a P from the scheduler.
var holders atomic.Int32

// silentBells lend their timers: time.Sleep allocates one for each goroutine.
var silentBells = sync.Pool{New: func() any { return NewBell() }}

// Backoff paces one polling loop. The zero value is ready; call Reset on
// progress and before dropping it.
type Backoff struct {
	Lingers bool
	since   time.Time
	holding bool
}

// Reset starts the back-off again from its shortest pause.
func (b *Backoff) Reset() {
	b.since = time.Time{}
	b.release()
}

// Waited returns the time since the first Pause after the last Reset.
func (b *Backoff) Waited() time.Duration {
	if b.since.IsZero() {
		return 0
	}
	return time.Since(b.since)
}

// Hot reports whether the next Pause returns without sleeping.
func (b *Backoff) Hot() bool {
	if b.since.IsZero() {
		b.since = time.Now()
		// One P always stays free for the goroutines that we are waiting for.
		b.holding = true
		if holders.Add(1) >= procs() {
			b.release()
		}
	}
	return b.holding && b.Waited() < b.Polling()
}

// Crowded reports whether the process has too few cores for other threads beside those that poll.
func Crowded() bool { return runtime.NumCPU() <= 2 }

// Polling returns how long the waiter polls without sleeping.
func (b *Backoff) Polling() time.Duration {
	if b.Lingers {
		return LingerFor
	}
	return HotFor
}

// Nap returns how long to pause after a wait of so long.
func Nap(waited time.Duration) time.Duration {
	if waited >= napFor {
		return maxSleep
	}
	return min(max(waited/napShare, 10*time.Microsecond), maxNap)
}

// Pause waits a little, and longer as the wait goes on.
func (b *Backoff) Pause() { b.PauseFor(nil) }

// PauseFor is Pause, but ends early if a bell that is not nil rings.
func (b *Backoff) PauseFor(bell *Bell) {
	hot, waited := b.Hot(), b.Waited()
	switch ts := unix.NsecToTimespec(int64(Nap(waited))); {
	case hot && waited < busyFor && runtime.NumCPU() > 1:
	case hot:
		_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
	case b.holding && waited < napFor && bell != nil:
		bell.nap(&ts)
	case b.holding && waited < napFor:
		_ = unix.Nanosleep(&ts, nil) // waking early is harmless
	case bell != nil:
		b.release()
		bell.Sleep(Nap(waited))
	default:
		b.release()
		silent, _ := silentBells.Get().(*Bell)
		silent.Sleep(min(max(waited/napShare, Nap(waited)), maxSleep))
		silentBells.Put(silent)
	}
}

func (b *Backoff) release() {
	if b.holding {
		b.holding = false
		holders.Add(-1)
	}
}

// procs caches GOMAXPROCS, whose query takes the scheduler's lock.
var procs = sync.OnceValue(func() int32 { return int32(runtime.GOMAXPROCS(0)) })
