package coll

import (
	"cmp"
	"context"
	"encoding/binary"
	"sync"
	"time"

	"github.com/hetlink/hetlink/core/internal/fault"
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/logging"
	"github.com/hetlink/hetlink/core/internal/spin"
	"github.com/hetlink/hetlink/core/internal/wire"
)

const probeSize = 8 // bytes from each rank

// build makes the communicator. Either every rank gets one or none does.
func (j *joining) build(parent context.Context, roster wire.Roster) (*Communicator, error) {
	status, err := gpu.NewStatus(j.Device, j.Size*probeSize)
	if err != nil {
		return nil, err
	}
	c := &Communicator{
		place: place{j.Rank, j.Size, roster.Geometry}, members: roster.Members, timeout: j.node.Timeout(),
		onHost: j.member.Vendor == wire.Host, status: status,
		self: j.Self, routes: map[gpu.Way]*route{},
		wake: make(chan struct{}, 1), stopping: make(chan struct{}),
	}
	c.openDoor(j.node, j.listener)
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
		func(ctx context.Context) error { return j.connect(ctx, c) },
		func(context.Context) error { return c.open(j.Device) },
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
		"from", c.from.describe(), "to", c.to.describe())
	return c, nil
}

// connect gives the communicator its channels and rings.
func (j *joining) connect(ctx context.Context, c *Communicator) (err error) {
	if c.size == 1 {
		return nil
	}
	if c.to.channel, err = c.dial(ctx, c.next()); err != nil {
		select {
		case <-ctx.Done(): // if the next rank has failed, the root says why
			return context.Cause(ctx)
		case <-time.After(lossGrace):
			return err
		}
	}
	if c.from.channel, err = j.listener.Accept(ctx); err != nil {
		return err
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
		c.watchNeighbours()
	}
	c.engine.Go(c.answerDoor)
	c.queue, err = device.Open(gpu.Wiring{
		In: c.from.ring, Out: c.to.ring, Status: c.status, Ranks: c.size, Flush: c.size > 1 && !c.to.shared, Pause: c.pause,
	})
	if err == nil && !c.onHost {
		c.engine.Go(c.runEngine)
	}
	return err
}

// probe gathers a token from every rank through the real path, because drivers
// grant access to memory that their GPU then cannot see.
func (c *Communicator) probe(ctx context.Context) error {
	ctx, cancel := context.WithTimeoutCause(ctx, c.timeout, fault.Device.Errorf(
		"a probe of the staging rings did not come back within %v; some rank's GPU may not reach pinned host memory", c.timeout))
	defer cancel()
	defer context.AfterFunc(ctx, func() {
		_ = c.fail(c.own(context.Cause(ctx)))
		c.control(gpu.Abort)
	})()
	token := func(rank int) uint64 { return c.members[rank].Address.Secret.ID() }
	tokens, all := c.status.Scratch()
	binary.LittleEndian.PutUint64(tokens[c.rank*probeSize:], token(c.rank))
	if err := c.start(c.allGather(all+uint64(c.rank*probeSize), all, probeSize), gpu.Stream{Own: true}); err != nil {
		return err
	}
	var backoff spin.Backoff
	defer backoff.Reset()
	for ; c.pending(); backoff.Pause() {
		if err := c.diagnose(); err != nil {
			return err
		}
	}
	for rank := range c.size {
		if binary.LittleEndian.Uint64(tokens[rank*probeSize:]) != token(rank) {
			return cmp.Or(c.failure(), fault.Device.Errorf("the probe from %s arrived damaged; leave ipc out of HETLINK_LANES if GPUs cannot reach each other", c.name(rank)))
		}
	}
	return nil
}
