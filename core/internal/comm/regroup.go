package comm

import (
	"context"
	"slices"
	"time"

	"github.com/hetlink/hetlink/core/internal/bootstrap"
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/core/vendorccl"
	"github.com/hetlink/hetlink/internal/awake"
	"github.com/hetlink/hetlink/internal/fault"
	"github.com/hetlink/hetlink/internal/logging"
)

// Split makes a communicator of the ranks of each colour, in the order of their keys. Every rank calls it.
func (c *Communicator) Split(color, key int32, library vendorccl.Library) (Child, error) {
	if color < bootstrap.NoColor {
		return Child{}, fault.Argument.Errorf("the colour %d is negative", color)
	}
	if err := c.Err(); err != nil {
		return Child{}, err
	}
	tag := uint64(wire.TagSplit)
	if c.health.revoked.Load() {
		tag = wire.TagRegroup
	}
	return c.regroup(c.among(tag, nil), wire.Visit{Color: color, Key: key}, c.self.with(library))
}

// Equip makes a communicator of a light one's ranks, for collectives on a device. Every rank calls it.
func (c *Communicator) Equip(device gpu.Device, library vendorccl.Library) (Child, error) {
	if err := c.Err(); err != nil {
		return Child{}, err
	}
	self := c.self.with(library)
	self.Device, self.Light, self.Stays = device, false, true
	return c.regroup(c.among(wire.TagSplit, nil), wire.Visit{Key: int32(self.Rank)}, self)
}

func (s Self) with(library vendorccl.Library) Self {
	s.Library = library
	return s
}

// Grow makes a communicator of so many ranks, in which these keep their places. Every rank calls it,
// and at least one knows the root at which the further ranks join. For the others its Node is 0.
func (c *Communicator) Grow(size int, root wire.Address, library vendorccl.Library) (Child, error) {
	if now := c.topology.Size; size <= now || size > wire.MaxRanks {
		return Child{}, fault.Argument.Errorf("a communicator of %d ranks grows to %d to %d, not %d", now, now+1, wire.MaxRanks, size)
	}
	if err := c.health.diagnose(); err != nil {
		return Child{}, err
	}
	return c.regroup(c.among(wire.TagGrow, nil), wire.Visit{Key: int32(size), Root: root}, c.self.with(library))
}

// Shrink makes a communicator of all ranks but some, which need not be alive.
// It works after a failure too. With abort it first releases the calls in
// flight, and this communicator is then only good for closing.
func (c *Communicator) Shrink(excluded []int, abort bool, library vendorccl.Library) (Child, error) {
	for _, rank := range excluded {
		if t := c.topology; rank < 0 || rank >= t.Size || rank == t.Rank {
			return Child{}, fault.Argument.Errorf("rank %d cannot exclude rank %d of %d", t.Rank, rank, t.Size)
		}
	}
	if abort {
		c.interrupt("aborted the communicator")
		c.health.release()
	}
	r := c.among(wire.TagShrink, excluded)
	child, err := c.regroup(r, wire.Visit{Color: r.ShrinkColor()}, c.self.with(library))
	if err == nil && (abort || !c.IsBusy()) { // or a stream would be left waiting
		c.health.forgive(abort)
	}
	return child, err
}

func (c *Communicator) among(tag uint64, excluded []int) bootstrap.Regroup {
	r := bootstrap.Regroup{
		Peers: c.peers, Tag: tag, Fail: func(err error) { _ = c.health.fail(err) }, Awaiting: func(rank int) { c.journal.awaitRegroup(tag, rank) },
	}
	for rank := range c.topology.Size {
		if !slices.Contains(excluded, rank) {
			r.Ranks = append(r.Ranks, rank)
		}
	}
	return r
}

func (c *Communicator) regroup(r bootstrap.Regroup, wish wire.Visit, self Self) (child Child, err error) {
	ctx, stop := context.WithCancel(c.peers.Alive)
	defer stop()
	if r.Awaiting(r.Ranks[0]); r.Tag == wire.TagSplit || r.Tag == wire.TagGrow {
		go func() { // it needs every rank, and may be waiting for another than a lost one
			for ticks := time.Tick(bootstrap.Punctual); c.journal.regrouping.Load() != nil && c.Err() == nil; {
				select {
				case <-ticks:
				case <-ctx.Done():
					return
				}
			}
		}()
	}
	defer awake.Remind(c.peers.Node.Timeout(), func(waited time.Duration) {
		if now := c.journal.regrouping.Load(); now != nil {
			logging.Log.Warn("still waiting for every rank to make a communicator from this one; one that is in another call never will",
				"rank", c.topology.Rank, "awaited", c.peers.Name(now.awaited), "after", waited)
		}
	})()
	err = r.Run(wish, func(ctx context.Context, seat wire.Seat) (err error) {
		self.Rank, self.Size = int(seat.Rank), int(seat.Size)
		child, err = Join(ctx, c.peers.Node, seat.Root, self)
		return err
	})
	return child, err
}
