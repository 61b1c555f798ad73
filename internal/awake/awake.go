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

// AfterFunc calls f on a goroutine of its own once the process has run for so long, unless stop comes first.
func AfterFunc(limit time.Duration, f func()) (stop func()) {
	var mu sync.Mutex
	var timer *time.Timer
	step, stopped := min(max(limit/steps, time.Millisecond), longestStep), false
	mu.Lock()
	defer mu.Unlock()
	timer = time.AfterFunc(min(step, limit), func() {
		mu.Lock()
		limit -= step
		due := !stopped && limit <= 0
		if !stopped && !due {
			timer.Reset(min(step, limit))
		}
		if mu.Unlock(); due {
			f()
		}
	})
	return func() {
		mu.Lock()
		defer mu.Unlock()
		stopped = true
		timer.Stop()
	}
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
	var cancel func()
	var arm func(wait, waited time.Duration)
	arm = func(wait, waited time.Duration) {
		cancel = AfterFunc(wait, func() {
			f(waited)
			mu.Lock()
			defer mu.Unlock()
			if cancel != nil {
				arm(waited, 2*waited)
			}
		})
	}
	mu.Lock()
	defer mu.Unlock()
	arm(first, first)
	return func() {
		mu.Lock()
		defer mu.Unlock()
		if cancel != nil {
			cancel()
			cancel = nil
		}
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
