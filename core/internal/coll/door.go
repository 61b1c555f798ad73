package coll

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hetlink/hetlink/core/internal/fault"
	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// punctual is how long a rank waits for another before it starts to watch whether that one still lives.
const punctual = 100 * time.Millisecond

// door lets any rank reach any other once the communicator stands, so that a
// channel is opened only when it is needed.
type door struct {
	node     *link.Node
	listener *link.Listener

	// Shrinking still works after a failure, and so it has the longer life.
	alive, present context.Context
	die, depart    context.CancelCauseFunc

	boxes   sync.Map // by purpose, of chan visitor
	shrinks sync.Map // by colour, of *attempt

	ringStands atomic.Bool
	dialedBack sync.Map // by rank
}

// attempt ends when a shrink that this rank leads has failed, and so sends its visitors away.
type attempt struct {
	ctx  context.Context
	fail context.CancelCauseFunc
}

func (d *door) attempt(color int32) *attempt {
	a := new(attempt)
	a.ctx, a.fail = context.WithCancelCause(d.present)
	known, found := d.shrinks.LoadOrStore(color, a)
	if found {
		a.fail(nil)
	}
	return known.(*attempt)
}

// purpose is a visit's tag and the rank that it is from.
type purpose struct {
	tag  uint64
	rank int
}

type visitor struct {
	wire.Visit
	channel *link.Channel
}

func (d *door) openDoor(node *link.Node, listener *link.Listener) {
	d.node, d.listener = node, listener
	d.present, d.depart = context.WithCancelCause(context.Background())
	d.alive, d.die = context.WithCancelCause(d.present)
}

func (d *door) lifeOf(tag uint64) context.Context {
	if tag == wire.TagShrink || tag == wire.TagRegroup {
		return d.present
	}
	return d.alive
}

func (d *door) box(p purpose) chan visitor {
	box, _ := d.boxes.LoadOrStore(p, make(chan visitor))
	return box.(chan visitor)
}

// answerDoor runs until the listener is closed.
func (c *Communicator) answerDoor() {
	for {
		channel, err := c.listener.Accept(context.Background())
		if err != nil {
			return
		}
		c.engine.Go(func() {
			if err := c.usher(channel); err != nil {
				channel.Abort(err)
			}
		})
	}
}

// usher keeps a visitor until a call takes it. No call takes one that only watches.
func (c *Communicator) usher(channel *link.Channel) error {
	tag, raw, err := channel.Hear(c.present, wire.MaxMember)
	if err != nil {
		return err
	}
	v := visitor{channel: channel}
	if v.Visit, err = wire.ParseVisit(raw); err != nil || int(v.Rank) >= c.size {
		return wire.ErrMalformed
	}
	var box chan visitor
	life := c.lifeOf(tag)
	switch tag {
	case wire.TagShrink:
		if life = c.attempt(v.Color).ctx; life.Err() != nil {
			return context.Cause(life)
		}
		fallthrough
	case wire.TagRing, wire.TagRoute, wire.TagSlices, wire.TagTree, wire.TagVouch, wire.TagReceipt, wire.TagIsland, wire.TagSplit, wire.TagRegroup, wire.TagGrow:
		box = c.box(purpose{tag, int(v.Rank)})
	case wire.TagProgress:
		return c.tellProgress(channel, int(v.Rank))
	case wire.TagWatch:
		life = c.lifeOf(uint64(v.Color))
	default:
		return fault.Unsupported.Errorf("%s knows no visit of kind %d", c.name(c.rank), tag)
	}
	select {
	case box <- v:
	case <-channel.Done():
	case <-life.Done():
		return context.Cause(life)
	}
	return nil
}

func (c *Communicator) dial(ctx context.Context, rank int) (*link.Channel, error) {
	channel, err := c.node.DialWith(ctx, c.members[rank].Address, link.DialOptions{Ask: func() { c.askToDial(rank, c.rank) }})
	switch {
	case ctx.Err() != nil && err != nil:
		return nil, context.Cause(ctx)
	case errors.Is(err, link.ErrNotListening):
		return nil, blame(c.name(rank), link.ErrPeerClosed)
	case err != nil:
		return nil, named{fault.KindOf(err).Errorf("%s cannot reach %s: %w", c.name(c.rank), c.name(rank), err)}
	}
	return channel, nil
}

// askToDial sends round the ring the request of a rank that cannot dial another.
func (c *Communicator) askToDial(rank, asker int) {
	if c.ringStands.Load() { // until then, ranks dial those that they wait for
		_ = c.from.channel.Send(new(link.Request), wire.Visit{Rank: uint32(asker), Color: int32(rank)}.Append(nil), wire.TagDialMe) // or else the dial fails
	}
}

// hearDialMe passes such a request on, or keeps a link to its rank for as long as the communicator lasts.
func (c *Communicator) hearDialMe(message []byte) {
	v, err := wire.ParseVisit(message)
	asker, rank := int(v.Rank), int(v.Color)
	if err != nil || asker >= c.size || asker == c.rank {
		return
	}
	if rank != c.rank {
		c.askToDial(rank, asker)
	} else if _, busy := c.dialedBack.LoadOrStore(asker, nil); !busy {
		go func() { _ = c.watchRank(c.present, asker, wire.TagShrink) }() // the asker reports a failure
	}
}

// visit opens a channel to a rank.
func (c *Communicator) visit(ctx context.Context, rank int, tag uint64, v wire.Visit) (*link.Channel, error) {
	v.Rank = uint32(c.rank)
	channel, err := c.dial(ctx, rank)
	if err != nil {
		return nil, err
	}
	if err := channel.Tell(ctx, tag, v.Append(nil)); err != nil {
		channel.Abort(err)
		return nil, blame(c.name(rank), err)
	}
	return channel, nil
}

// watchRank returns why a rank will make no visit with the tag, or once ctx has ended.
func (c *Communicator) watchRank(ctx context.Context, rank int, tag uint64) error {
	watch, err := c.visit(ctx, rank, wire.TagWatch, wire.Visit{Color: int32(tag)})
	if err != nil {
		return err
	}
	defer watch.Abort(errClosed)
	select {
	case <-watch.Done():
		return blame(c.name(rank), watch.Err())
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// await returns a rank's visit, or an error once that rank is gone.
func (c *Communicator) await(ctx context.Context, rank int, tag uint64) (visitor, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer time.AfterFunc(punctual, func() { cancel(c.watchRank(ctx, rank, tag)) }).Stop()
	select {
	case v := <-c.box(purpose{tag, rank}):
		return v, nil
	case <-ctx.Done():
		return visitor{}, context.Cause(ctx)
	}
}
