// Package exec runs any schedule: it launches the steps on a GPU's stream or runs them on the host, and
// calls the island's library between them. It calls bootstrap, connector, vendorccl, sched and gpu.
package exec

import (
	"math"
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
	// Admit refuses a launch that cannot succeed. Given nil, it says why the last one gave up.
	Admit(*sched.Step) error
	// Launching comes just before a launch, and Launched once the queue has taken it.
	Launching()
	Launched(captured bool)
	// Fail makes an error of this rank's sticky, and returns the first that was.
	Fail(error) error
	// HasFailed is as in a gpu.Wiring.
	HasFailed(*spin.Backoff) bool
}

// Executor runs one rank's schedules. One thread at a time may call Execute, Follow and Check, and any the others.
type Executor struct {
	gpu.Queue
	Dues Dues

	device     gpu.Device
	status     *Status
	connectors *connector.Set
	island     *vendorccl.Handle
	supervisor Supervisor
	topology   *sched.Topology
	onHost     bool

	launched  atomic.Uint64 // serial of the last launch outside a graph
	launching atomic.Bool

	join   sched.Step
	detour detour
	next   work.Launch // the queue needs it on the heap
}

// Open loads the kernel. ByCopies and pause are as in a gpu.Wiring.
func Open(device gpu.Device, byCopies bool, t *sched.Topology, status *Status, connectors *connector.Set, island *vendorccl.Handle, s Supervisor, pause func(*spin.Backoff)) (*Executor, error) {
	queue, err := device.Open(gpu.Wiring{
		Status: status.Status, Ways: t.Ways(), ByCopies: byCopies,
		In: connectors.Prev.FIFO, InWay: t.Way(t.FromPrev()), FromPrev: work.WayOf(t.Prev(), false), Pause: pause, HasFailed: s.HasFailed, Wary: t.HasLibraries(),
	})
	if err != nil {
		return nil, err
	}
	return &Executor{Queue: queue, device: device, status: status, connectors: connectors, island: island, supervisor: s, topology: t, join: sched.Join(t), onHost: device.Info().Vendor == wire.Host}, nil
}

// Close is the queue's.
func (e *Executor) Close(unused func()) {
	e.Queue.Close(func() {
		e.detour.scratch.Free()
		unused()
	})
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
		if e.next.Leaves = 0; s.LibraryFollows(i) {
			e.next.Leaves = gpu.InLibrary
		}
		if step := &s.Steps[i]; step.Parts != nil {
			begun, err = true, e.inside(s, step, stream)
		} else if err = e.launch(s, step, stream); err == nil {
			begun = begun || !step.Local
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
func (e *Executor) tie(streams []uintptr) (err error) {
	for i := 0; i < len(streams) && err == nil; i++ {
		err = e.Follow(gpu.Stream{Handle: streams[i]})
	}
	return err
}

// Follow has a stream wait for all launches so far, and later ones for what it holds.
func (e *Executor) Follow(stream gpu.Stream) error {
	e.next.Leaves = 0
	return e.launch(new(sched.Schedule), &e.join, stream)
}

// fill makes the next launch of a step, with the addresses of its FIFOs.
func (e *Executor) fill(s *sched.Schedule, step *sched.Step) {
	l := &e.next
	l.Serial, l.Signature, l.Reduction, l.Ring, l.SpansAt, l.Sized = e.launched.Load()+1, step.Signature, s.Reduction, step.Ring, s.SpansAt, 0
	if l.Slots, l.SlotSize = step.Geometry.Slots, step.Geometry.SlotSize; s.Sized {
		l.Sized = 1
	}
	if l.Count = uint32(copy(l.Transfers[:], step.Transfers)); l.Ring.Notices&work.OweNotice != 0 {
		e.status.owes.Store(true)
	}
	for i := range l.Count {
		t := &l.Transfers[i]
		c := e.connectors.On(t.Way)
		if c == nil {
			continue
		}
		if t.FIFO, t.Data, t.Via = c.FIFO.Address, c.FIFO.Data, c.Via(); c.Plane == sched.UserPlane {
			e.Dues.enter(c, t, l.Serial, e.status.Done.Load()) // first, because a host rank stays in the launch
		}
		if !c.Stands() {
			continue
		}
		bytes, chunks, piece := l.Ring.Total, uint64(l.Ring.Rounds)*uint64(l.Ring.Width), l.Ring.Piece
		if l.Ring.Rounds == 0 {
			bytes, chunks, piece = t.Bytes(), t.Chunks(), t.Piece
		}
		if t.Flags&work.Variable == 0 {
			t.Packing = c.Packing(bytes, chunks, piece)
		}
		// The ends of a variable transfer may have different limits.
		if (s.IsProbe || (t.Flags&work.Variable != 0 && !c.Sends)) && bytes > 0 {
			bytes = math.MaxUint64
		}
		// A trade that is hasty must leave the GPU free while its chunks fly, so it could not recall one.
		onlyNotices, held := l.Ring.Rounds > 0 && l.Ring.Gives == 0, l.Ring.Rounds == 0 && l.Ring.Hasty != 0
		if c.UsesGPUSlots(bytes) && (!c.Sends || (!onlyNotices && !held)) {
			if t.Flags |= work.Direct; c.Sends {
				l.Ring.Hasty = 0
			}
		}
	}
}

func (e *Executor) inside(s *sched.Schedule, step *sched.Step, stream gpu.Stream) error {
	r := &s.Reduction
	g := vendorccl.Group{Parts: step.Parts, Stream: stream.Handle, Type: s.Type, Op: wire.Op(r.Op), Scalar: r.Scale, ScalarAt: r.ScaleAt}
	if sharer, shares := e.Queue.(gpu.Sharer); shares && stream.Own {
		g.Stream = sharer.Private()
	}
	// The library would average over its island.
	if g.Op == wire.Avg && r.Scales() {
		g.Op, g.Scalar = wire.PreMulSum, host.Reciprocal(s.Type, e.topology.Size)
	} else if g.Op == wire.Avg {
		g.Op = wire.Sum
	}
	if e.topology.InOneCCL() {
		if err := e.supervisor.Admit(nil); err != nil { // nothing takes a call out of it again
			return err
		}
		return e.runInOneCCL(s, g, stream)
	}
	return e.runInLibrary(g)
}

func (e *Executor) runInLibrary(g vendorccl.Group) error {
	if open, err := e.island.Run(g); open {
		return err
	}
	return bootstrap.ErrClosed
}

func (e *Executor) launch(s *sched.Schedule, step *sched.Step, stream gpu.Stream) error {
	if err := e.supervisor.Admit(step); err != nil {
		return err
	}
	e.fill(s, step)
	// The proxy starts first, because under CUDA_LAUNCH_BLOCKING or a profiler a launch returns only when it has ended.
	e.launching.Store(true)
	defer e.launching.Store(false)
	e.supervisor.Launching()
	serial := e.next.Serial
	stream.Fork = step.Fork
	err := e.Run(&e.next, stream)
	captured := e.next.Serial == 0
	if err != nil || captured {
		e.Dues.undo(serial)
	} else {
		e.launched.Store(serial)
	}
	if err != nil && fault.KindOf(err) == fault.Device {
		return e.supervisor.Fail(err) // we cannot know how much of it the GPU got
	} else if err != nil {
		return err
	}
	if e.supervisor.Launched(captured); e.onHost && e.Pending() {
		return e.supervisor.Admit(nil)
	}
	return nil
}
