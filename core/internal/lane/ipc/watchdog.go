package ipc

import (
	"fmt"
	"sync"
	"time"
)

// watchdog limits one wait after another. It counts in steps, so time for which
// the process was stopped counts as one at most.
type watchdog struct {
	limit     time.Duration
	interrupt func() // ends the wait

	mu     sync.Mutex
	timer  *time.Timer
	left   int // steps
	barked bool
}

const steps = 8

func (w *watchdog) start() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.left, w.barked = steps, false; w.timer == nil {
		w.timer = time.AfterFunc(w.limit/steps, w.step)
	} else {
		w.timer.Reset(w.limit / steps)
	}
}

func (w *watchdog) step() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.left--; w.left > 0 {
		w.timer.Reset(w.limit / steps)
	} else if w.left == 0 { // less after stop
		w.barked = true
		w.interrupt()
	}
}

// stop returns an error if the wait was interrupted.
func (w *watchdog) stop() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.timer.Stop()
	if w.left = 0; w.barked {
		return fmt.Errorf("no answer within %v", w.limit)
	}
	return nil
}
