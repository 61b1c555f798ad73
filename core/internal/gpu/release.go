package gpu

import (
	"sync/atomic"
	"time"

	"github.com/hetlink/hetlink/internal/logging"
)

const (
	releaseWithin = 2 * time.Second
	exitWithin    = 500 * time.Millisecond
)

var (
	exiting   atomic.Bool
	releasing atomic.Int32
)

// Release runs f, which gives things back to a driver, and waits for it only so
// long: a driver holds a free back until every kernel of the process has ended.
func Release(f func()) {
	done := make(chan struct{})
	releasing.Add(1)
	go func() {
		defer close(done)
		defer releasing.Add(-1)
		if !exiting.Load() {
			f()
		}
	}()
	select {
	case <-done:
	case <-time.After(releaseWithin):
		logging.Log.Info("the GPU is busy; its memory will be freed when it is not")
	}
}

// Exit keeps Release away from drivers that are about to be torn down.
func Exit() {
	exiting.Store(true)
	for start := time.Now(); releasing.Load() > 0 && time.Since(start) < exitWithin; {
		time.Sleep(time.Millisecond)
	}
}
