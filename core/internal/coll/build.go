package coll

import (
	"context"
	"sync"
	"time"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/logging"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// build makes the communicator. Either every rank gets one or none does.
func (j *joining) build(parent context.Context, roster wire.Roster) (*Communicator, error) {
	islands := archipelagoOf(roster.Members, j.Rank)
	status, err := gpu.NewStatus(j.Device, max(j.Size, islands.probeWords())*probeSize)
	if err != nil {
		return nil, err
	}
	c := &Communicator{
		place: place{j.Rank, j.Size, roster.Geometry}, members: roster.Members, timeout: j.node.Timeout(),
		onHost: j.member.Vendor == wire.Host, status: status,
		self: j.Self, routes: map[gpu.Way]*route{},
		script: script{archipelago: islands}, sorter: sorter{counts: map[gpu.Way]uint64{}},
		wake: make(chan struct{}, 1), stopping: make(chan struct{}),
	}
	if g, isGPU := j.Device.(gpu.GPU); isGPU && j.Streamless {
		c.streamless = &streamless{gpu: g}
	}
	c.audit.timer = time.AfterFunc(time.Hour, c.reportCalls)
	c.audit.timer.Stop()
	c.openDoor(j.node, j.listener)
	c.engine.Go(c.answerDoor)
	// The root tells us of trouble on the ranks that we do not talk to.
	ctx, cancel := context.WithCancelCause(parent)
	defer cancel(nil)
	go func() {
		select {
		case <-j.root.Done():
			cancel(blame(rootName, j.root.Err()))
		case <-ctx.Done():
		}
	}()
	for _, step := range []func(context.Context) error{
		c.makeRings,
		func(context.Context) error { return c.open(j.Device) },
		j.barrier,
		c.settle,
		j.barrier, // so that the probe's time limit covers no rank's slow start
		c.probe,
		j.barrier,
	} {
		if err := step(ctx); err != nil {
			err = c.fail(c.own(err))
			c.Abort()
			return nil, err
		}
	}
	logging.Log.Info("joined a communicator", "rank", c.rank, "ranks", c.size, "vendor", j.member.Vendor.String(),
		"from", c.from.describe(), "to", c.to.describe(), "islands", islands.describe())
	return c, nil
}

// meetNeighbours waits for the previous rank while it dials the next, because that waiting lets a rank that cannot be dialed be reached.
func (c *Communicator) meetNeighbours(ctx context.Context) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	var from visitor
	var waiting sync.WaitGroup
	waiting.Go(func() {
		var err error
		if from, err = c.await(ctx, c.prev(), wire.TagRing); err != nil {
			cancel(err)
		}
	})
	to, err := c.visit(ctx, c.next(), wire.TagRing, wire.Visit{})
	if err != nil {
		cancel(err)
	}
	waiting.Wait()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.to.channel, c.from.channel = to, from.channel
	return context.Cause(ctx)
}

// makeRings gives the communicator its channels and rings.
func (c *Communicator) makeRings(ctx context.Context) error {
	if c.size == 1 {
		return nil
	}
	if err := c.meetNeighbours(ctx); err != nil {
		select {
		case <-ctx.Done(): // if a neighbour has failed, the root says why
			return context.Cause(ctx)
		case <-time.After(lossGrace):
			return err
		}
	}
	c.to.ring.Geometry, c.from.ring.Geometry = c.Geometry, c.Geometry
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	var making sync.WaitGroup
	for n, rank := range map[*neighbour]int{&c.to: c.next(), &c.from: c.prev()} {
		making.Go(func() {
			if err := c.edge(n, rank, n == &c.to).makeRing(ctx); err != nil {
				cancel(blame(c.name(rank), err))
			}
		})
	}
	making.Wait()
	return context.Cause(ctx)
}

// open puts the device and the engine to work on the rings.
func (c *Communicator) open(device gpu.Device) (err error) {
	if c.size > 1 {
		c.relay.add(c.to, true)
		c.relay.add(c.from, false)
		c.journal.peers = []*neighbour{&c.to, &c.from}
		c.watchNeighbours()
		c.ringStands.Store(true)
	}
	c.queue, err = device.Open(gpu.Wiring{
		In: c.from.ring, Out: c.to.ring, Status: c.status, Ways: 2 * int(planes) * c.size, Flush: c.size > 1 && !c.to.shared, Pause: c.pause,
		Wary: c.script.hasLibraries(),
	})
	if err == nil && !c.onHost {
		c.engine.Go(c.runEngine)
	}
	return err
}

// settle gives a rank among islands its routes, its scratch memory and its library's communicator.
func (c *Communicator) settle(ctx context.Context) (err error) {
	s := &c.script
	if s.archipelago == nil {
		return nil
	}
	defer c.failWith(ctx)()
	if s.scratch, err = c.scratch.reserve(c.self.Device, s.scratchSize()); err != nil {
		return err
	}
	if err := c.connect(s.routes()); err != nil || s.alone() {
		return err
	}
	return c.joinIsland()
}

// failWith fails the communicator and releases its calls if ctx ends before stop is called.
func (c *Communicator) failWith(ctx context.Context) (stop func() bool) {
	return context.AfterFunc(ctx, func() {
		_ = c.fail(c.own(context.Cause(ctx)))
		c.release()
	})
}
