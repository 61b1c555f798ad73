package coll

import (
	"cmp"
	"context"
	"encoding/binary"

	"github.com/hetlink/hetlink/core/internal/fault"
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/logging"
	"github.com/hetlink/hetlink/core/internal/mem"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/spin"
	"github.com/hetlink/hetlink/core/internal/wire"
)

const probeSize = 8 // bytes from each rank

// build makes the communicator. Either every rank gets one or none does.
func (j *joining) build(parent context.Context, roster wire.Roster) (*Communicator, error) {
	status, err := gpu.NewStatus(j.Size * probeSize)
	if err != nil {
		return nil, err
	}
	c := &Communicator{
		place: place{j.Rank, j.Size, roster.Geometry}, members: roster.Members, timeout: j.node.Timeout(),
		onHost: j.member.Vendor == wire.Host, status: status,
		wake: make(chan struct{}, 1), stopping: make(chan struct{}),
	}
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

func (n neighbour) describe() string {
	switch {
	case n.channel == nil:
		return "nobody"
	case n.shared:
		return n.channel.Lane().Name
	}
	return n.channel.Lane().Name + " (relayed)"
}

// connect gives the communicator its channels and rings.
func (j *joining) connect(ctx context.Context, c *Communicator) (err error) {
	if c.size == 1 {
		return nil
	}
	if c.to.channel, err = j.node.Dial(ctx, c.members[c.next()].Address); err != nil {
		return fault.KindOf(err).Errorf("%s cannot reach %s: %w", c.name(c.rank), c.name(c.next()), err)
	}
	if c.from.channel, err = j.listener.Accept(ctx); err != nil {
		return err
	}
	c.to.ring.Geometry, c.from.ring.Geometry = c.Geometry, c.Geometry
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	offered := make(chan struct{})
	go func() {
		defer close(offered)
		if err := c.to.offerRing(ctx); err != nil {
			cancel(blame(c.name(c.next()), err))
		}
	}()
	if err := c.from.takeRing(ctx); err != nil {
		cancel(blame(c.name(c.prev()), err))
	}
	<-offered
	return context.Cause(ctx)
}

// offerRing makes the ring that this rank writes, and shares it if it can.
func (n *neighbour) offerRing(ctx context.Context) (err error) {
	offer := uint64(wire.TagRelayed)
	if n.channel.Lane().Local {
		if n.ring.Segment, err = mem.NewShared(n.ring.RingSize()); err == nil {
			err = n.channel.Share(ctx, n.ring.Segment)
		}
		if n.sharedOrFallBack(ctx, err) {
			offer = wire.TagShared
		}
	}
	if err := n.channel.Tell(ctx, offer, nil); err != nil {
		return err
	}
	answer, _, err := n.channel.Hear(ctx, 0)
	n.shared = offer == wire.TagShared && answer == wire.TagShared
	return cmp.Or(err, n.ensureRing())
}

// takeRing maps the ring that this rank reads, or makes its own.
func (n *neighbour) takeRing(ctx context.Context) error {
	offer, _, err := n.channel.Hear(ctx, 0)
	if err != nil {
		return err
	}
	answer := uint64(wire.TagRelayed)
	if offer == wire.TagShared {
		n.ring.Segment, err = n.channel.Shared(ctx, n.ring.RingSize())
		if n.shared = n.sharedOrFallBack(ctx, err); n.shared {
			answer = wire.TagShared
		}
	}
	return cmp.Or(n.channel.Tell(ctx, answer, nil), n.ensureRing())
}

func (n *neighbour) sharedOrFallBack(ctx context.Context, err error) bool {
	if err != nil && ctx.Err() == nil && n.channel.Err() == nil {
		metrics.Fallbacks.Add(1)
		logging.Log.Warn("cannot share a staging ring; copying through the lane instead", "cause", err)
	}
	return err == nil
}

func (n *neighbour) ensureRing() (err error) {
	if n.ring.Segment == nil {
		n.ring.Segment, err = mem.NewPrivate(n.ring.RingSize())
	}
	return err
}

// open puts the device and the engine to work on the rings.
func (c *Communicator) open(device gpu.Device) (err error) {
	if c.size > 1 {
		c.relay.add(c.to, true)
		c.relay.add(c.from, false)
		c.relay.step()
		c.watchNeighbours()
	}
	c.queue, err = device.Open(gpu.Wiring{
		In: c.from.ring, Out: c.to.ring, Status: c.status, Flush: c.size > 1 && !c.to.shared, Pause: c.pause,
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
	tokens := c.status.Scratch()
	binary.LittleEndian.PutUint64(tokens[c.rank*probeSize:], token(c.rank))
	all := gpu.AddressOf(tokens)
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
			return cmp.Or(c.failure(), fault.Device.Errorf("the probe from %s arrived damaged", c.name(rank)))
		}
	}
	return nil
}
