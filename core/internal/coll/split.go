package coll

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"slices"
	"sync"
	"time"

	"github.com/hetlink/hetlink/core/internal/fault"
	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// NoColor puts a rank in none of the communicators of a split.
const NoColor = -1

// Child is a rank's part in a communicator that was made from another. It is
// what Join returns, or neither for a rank without a colour.
type Child struct {
	Communicator *Communicator
	VendorID     []byte
	Rank, Size   int
}

// Split makes a communicator of the ranks of each colour, in the order of their keys. Every rank calls it.
func (c *Communicator) Split(color, key int32, library Library) (Child, error) {
	if color < NoColor {
		return Child{}, fault.Argument.Errorf("the colour %d is negative", color)
	}
	if err := c.Err(); err != nil {
		return Child{}, err
	}
	return c.regroup(wire.TagSplit, c.ranksBut(nil), wire.Visit{Color: color, Key: key}, library)
}

// Shrink makes a communicator of all ranks but some, which need not be alive.
// It works after a failure too. With abort it first releases the calls in
// flight, and this communicator is then only good for closing.
func (c *Communicator) Shrink(excluded []int, abort bool, library Library) (Child, error) {
	for _, rank := range excluded {
		if rank < 0 || rank >= c.size || rank == c.rank {
			return Child{}, fault.Argument.Errorf("rank %d cannot exclude rank %d of %d", c.rank, rank, c.size)
		}
	}
	if abort {
		c.interrupt("aborted the communicator")
		c.release()
	}
	// Ranks that disagree on who stays get different colours.
	staying, list := c.ranksBut(excluded), []byte(nil)
	for _, rank := range staying {
		list = binary.LittleEndian.AppendUint32(list, uint32(rank))
	}
	color := int32(crc32.ChecksumIEEE(list) >> 1)
	if c.attempt(color).ctx.Err() != nil {
		c.shrinks.Delete(color) // this is another try
	}
	child, err := c.regroup(wire.TagShrink, staying, wire.Visit{Color: color}, library)
	if err == nil {
		c.forgive(abort)
	}
	return child, err
}

func (c *Communicator) ranksBut(excluded []int) (ranks []int) {
	for rank := range c.size {
		if !slices.Contains(excluded, rank) {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

// regroup has every rank ask the first for its place. That one stays until
// all have joined, because the new roots are in its process.
func (c *Communicator) regroup(tag uint64, ranks []int, wish wire.Visit, library Library) (child Child, err error) {
	var leading sync.WaitGroup
	ctx, cancel := context.WithCancelCause(c.lifeOf(tag))
	defer cancel(nil)
	defer c.journal.regrouping.Store(nil)
	defer leading.Wait()
	c.journal.awaitRegroup(tag, ranks[0])
	if c.rank == ranks[0] {
		leading.Go(func() { c.lead(ctx, tag, ranks) })
	}
	leader, err := c.visit(ctx, ranks[0], tag, wish)
	if err != nil {
		cancel(err)
		return Child{}, err
	}
	if child, err = c.takePlace(ctx, leader, ranks[0], library); err != nil {
		leader.Abort(ownedBy(c.members[c.rank], err))
	}
	_ = leader.Close(context.Background()) // it has nothing of ours left to receive
	return child, err
}

// patience bounds the wait for a rank that lives but does not come.
func (c *Communicator) patience(ctx context.Context, rank int, times time.Duration) (context.Context, context.CancelFunc) {
	limit := times * joinTimeouts * c.timeout
	return context.WithTimeoutCause(ctx, limit, fault.Remote.Errorf("%s did not make the call within %v", c.name(rank), limit))
}

func (c *Communicator) takePlace(ctx context.Context, leader *link.Channel, leaderRank int, library Library) (child Child, err error) {
	waiting, cancel := c.patience(ctx, leaderRank, 2)
	defer cancel()
	raw, err := expect(waiting, leader, wire.TagPlace, wire.MaxMember)
	if err != nil {
		return child, blame(c.name(leaderRank), err)
	}
	c.journal.regrouping.Store(nil) // from here on it is joining
	seat, err := wire.ParseSeat(raw)
	if err != nil || seat.Size == 0 {
		return child, err
	}
	self := c.self
	self.Rank, self.Size, self.Library = int(seat.Rank), int(seat.Size), library
	child = Child{Rank: self.Rank, Size: self.Size}
	child.Communicator, child.VendorID, err = Join(ctx, c.node, seat.Root, self)
	return child, err
}

func (c *Communicator) lead(ctx context.Context, tag uint64, ranks []int) {
	visitors, err := c.assemble(ctx, tag, ranks)
	if err != nil {
		// Those that are still to come must hear of it too.
		if tag == wire.TagSplit {
			_ = c.fail(err)
		} else {
			for _, v := range visitors {
				c.attempt(v.Color).fail(err)
			}
		}
		for _, v := range visitors {
			v.channel.Abort(err)
		}
		return
	}
	slices.SortStableFunc(visitors, func(a, b visitor) int { return cmp.Or(cmp.Compare(a.Color, b.Color), cmp.Compare(a.Key, b.Key)) })
	var seating sync.WaitGroup
	for len(visitors) > 0 {
		size := 1
		for size < len(visitors) && visitors[size].Color == visitors[0].Color {
			size++
		}
		var r *root
		if visitors[0].Color != NoColor {
			r = newRoot(c.node)
		}
		for rank, v := range visitors[:size] {
			seating.Go(func() { c.seat(ctx, v, r, rank, size) })
		}
		visitors = visitors[size:]
	}
	seating.Wait()
}

func (c *Communicator) assemble(ctx context.Context, tag uint64, ranks []int) (visitors []visitor, err error) {
	for _, rank := range ranks {
		c.journal.awaitRegroup(tag, rank)
		ctx, cancel := c.patience(ctx, rank, 1)
		v, err := c.await(ctx, rank, tag)
		if cancel(); err != nil {
			return visitors, err
		}
		if visitors = append(visitors, v); tag == wire.TagShrink && v.Color != visitors[0].Color {
			return visitors, fault.Usage.Errorf("%s and %s exclude different ranks", c.name(ranks[0]), c.name(rank))
		}
	}
	return visitors, nil
}

// seat tells a visitor its place, and its root if it does not get there.
func (c *Communicator) seat(ctx context.Context, v visitor, r *root, rank, size int) {
	var seat wire.Seat
	if r != nil {
		seat = wire.Seat{Rank: uint32(rank), Size: uint32(size), Root: r.listener.Address()}
	}
	_ = v.channel.Tell(ctx, wire.TagPlace, seat.Append(nil)) // the channel keeps its error
	select {
	case <-v.channel.Done():
	case <-ctx.Done():
		v.channel.Abort(context.Cause(ctx))
	}
	if err := v.channel.Err(); r != nil && !errors.Is(err, link.ErrPeerClosed) {
		r.fail(blame(c.name(int(v.Rank)), err))
	}
}
