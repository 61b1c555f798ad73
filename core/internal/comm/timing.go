package comm

import (
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/internal/report"
)

// Where a device's time goes. Each launch marks its start and its end in the status, and one goroutine samples those marks
// and the FIFOs. So a call reads no clock, and a graph's replays count too. Nothing is sampled unless somebody is watching.

const (
	sampleEvery, sampleIdly = time.Millisecond, 20 * time.Millisecond
	// A call waits if none of its chunks moves for so long. That is more than one takes at 1 Gbit/s.
	leastWait = 5 * time.Millisecond
	// keptStretches are the latest in which a device has worked without a call.
	keptStretches = 256
)

var timings = struct {
	sync.Mutex
	of       map[gpu.Device]*timing
	until    time.Duration // sampling goes on until then, or for good under metrics.Timed
	sampling bool
}{of: map[gpu.Device]*timing{}}

// timing is one device's, over all its communicators.
type timing struct {
	report.Time
	watched map[*Inspector]chunks // as last seen; each leaves before its status and its FIFOs go
	// How long the present call has stood still, and how long there has been none, if the last one's end was seen.
	stalled, stretch time.Duration
	wasInCall        bool
}

// chunks are those that a communicator has moved, and that the other ends of its FIFOs have, which they do between its calls too.
type chunks struct{ own, others uint64 }

func (in *Inspector) chunks() (all chunks) {
	for _, c := range in.health.connectors.All() {
		own, others := c.Progress()
		all.own, all.others = all.own+own, all.others+others
	}
	return all
}

// enterTiming has a communicator's calls count, until it leaves.
func (in *Inspector) enterTiming() {
	timings.Lock()
	defer timings.Unlock()
	if timings.of[in.device] == nil {
		timings.of[in.device] = &timing{watched: map[*Inspector]chunks{}}
	}
	if timings.of[in.device].watched[in] = in.chunks(); metrics.Timed.Load() {
		startSampling()
	}
}

func (in *Inspector) leaveTiming() {
	timings.Lock()
	defer timings.Unlock()
	if t := timings.of[in.device]; t != nil {
		delete(t.watched, in)
	}
}

// timeSoFar also has the sampling go on for so long.
func (in *Inspector) timeSoFar(more time.Duration) (so report.Time) {
	timings.Lock()
	defer timings.Unlock()
	timings.until = max(timings.until, metrics.Now()+more)
	startSampling()
	if t := timings.of[in.device]; t != nil {
		so, so.Stretches = t.Time, slices.Clone(t.Stretches)
	}
	return so
}

// Times returns each device's, by its ordinal.
func Times() map[int]report.Time {
	timings.Lock()
	defer timings.Unlock()
	all := map[int]report.Time{}
	for device, t := range timings.of {
		other := all[device.Info().Ordinal] // of another vendor, or another context
		all[device.Info().Ordinal] = report.Time{Computing: other.Computing + t.Computing, Moving: other.Moving + t.Moving, Waiting: other.Waiting + t.Waiting}
	}
	return all
}

// accountAll brings the metrics of every communicator up to date.
func accountAll() {
	var all []*Inspector
	timings.Lock()
	for _, t := range timings.of {
		all = slices.AppendSeq(all, maps.Keys(t.watched))
	}
	timings.Unlock()
	for _, in := range all {
		in.Account()
	}
}

func startSampling() {
	if timings.sampling {
		return
	}
	for _, t := range timings.of {
		t.catchUp()
	}
	timings.sampling = true
	go sample()
}

func sample() {
	for last, lastCall := metrics.Now(), metrics.Now(); ; {
		pause := sampleEvery/2 + rand.N(sampleEvery) // so that it keeps step with no job
		if last-lastCall > 10*time.Second {
			pause = sampleIdly
		}
		time.Sleep(pause)
		timings.Lock()
		now, anyOpen := metrics.Now(), false
		for _, t := range timings.of {
			if anyOpen = anyOpen || len(t.watched) > 0; t.look(now - last) {
				lastCall = now
			}
		}
		if last = now; !anyOpen || (now > timings.until && !metrics.Timed.Load()) {
			for _, t := range timings.of {
				t.stalled, t.stretch, t.wasInCall = 0, 0, false
			}
			timings.sampling = false
			timings.Unlock()
			return
		}
		timings.Unlock()
	}
}

// look accounts for the time since the last, and reports whether there was a call.
func (t *timing) look(passed time.Duration) bool {
	moved, othersMoved := t.catchUp()
	running, inLibrary := false, false
	for in := range t.watched {
		mark := in.status.Mark.Load()
		running, inLibrary = running || mark == gpu.Running, inLibrary || mark == gpu.InLibrary
	}
	t.count(passed, running && !inLibrary && !moved && !othersMoved, running || inLibrary, moved)
	return t.stretch == 0 && t.wasInCall
}

// catchUp counts the chunks since the last time, and reports which ends have moved any.
func (t *timing) catchUp() (moved, othersMoved bool) {
	for in, was := range t.watched {
		now := in.chunks()
		moved, othersMoved = moved || now.own != was.own, othersMoved || now.others != was.others
		t.watched[in], t.Chunks = now, t.Chunks+now.own-was.own
	}
	return moved, othersMoved
}

// count takes a sample. A call that began and ended since the last shows only by its chunks.
func (t *timing) count(passed time.Duration, stands, inCall, moved bool) {
	if !stands {
		t.Moving, t.stalled = t.Moving+t.unjudged().Seconds(), 0
	}
	switch {
	case stands:
		before := t.unjudged()
		if t.stalled += passed; t.stalled >= leastWait {
			t.Waiting += (before + passed).Seconds()
		}
	case inCall:
		t.Moving += passed.Seconds()
	default:
		if t.Computing += passed.Seconds(); t.wasInCall {
			t.stretch += passed
		}
	}
	if !inCall && !moved {
		return
	}
	if t.stretch >= leastWait {
		t.Stretches, t.Counted = append(t.Stretches[max(len(t.Stretches)+1-keptStretches, 0):], t.stretch.Seconds()), t.Counted+1
	}
	t.stretch, t.wasInCall = 0, true
}

// unjudged returns the part of a stall that is too short so far to be a wait.
func (t *timing) unjudged() time.Duration {
	if t.stalled >= leastWait {
		return 0
	}
	return t.stalled
}
