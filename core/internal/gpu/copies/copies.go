// Package copies owns the way to run a GPU's launches without the kernel. It calls gpu, host and work.
//
// The stream copies what a launch reads to pinned memory, and stops at a gate. The CPU does the launch there as a
// host rank would, and opens the gate. Then the stream copies back what was written. So no kernel of
// hetlink's has to see the host's writes, and none runs while a peer is late. HIP waits in one of its own.
//
// All of that is on the stream before the call returns, so a waiting stream needs no later GPU
// call, and a graph can replay it. The price is pinned memory for the whole of the largest launch.
package copies

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/host"
	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/spin"
)

// Gate is what a driver does for an Engine. One thread at a time calls the methods that take a stream, and another the rest.
type Gate interface {
	// Copy puts a copy on a stream.
	Copy(stream uintptr, dst, src, size uint64) error
	// Stop has the stream show a ticket once its earlier work has ended, and wait for Open.
	Stop(stream uintptr, ticket uint64, capturing bool) error
	// End has it show a serial in the same way, and go on.
	End(stream uintptr, serial uint64) error
	// Poll returns the ticket of the stream that waits, or 0, and the last serial. It never waits for the GPU.
	Poll() (ticket, serial uint64)
	// Open lets that stream go on.
	Open()
	// Close comes when no stream uses the gate.
	Close()
}

// Engine runs one queue's launches, which that queue orders with each other.
type Engine struct {
	gate    Gate
	wiring  gpu.Wiring
	staging staging

	mu      sync.Mutex
	tickets uint64
	jobs    map[uint64]*job // by ticket
	spare   []*job

	serial     atomic.Uint64 // of the last launch outside a graph
	polls      atomic.Uint64
	replayable func() bool
	bell       *spin.Bell
	stopped    atomic.Bool // a stream waits at the gate
	closed     atomic.Bool
	serving    sync.WaitGroup
}

// job is a launch with the staging memory's addresses.
type job struct {
	work.Launch
	captured bool
}

// New takes over the gate. The wiring's FIFOs, and those of the launches, have the host's addresses.
func New(g gpu.GPU, gate Gate, w gpu.Wiring, replayable func() bool) *Engine {
	w.Pause = func(backoff *spin.Backoff) {
		if backoff != nil { // the pool is the proxy, as for any GPU
			backoff.Pause()
		}
	}
	e := &Engine{gate: gate, wiring: w, staging: staging{device: g}, jobs: map[uint64]*job{}, replayable: replayable, bell: spin.NewBell()}
	e.serving.Go(e.serve)
	return e
}

// Enqueue puts a launch on a stream. Its buffers have been checked, and have the GPU's addresses.
func (e *Engine) Enqueue(l *work.Launch, stream uintptr, capturing bool) (err error) {
	// First, because a driver may return from a copy only when it has ended.
	e.serial.Store(max(l.Serial, e.serial.Load()))
	e.bell.Ring()
	if l.Ring.Rounds == 0 || l.Signature != 0 { // or it only orders streams
		err = e.stage(l, stream, capturing)
	}
	if err != nil || l.Serial == 0 {
		return err
	}
	return e.gate.End(stream, l.Serial)
}

func (e *Engine) stage(l *work.Launch, stream uintptr, capturing bool) error {
	ticket, j := e.enter()
	*j = job{*l, capturing}
	err := e.staging.place(&j.Launch)
	copyAll := func(all []span) {
		for i := 0; i < len(all) && err == nil; i++ {
			err = e.gate.Copy(stream, all[i].dst, all[i].src, all[i].size)
		}
	}
	e.mu.Lock()
	e.jobs[ticket] = j
	e.mu.Unlock()
	if copyAll(e.staging.before); err == nil {
		err = e.gate.Stop(stream, ticket, capturing)
	}
	copyAll(e.staging.after)
	return err
}

func (e *Engine) enter() (ticket uint64, j *job) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.tickets++
	if last := len(e.spare) - 1; last >= 0 {
		j, e.spare = e.spare[last], e.spare[:last]
		return e.tickets, j
	}
	return e.tickets, new(job)
}

// take gives a copy, since running changes a launch and a graph runs it again.
func (e *Engine) take(ticket uint64, to *work.Launch) {
	e.mu.Lock()
	defer e.mu.Unlock()
	j := e.jobs[ticket]
	if *to = j.Launch; !j.captured {
		delete(e.jobs, ticket)
		e.spare = append(e.spare, j)
	}
}

func (e *Engine) serve() {
	var backoff spin.Backoff
	defer backoff.Reset()
	runner, status, launch, aborted := host.NewRunner(e.wiring), e.wiring.Status, new(work.Launch), false
	for !e.closed.Load() {
		if e.bell.Take() {
			backoff.Reset()
		}
		ticket, serial := e.gate.Poll()
		status.Done.Store(serial)
		e.polls.Add(1)
		switch {
		case ticket != 0:
			backoff.Reset()
			e.stopped.Store(true)
			e.take(ticket, launch)
			if aborted = aborted || (e.wiring.Wary && status.Control.Load() != 0) || !runner.Carry(launch); aborted {
				e.awaitAbort()
			}
			e.stopped.Store(false)
			e.gate.Open()
		case serial < e.serial.Load() || e.replayable():
			backoff.PauseFor(e.bell)
		case !e.closed.Load():
			backoff.Reset()
			e.bell.Sleep(time.Hour)
		}
	}
}

// CatchUp is for a queue whose streams have just been found idle. It returns once the status says so too, as it would under the kernel.
func (e *Engine) CatchUp() {
	var backoff spin.Backoff
	defer backoff.Reset()
	for before := e.polls.Load(); e.wiring.Status.Done.Load() < e.serial.Load() && e.polls.Load() < before+2 && !e.closed.Load(); backoff.Pause() {
		if e.stopped.Load() { // at a later launch, so the status has all the earlier ones
			return
		}
		e.bell.Ring()
	}
}

// awaitAbort leaves the stream waiting as the kernel does, so that the job never computes on half a result.
func (e *Engine) awaitAbort() {
	var backoff spin.Backoff
	defer backoff.Reset()
	for e.wiring.Status.Control.Load()&gpu.Abort == 0 {
		backoff.Pause()
	}
}

// Close comes once the queue is idle and no graph is left. It belongs inside gpu.Release.
func (e *Engine) Close() {
	e.closed.Store(true)
	e.bell.Ring()
	e.serving.Wait()
	e.gate.Close()
	e.staging.free()
}
