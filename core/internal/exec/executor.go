// Package exec runs any schedule: it launches the steps on a GPU's stream or runs them on the host, and
// calls the island's library between them. It calls connector, vendorccl, sched and gpu.
package exec

import (
	"sync/atomic"

	"github.com/hetlink/hetlink/core/internal/bootstrap"
	"github.com/hetlink/hetlink/core/internal/connector"
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/host"
	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/sched"
	"github.com/hetlink/hetlink/core/internal/spin"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/core/vendorccl"
	"github.com/hetlink/hetlink/internal/fault"
)

// Supervisor is the communicator, as its executor sees it.
type Supervisor interface {
	// Admit refuses a launch that cannot succeed. For one that only orders streams, both are nil.
	Admit(*work.Ring, []work.Transfer) error
	// Launching comes just before a launch, and Launched once the queue has taken it.
	Launching()
	Launched(captured bool)
	// Fail makes an error of this rank's sticky, and returns the first that was.
	Fail(error) error
}

// Executor runs one rank's schedules. One thread at a time may call Run and Check, and any the others.
type Executor struct {
	gpu.Queue
	Dues Dues

	status     *Status
	connectors *connector.Set
	island     *vendorccl.Handle
	supervisor Supervisor
	topology   *sched.Topology
	onHost     bool

	launched  atomic.Uint64 // serial of the last launch outside a graph
	launching atomic.Bool

	// The launch that is being made. The queue needs it on the heap.
	ring     work.Ring
	exchange work.Exchange
}

// Open loads the kernels and points them at the ring's connectors. Pause is as in a gpu.Wiring.
func Open(device gpu.Device, t *sched.Topology, status *Status, connectors *connector.Set, island *vendorccl.Handle, s Supervisor, pause func(*spin.Backoff)) (*Executor, error) {
	queue, err := device.Open(gpu.Wiring{
		In: connectors.Prev.FIFO, Out: connectors.Next.FIFO, Status: status.Status, Ways: 2 * int(sched.Planes) * t.Size,
		Flush: t.Size > 1 && connectors.Next.Via() == work.Proxied, Pause: pause, Wary: t.HasLibraries(),
	})
	if err != nil {
		return nil, err
	}
	return &Executor{Queue: queue, status: status, connectors: connectors, island: island, supervisor: s, topology: t, onHost: device.Info().Vendor == wire.Host}, nil
}

// Serial returns that of the last launch outside a graph.
func (e *Executor) Serial() uint64 { return e.launched.Load() }

// Pending reports whether a launch has yet to end. Replayed graphs do not count.
func (e *Executor) Pending() bool { return e.status.Done.Load() < e.launched.Load() }

// Activity is that of a connector.Client.
func (e *Executor) Activity() (launches uint64, expected bool) {
	expected = e.launching.Load() || e.Pending() || e.Replayable()
	return e.launched.Load(), expected
}

// Execute enqueues a schedule, ordered with the stream and with each of the others. On the host it returns when all is done.
// An error after peers may have had a part of the call fails the communicator.
func (e *Executor) Execute(s *sched.Schedule, stream gpu.Stream, others []uintptr) error {
	begun, err := false, e.tie(others)
	for i := 0; i < len(s.Steps) && err == nil; i++ {
		switch step := &s.Steps[i]; {
		case step.Parts != nil:
			begun, err = true, e.inside(s, step, stream)
		case step.Transfers != nil:
			err = e.across(s, step, stream)
			begun = begun || (err == nil && !step.Local)
		default:
			err = e.onRing(step.Ring, stream)
			begun = begun || (err == nil && step.Ring != nil)
		}
	}
	if err == nil {
		err = e.tie(others)
	}
	if err != nil && begun {
		return e.supervisor.Fail(err)
	}
	return err
}

// tie orders streams with empty launches, since launches follow each other whatever their streams.
func (e *Executor) tie(streams []uintptr) error {
	for _, stream := range streams {
		if err := e.onRing(nil, gpu.Stream{Handle: stream}); err != nil {
			return err
		}
	}
	return nil
}

// onRing launches nothing but the order if it is given nil.
func (e *Executor) onRing(r *work.Ring, stream gpu.Stream) error {
	if err := e.supervisor.Admit(r, nil); err != nil {
		return err
	}
	if e.ring = (work.Ring{Rounds: 1, Width: 1}); r != nil {
		e.ring = *r
	}
	if e.ring.Notices&work.OweNotice != 0 {
		e.status.owes.Store(true)
	}
	return e.launch(&e.ring.Serial, func() error { return e.Run(&e.ring, stream) })
}

func (e *Executor) across(s *sched.Schedule, step *sched.Step, stream gpu.Stream) error {
	if err := e.supervisor.Admit(nil, step.Transfers); err != nil {
		return err
	}
	x := &e.exchange
	x.Signature, x.Reduction, x.Sized, x.FromPrev = s.Signature, s.Reduction, 0, e.topology.FromPrev()
	if x.Slots, x.SlotSize = step.Geometry.Slots, step.Geometry.SlotSize; s.Sized {
		x.Sized = 1
	}
	x.Count = uint32(copy(x.Transfers[:], step.Transfers))
	serial := e.launched.Load() + 1
	for i := range x.Count {
		t := &x.Transfers[i]
		if c := e.connectors.On(t.Way); c != nil {
			if t.FIFO, t.Data, t.Via = c.FIFO.Address, c.FIFO.Data, c.Via(); c.Plane == sched.UserPlane {
				e.Dues.enter(c, t.Chunks(), serial, e.status.Done.Load()) // first, because a host rank stays in the launch
			}
		}
	}
	stream.Fork = step.Fork
	err := e.launch(&x.Serial, func() error { return e.Exchange(x, stream) })
	if e.launched.Load() != serial {
		e.Dues.undo(serial)
	}
	return err
}

func (e *Executor) inside(s *sched.Schedule, step *sched.Step, stream gpu.Stream) error {
	r := &s.Reduction
	g := vendorccl.Group{Parts: step.Parts, Stream: stream.Handle, Type: s.Type, Op: wire.Op(r.Op), Scalar: r.Scale, ScalarAt: r.ScaleAt}
	if forker, forks := e.Queue.(gpu.Forker); forks && stream.Own {
		g.Stream = forker.Private()
	}
	// The library would average over its island.
	if g.Op == wire.Avg && r.Scales() {
		g.Op, g.Scalar = wire.PreMulSum, host.Reciprocal(s.Type, e.topology.Size)
	} else if g.Op == wire.Avg {
		g.Op = wire.Sum
	}
	if open, err := e.island.Run(g); open {
		return err
	}
	return bootstrap.ErrClosed
}

// launch gives work to the queue, which clears its serial if it is captured.
func (e *Executor) launch(serial *uint64, submit func() error) error {
	*serial = e.launched.Load() + 1
	// The proxy starts first, because under CUDA_LAUNCH_BLOCKING or a profiler a launch returns only when it has ended.
	e.launching.Store(true)
	defer e.launching.Store(false)
	e.supervisor.Launching()
	if err := submit(); err != nil {
		if fault.KindOf(err) == fault.Device {
			return e.supervisor.Fail(err) // we cannot know how much of it the GPU got
		}
		return err
	}
	if *serial != 0 {
		e.launched.Store(*serial)
	}
	if e.supervisor.Launched(*serial == 0); e.onHost && e.Pending() {
		return e.supervisor.Admit(nil, nil) // which says why it gave up
	}
	return nil
}
