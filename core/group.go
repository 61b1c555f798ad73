package core

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hetlink/hetlink/core/endpoint"
	"github.com/hetlink/hetlink/core/internal/comm"
	"github.com/hetlink/hetlink/core/internal/spin"
	"github.com/hetlink/hetlink/core/internal/tagged"
	"github.com/hetlink/hetlink/core/vendorccl"
	"github.com/hetlink/hetlink/internal/awake"
	"github.com/hetlink/hetlink/internal/fault"
	"github.com/hetlink/hetlink/internal/fifo"
)

// lookEvery is how often a GPU's call that nobody awaits is asked whether it has ended.
const lookEvery = 2 * time.Millisecond

// Task is something that a Group has started.
type Task struct {
	done chan struct{}
	err  error
	// Of a message, once it is done.
	Peer int
	Size uint64
	// OnGPU is known from the start of a message.
	OnGPU bool
}

func newTask() *Task { return &Task{done: make(chan struct{})} }

func (t *Task) end(peer int, size uint64, err error) {
	t.Peer, t.Size, t.err = peer, size, err
	close(t.done)
}

// Wait returns how the task has ended. If ctx ends first it returns that cause, and the buffers are still in use.
func (t *Task) Wait(ctx context.Context) error {
	select {
	case <-t.done:
		return t.err
	default:
	}
	select {
	case <-t.done:
		return t.err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// Group is ranks whose calls do not block, as a framework's process group has them. Any goroutine may call its methods.
//
// They meet at once, so that each knows if another is lost. That takes no device and next to no memory.
// The communicator for their collectives is made at the first one.
type Group struct {
	name     string // this rank's
	met      *Communicator
	messages *tagged.Table
	working  atomic.Pointer[Communicator]

	alive context.Context // its cause is why this rank has given up
	die   context.CancelCauseFunc

	starting sync.Mutex // keeps a GPU's calls in the order of their jobs
	device   Device
	library  vendorccl.Library
	begun    bool

	mu      sync.Mutex
	jobs    fifo.Queue[job] // the first is running
	refusal error
	running sync.WaitGroup
}

// job is calls that a host rank has yet to make, or that a GPU has yet to end.
type job struct {
	run   func() error
	limit time.Duration
	task  *Task
}

// Meet waits until every rank has come with the same id.
func Meet(ctx context.Context, id ID, rank, size int) (*Group, error) {
	met, _, err := join(ctx, id, comm.Self{Rank: rank, Size: size, Device: Device{}.backend(), Light: true})
	if err != nil {
		return nil, err
	}
	g := &Group{name: met.c.Peers().Name(rank), met: met, messages: tagged.NewTable(met.c.Peers(), rank)}
	g.alive, g.die = context.WithCancelCause(context.Background())
	return g, nil
}

// Use chooses the device for collectives, before the first. Otherwise it is the host.
// The library, if any, works among the ranks of an island, even if that is all of them.
func (g *Group) Use(d Device, library vendorccl.Library) error {
	g.starting.Lock()
	defer g.starting.Unlock()
	if g.begun {
		return fault.Usage.Errorf("a group keeps the device of its first collective")
	}
	g.device, g.library = d, library
	return nil
}

// Start has calls made on the group's communicator, after all earlier ones. A host rank makes them in the background. A GPU rank
// makes them before it returns, which the first time waits for all ranks. If they then take longer than a limit
// that is not negative, the group fails. Without awaited it returns no task, and spares the GPU's a thread that polls.
func (g *Group) Start(calls func(*Communicator) error, limit time.Duration, awaited bool) (*Task, error) {
	g.starting.Lock()
	defer g.starting.Unlock()
	g.begun = true
	j := job{run: func() error { return g.make(calls) }, limit: limit}
	if awaited {
		j.task = newTask()
	}
	if g.device.gpu != nil {
		err := g.failure()
		if err == nil {
			err = g.within(j)
		}
		if err != nil {
			return nil, err
		}
		serial := g.working.Load().c.Serial()
		j.run = func() error { return g.awaitGPU(serial, awaited) }
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.refusal != nil {
		return nil, g.refusal
	}
	if g.jobs.Push(j); g.jobs.Len() == 1 {
		g.running.Go(g.drain)
	}
	return j.task, nil
}

// Do is Start for calls that a host rank waits for.
func (g *Group) Do(calls func(*Communicator) error, limit time.Duration) error {
	g.starting.Lock()
	onHost := g.device.gpu == nil
	g.starting.Unlock()
	task, err := g.Start(calls, limit, onHost)
	if task == nil {
		return err
	}
	return task.Wait(context.Background())
}

func (g *Group) failure() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.refusal
}

func (g *Group) make(calls func(*Communicator) error) error {
	if g.working.Load() == nil {
		child, err := newChild(g.met.c.Equip(g.device.backend(), g.library))
		if err != nil {
			return err
		}
		g.working.Store(child.Communicator)
	}
	if err := context.Cause(g.alive); err != nil { // fail may have missed the communicator
		g.working.Load().c.Fail(err)
		return err
	}
	return calls(g.working.Load())
}

func (g *Group) within(j job) error {
	if j.limit >= 0 {
		defer awake.AfterFunc(j.limit, func() { g.fail(fault.Remote.Errorf("a collective has reached its timeout of %v", j.limit)) })()
	}
	err := j.run()
	if err != nil {
		return cmp.Or(context.Cause(g.alive), err)
	}
	return nil
}

func (g *Group) awaitGPU(serial uint64, awaited bool) error {
	var backoff spin.Backoff
	defer backoff.Reset()
	for c := g.working.Load().c; ; {
		if ended, err := c.HasEnded(serial); ended || err != nil {
			return err
		}
		if awaited {
			backoff.Pause()
		} else {
			time.Sleep(lookEvery)
		}
	}
}

func (g *Group) drain() {
	g.mu.Lock()
	defer g.mu.Unlock()
	for ; g.jobs.Len() > 0; g.jobs.Pop() {
		j := g.jobs.At(0)
		g.mu.Unlock()
		if err := g.within(j); j.task != nil {
			j.task.end(0, 0, err)
		}
		g.mu.Lock()
	}
}

// AnyRank is the peer of a receive that takes a message from whichever rank comes first.
const AnyRank = tagged.Any

// Send starts to send a buffer in any memory, as on a Channel. It is done once the peer has it, for a Receive with the same tag.
// Messages with one tag keep their order. None waits for another, or for a collective.
func (g *Group) Send(buffer uintptr, size uint64, peer int, tag uint64) (*Task, error) {
	return post(g.messages.Send, buffer, size, false, tagged.Message{Peer: peer, Tag: tag})
}

// Receive posts a buffer for such a message, which may be shorter.
func (g *Group) Receive(buffer uintptr, size uint64, peer int, tag uint64) (*Task, error) {
	return post(g.messages.Receive, buffer, size, true, tagged.Message{Peer: peer, Tag: tag})
}

func post(to func(tagged.Message) error, buffer uintptr, size uint64, written bool, m tagged.Message) (_ *Task, err error) {
	t := newTask()
	if m.Buffer, err = endpoint.Check(buffer, size, written); err != nil {
		return nil, err
	}
	m.Done, t.OnGPU = t.end, m.GPU != nil
	return t, to(m)
}

// Err returns the failure for which a GPU's streams wait, if any. They do so until Abort.
func (g *Group) Err() error {
	if w := g.working.Load(); w != nil && g.device.gpu != nil && w.c.IsBusy() {
		if err := w.Err(); err != nil {
			return cmp.Or(context.Cause(g.alive), err)
		}
	}
	return nil
}

// fail tells the other ranks too. It leaves a GPU's streams waiting, so that nothing computes on half a result.
func (g *Group) fail(cause error) {
	g.die(fault.Remote.Errorf("%s: %w", g.name, cause))
	cause = context.Cause(g.alive)
	g.refuse(cause)
	g.met.c.Fail(cause)
	if w := g.working.Load(); w != nil {
		w.c.Fail(cause)
	}
	g.messages.Abort(cause)
}

func (g *Group) refuse(cause error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.refusal = cmp.Or(g.refusal, cause)
}

// Abort ends all that has been started with the cause, and returns once no buffer is in use. It needs no peer.
func (g *Group) Abort(cause error) {
	g.fail(cause)
	for range 2 { // the second time for a communicator that was just being made
		if w := g.working.Load(); w != nil {
			w.Abort()
		}
		g.awaitJobs()
	}
	g.met.Abort()
}

func (g *Group) awaitJobs() {
	g.starting.Lock()
	defer g.starting.Unlock()
	g.running.Wait()
}

// Close waits for the collectives and the sends, until ctx ends, and frees the group. Receives that have
// no match end at once. It returns an error only if a GPU's streams have gone on without their results.
func (g *Group) Close(ctx context.Context) error {
	defer context.AfterFunc(ctx, func() { g.fail(context.Cause(ctx)) })()
	g.refuse(fault.Usage.Errorf("the group was closed"))
	g.awaitJobs()
	harm := g.Err()
	if w := g.working.Load(); w != nil {
		_ = w.Close() // the calls have had their errors
	}
	g.messages.Shut()
	_ = g.met.Close() // it has no calls
	g.messages.Close()
	return harm
}
