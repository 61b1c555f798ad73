package driver

import (
	"cmp"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/copies"
	"github.com/hetlink/hetlink/core/internal/gpu/kernel"
	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/spin"
	"github.com/hetlink/hetlink/internal/fault"
)

type queue struct {
	*Device
	kernel.Arguments
	function uintptr
	engine   *copies.Engine // in place of the function
	gate     *gate          // its
	unused   func()
	own      uintptr // a private stream
	// order follows every launch and precedes the next, because the FIFOs have
	// one user at a time whichever streams the caller picks.
	order uintptr
	// replayed is the order that graphs record. Under EventsKeepStreams it is an event of its own, which has no stream.
	replayed uintptr
	graphs   graphs
	// fork carries the order to the private stream and back.
	fork   uintptr
	forked bool // that has yet to be joined

	done      *atomic.Uint64 // the status's
	hasFailed func(*spin.Backoff) bool
	// Of the last launch outside a graph, and whether that was on a caller's stream.
	serial    atomic.Uint64
	onCallers atomic.Bool

	scratch Scratch
	params  [2]uintptr
}

// Open implements gpu.Device.
func (d *Device) Open(w gpu.Wiring) (gpu.Queue, error) {
	d.reap()
	q := &queue{Device: d, graphs: newGraphs(), done: &w.Status.Done, hasFailed: w.HasFailed}
	q.Arguments = kernel.NewArguments(w, d.info, q.locate)
	if err := d.aside(func() error { return q.open(w) }); err != nil {
		gpu.Release(func() { q.Close(func() {}) })
		return nil, err
	}
	return q, nil
}

