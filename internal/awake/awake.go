// Package awake owns time limits that count only the time in which this process
// runs, so that a job which a scheduler has suspended blames nobody when it
// resumes. It calls nothing of hetlink's.
//
// A limit is served in steps, and a step counts for its own length however late it ends.
package awake

import (
	"context"
	"sync"
	"time"
)

const (
	steps       = 16
	longestStep = time.Second
)

// Timer limits one wait after another. Only its first Start allocates.
type Timer struct {
	Due func() // runs on a goroutine of its own

	mu         sync.Mutex
	timer      *time.Timer
	step, left time.Duration
	running    bool
}

// Start has Due called once the process has run for so long, unless Stop comes first.
func (t *Timer) Start(limit time.Duration) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.step, t.left, t.running = min(max(limit/steps, time.Millisecond), longestStep), limit, true
	if t.timer == nil {
		t.timer = time.AfterFunc(min(t.step, t.left), t.tick)
	} else {
		t.timer.Reset(min(t.step, t.left))
	}
}

func (t *Timer) tick() {
	t.mu.Lock()
	t.left -= t.step
	due := t.running && t.left <= 0
	if t.running = t.running && !due; t.running {
		t.timer.Reset(min(t.step, t.left))
	}
	if t.mu.Unlock(); due {
		t.Due()
	}
}

// Stop follows a Start, and reports whether it came in time. If not, Due may still be running.
func (t *Timer) Stop() (inTime bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.timer.Stop()
	inTime, t.running = t.running, false
	return inTime
}

// AfterFunc calls f on a goroutine of its own once the process has run for so long, unless stop comes first.
func AfterFunc(limit time.Duration, f func()) (stop func()) {
	t := &Timer{Due: f}
	t.Start(limit)
	return func() { t.Stop() }
}

// WithTimeout returns a context that ends with the cause once the process has run for so long.
func WithTimeout(parent context.Context, limit time.Duration, cause error) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(parent)
	stop := AfterFunc(limit, func() { cancel(cause) })
	return ctx, func() {
		stop()
		cancel(nil)
	}
}

// Remind calls f after the first wait, and again each time the whole wait has doubled, until stop.
func Remind(first time.Duration, f func(waited time.Duration)) (stop func()) {
	var mu sync.Mutex
	t, waited, stopped := new(Timer), first, false
	t.Due = func() {
		f(waited)
		mu.Lock()
		defer mu.Unlock()
		if waited *= 2; !stopped {
			t.Start(waited / 2)
		}
	}
	t.Start(first)
	return func() {
		mu.Lock()
		defer mu.Unlock()
		stopped = true
		t.Stop()
	}
}

// longestGap is what the time between two looks at a Stopwatch counts for at most.
const longestGap = 250 * time.Millisecond

// Stopwatch is for a loop that polls. The zero value starts at its first use.
type Stopwatch struct {
	last time.Time
	ran  time.Duration
}

// Elapsed returns for how long the process has run since the first call.
func (s *Stopwatch) Elapsed() time.Duration {
	now := time.Now()
	if !s.last.IsZero() {
		s.ran += min(now.Sub(s.last), longestGap)
	}
	s.last = now
	return s.ran
}
