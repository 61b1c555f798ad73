package connector

import (
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/spin"
)

// checkEvery is how often a GPU that has work is asked whether it is stuck.
const checkEvery = 20 * time.Millisecond

// Client is a GPU rank's communicator, as the pool sees it. No method may block or call a driver.
type Client interface {
	// Activity returns a count that changes with each launch, and whether the GPU may fill a slot without another.
	Activity() (launches uint64, expected bool)
	// NoticeEnds is called soon after a launch has ended.
	NoticeEnds()
	// Check reports false once the communicator has failed or is failing.
	Check() bool
}

// pool has one worker for each GPU that the process has communicators on, however many those are.
var pool = struct {
	sync.Mutex
	workers map[gpu.Device]*worker
}{workers: map[gpu.Device]*worker{}}

// worker serves the seats whose GPU has work, and otherwise sleeps.
type worker struct {
	bell  *spin.Bell
	roomy bool // it has a core of its own to poll on
	seats int  // guarded by the pool's lock

	mu     sync.Mutex
	inbox  []*Seat
	closed bool
}

// Seat is a proxy's place in the pool.
type Seat struct {
	proxy  *Proxy
	client Client
	device gpu.Device
	worker *worker
	woken  atomic.Bool
	active atomic.Bool // the worker has it, or will

	mu       sync.Mutex // held during a turn
	left     bool
	launches uint64
	// By metrics.Now: when anything last happened, and when the next turn and the next check are due.
	moved, due, checkDue time.Duration
}

// Enter has the pool drive a proxy whenever its client has work.
func Enter(device gpu.Device, proxy *Proxy, client Client) *Seat {
	pool.Lock()
	defer pool.Unlock()
	w := pool.workers[device]
	if w == nil {
		w = &worker{bell: spin.NewBell(), roomy: !spin.Crowded()}
		pool.workers[device] = w
		go w.run()
	}
	w.seats++
	return &Seat{proxy: proxy, client: client, device: device, worker: w}
}

// Wake comes before each launch, once the client expects it.
func (s *Seat) Wake() {
	w := s.worker
	if s.woken.Store(true); !s.active.Swap(true) {
		w.mu.Lock()
		w.inbox = append(w.inbox, s)
		w.mu.Unlock()
	} else if len(s.proxy.pumps()) == 0 {
		return // its next turn is soon enough, and waking a thread takes microseconds
	}
	w.bell.Ring()
}

// Leave returns once the pool has let go of the proxy and its client.
func (s *Seat) Leave() {
	s.mu.Lock()
	s.left = true
	s.proxy.Poll(false)
	s.mu.Unlock()
	pool.Lock()
	defer pool.Unlock()
	w := s.worker
	if w.seats--; w.seats == 0 {
		delete(pool.workers, s.device)
		w.mu.Lock()
		w.closed = true
		w.mu.Unlock()
	}
	w.bell.Ring()
}

func (w *worker) run() {
	var active []*Seat
	var backoff spin.Backoff
	defer backoff.Reset()
	for {
		if w.bell.Take() {
			w.mu.Lock()
			active = append(active, w.inbox...)
			clear(w.inbox)
			w.inbox = w.inbox[:0]
			closed := w.closed
			if w.mu.Unlock(); closed {
				return
			}
		}
		now, pumps, due, kept := metrics.Now(), false, time.Duration(math.MaxInt64), active[:0]
		for _, s := range active {
			if (now >= s.due || s.woken.Load()) && !s.turn(now, &backoff) && s.rest() {
				continue
			}
			kept, pumps, due = append(kept, s), pumps || len(s.proxy.pumps()) > 0, min(due, s.due)
		}
		clear(active[len(kept):])
		if active = kept; pumps {
			backoff.PauseFor(w.bell)
		} else {
			backoff.Reset()
			w.bell.Sleep(due - now)
		}
	}
}

// rest reports whether the worker may drop the seat, which it may not if a Wake has just come.
func (s *Seat) rest() bool {
	s.active.Store(false)
	return !s.woken.Load() || s.active.Swap(true)
}

// turn reports whether the seat needs another. One that has been quiet for long gets them less often, so that it does not slow the others.
func (s *Seat) turn(now time.Duration, backoff *spin.Backoff) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	woken := s.woken.Load() && s.woken.Swap(false)
	if s.left {
		return false
	}
	launches, expected := s.client.Activity() // before the step, which then sees the launch's last flags
	pumps, timed := len(s.proxy.pumps()) > 0, metrics.Timed.Load()
	if s.proxy.Step() || woken || launches != s.launches {
		// A decoding loop pauses a little longer than HotFor, and would wake this thread and the link's readers for each call.
		if pause := now - s.moved; pumps && pause >= spin.HotFor {
			backoff.Lingers = s.worker.roomy && pause < spin.LingerFor
		}
		if s.launches, s.moved = launches, now; pumps {
			backoff.Reset()
		}
	}
	// Stay a moment after the last launch: the next one often follows at once.
	hot := pumps && now-s.moved < backoff.Polling() && backoff.Hot()
	if s.proxy.Poll(hot); !hot || timed { // or it would contend with the next call
		s.client.NoticeEnds()
	}
	switch {
	case hot:
		s.due = now
		return true
	case pumps:
		s.due = now + spin.Nap(now-s.moved)/2
	case timed:
		s.due = now + time.Millisecond
	default:
		s.due = now + checkEvery
	}
	if !expected || now < s.checkDue {
		return expected
	}
	s.checkDue = now + checkEvery
	return s.client.Check()
}