func (q *queue) open(w gpu.Wiring) error {
	c := q.calls
	for _, step := range []func() error{
		func() error { return q.load(w) },
		func() error { return q.vendor.NewPrivateStream(&q.own) },
		func() error { return c.EventCreate.Call(Ptr(&q.fork), EventDisableTiming) },
		func() error { return c.EventCreate.Call(Ptr(&q.order), EventDisableTiming) },
		func() error {
			if !c.EventsKeepStreams {
				q.replayed = q.order
				return nil
			}
			return c.EventCreate.Call(Ptr(&q.replayed), EventDisableTiming)
		},
		func() error { return c.Malloc.Call(Ptr(&q.Wiring.State), uintptr(q.StateSize)) },
		func() error { return c.MemsetAsync.Call(uintptr(q.Wiring.State), 0, uintptr(q.StateSize), q.own) },
		func() error { return c.EventRecord.Call(q.order, q.own) },
	} {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

func (q *queue) load(w gpu.Wiring) (err error) {
	if !w.ByCopies {
		q.function, err = q.Device.function(kernel.Main, kernel.Name)
		return err
	}
	gate, err := q.newGate()
	if err == nil {
		q.gate, q.engine = gate, copies.New(q.Device, gate, w, q.Replayable)
	}
	return err
}

func (q *queue) Run(launch *work.Launch, stream gpu.Stream) error {
	if stream.Own {
		return q.aside(func() error { return q.run(launch, q.own, stream.Fork) })
	}
	return q.with(&q.scratch, func() error { return q.run(launch, stream.Handle, stream.Fork) })
}

func (q *queue) Private() uintptr { return q.own }

func (q *queue) Check(l work.Transfer, stream gpu.Stream) (capturing bool, err error) {
	if stream.Own {
		stream.Handle = q.own
	}
	err = q.with(&q.scratch, func() error { return cmp.Or(q.inspect(stream.Handle), q.CheckTransfer(&l)) })
	return q.Capturing, err
}

// inspect finds out whether a stream is being captured.
func (q *queue) inspect(stream uintptr) error {
	q.scratch[0] = 0
	if err := q.calls.IsCapturing.Call(stream, Ptr(&q.scratch)); err != nil {
		return fault.Argument.Errorf("stream %#x cannot be used: %v", stream, err.Error())
	}
	q.Capturing = q.scratch[0] != 0
	return nil
}

func (q *queue) run(launch *work.Launch, stream uintptr, fork work.Fork) error {
	c := q.calls
	if err := q.inspect(stream); err != nil {
		return err
	}
	if err := q.Prepare(launch); err != nil {
		return err
	}
	if q.Capturing {
		return q.capture(stream, fork == work.ForkForProgress)
	}
	if fork != work.NoFork {
		return q.launchBeside(stream)
	}
	if q.forked {
		if err := q.follow(stream, q.own); err != nil {
			return err
		}
		q.forked = false
	}
	if err := q.followOrder(stream); err != nil {
		return err
	}
	if err := q.launch(stream); err != nil {
		return err
	}
	q.serial.Store(launch.Serial)
	q.onCallers.Store(stream != q.own)
	return c.EventRecord.Call(q.order, stream)
}

// followOrder has a stream wait for every earlier launch.
func (q *queue) followOrder(stream uintptr) error {
	wait := q.calls.StreamWaitEvent
	if q.replayed != q.order && q.graphs.current != 0 {
		if err := wait.Call(stream, q.replayed, 0); err != nil {
			return err
		}
	}
	code := wait.Status(stream, q.order, 0)
	err := wait.Failure(code)
	if code != captureIsolation || !q.calls.EventsKeepStreams {
		return err
	}
	var backoff spin.Backoff // the last launch's stream is being captured, so only the host can wait for it
	defer backoff.Reset()
	for ; q.done.Load() < q.serial.Load(); backoff.Pause() {
		if q.hasFailed(&backoff) {
			return err
		}
	}
	return nil
}

// launchBeside records nothing after its kernel, which on one hardware queue would hold up what is to run beside it.
func (q *queue) launchBeside(stream uintptr) error {
	if !q.forked {
		if err := q.follow(q.own, stream); err != nil {
			return err
		}
		q.forked = true
	}
	return q.launch(q.own)
}

// follow has a stream wait for what is on another.
func (q *queue) follow(stream, leader uintptr) error {
	if err := q.calls.EventRecord.Call(q.fork, leader); err != nil {
		return err
	}
	return q.calls.StreamWaitEvent.Call(stream, q.fork, 0)
}

func (q *queue) launch(stream uintptr) error {
	if q.engine != nil {
		return q.engine.Enqueue(&q.Launch, stream, q.Capturing)
	}
	q.params = [2]uintptr{Ptr(&q.Launch), Ptr(&q.Wiring)}
	return q.calls.Launch.Call(q.function, uintptr(q.Blocks), 1, 1, kernel.Threads, 1, 1, 0, stream, Ptr(&q.params), 0)
}

func (q *queue) locate(address uint64) uint64 { return q.vendor.Locate(&q.scratch, address) }

func (q *queue) Idle() bool {
	// After any other error nothing is running either.
	status := int32(0)
	_ = q.aside(func() error {
		if q.calls.EventsKeepStreams && q.onCallers.Load() {
			if q.done.Load() < q.serial.Load() {
				status = NotReady
			}
		} else if q.order != 0 {
			status = q.calls.EventQuery.Status(q.order)
		}
		if status == 0 && q.replayed != q.order && q.replayed != 0 {
			status = q.calls.EventQuery.Status(q.replayed)
		}
		if status == 0 && q.forked { // a call was cut short
			status = q.calls.StreamQuery.Status(q.own)
		}
		return nil
	})
	if status != NotReady && q.engine != nil {
		q.engine.CatchUp()
	}
	return status != NotReady
}

func (q *queue) Close(unused func()) {
	for !q.Idle() {
		time.Sleep(time.Millisecond)
	}
	if q.unused = unused; !q.Replayable() {
		q.release()
		return
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	q.closed = append(q.closed, q)
}

// reap releases the closed queues whose graphs are gone. It waits for the next
// Open, because graphs often go while the process exits and the driver with it.
func (d *Device) reap() {
	var releasing sync.WaitGroup
	d.mu.Lock()
	d.closed = slices.DeleteFunc(d.closed, func(q *queue) bool {
		gone := !q.Replayable()
		if gone {
			releasing.Go(func() { gpu.Release(q.release) })
		}
		return gone
	})
	d.mu.Unlock()
	releasing.Wait()
}

func (q *queue) release() {
	if q.engine != nil {
		q.engine.Close()
	}
	q.graphs.close()
	c := q.calls
	if q.replayed == q.order {
		q.replayed = 0
	}
	// These fail only if the context is broken or gone, and its memory with it.
	_ = q.aside(func() error {
		for _, resource := range []struct {
			release *Func
			handle  uintptr
		}{
			{c.Free, uintptr(q.Wiring.State)}, {c.EventDestroy, q.order}, {c.EventDestroy, q.replayed}, {c.EventDestroy, q.fork}, {c.StreamDestroy, q.own},
		} {
			if resource.handle != 0 {
				resource.release.Status(resource.handle)
			}
		}
		return nil
	})
	q.unused()
}
