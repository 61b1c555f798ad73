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
	"github.com/hetlink/hetlink/internal/awake"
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
	tag := uint64(wire.TagSplit)
	if c.revoked.Load() {
		tag = wire.TagRegroup
	}
	return c.regroup(tag, c.ranksBut(nil), wire.Visit{Color: color, Key: key}, library)
}

// Grow makes a communicator of so many ranks, in which these keep their places. Every rank calls it,
// and at least one knows the root at which the further ranks join. For the others its Node is 0.
func (c *Communicator) Grow(size int, root wire.Address, library Library) (Child, error) {
	if size <= c.size || size > wire.MaxRanks {
		return Child{}, fault.Argument.Errorf("a communicator of %d ranks grows to %d to %d, not %d", c.size, c.size+1, wire.MaxRanks, size)
	}
	if err := c.diagnose(); err != nil {
		return Child{}, err
	}
	return c.regroup(wire.TagGrow, c.ranksBut(nil), wire.Visit{Key: int32(size), Root: root}, library)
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
	if c.journal.awaitRegroup(tag, ranks[0]); tag == wire.TagSplit || tag == wire.TagGrow {
		defer c.failOnLoss()()
	}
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

// failOnLoss is for a call that needs every rank and may be waiting for another than the lost one.
func (c *Communicator) failOnLoss() (stop func()) {
	ctx, stop := context.WithCancel(c.alive)
	go func() {
		for ticks := time.Tick(punctual); c.journal.regrouping.Load() != nil && c.Err() == nil; {
			select {
			case <-ticks:
			case <-ctx.Done():
				return
			}
		}
	}()
	return stop
}

// patience bounds the wait for a rank that lives but does not come.
func (c *Communicator) patience(ctx context.Context, rank int, times time.Duration) (context.Context, context.CancelFunc) {
	limit := times * joinTimeouts * c.timeout
	return awake.WithTimeout(ctx, limit, fault.Remote.Errorf("%s did not make the call within %v", c.name(rank), limit))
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
		if tag == wire.TagSplit || tag == wire.TagGrow {
			_ = c.fail(err)
		}
		for _, v := range visitors {
			if tag == wire.TagShrink {
				c.attempt(v.Color).fail(err)
			}
			v.channel.Abort(err)
		}
		return
	}
	var seating sync.WaitGroup
	defer seating.Wait()
	if tag == wire.TagGrow {
		root := visitors[slices.IndexFunc(visitors, knowsRoot)].Root
		for _, v := range visitors {
			seating.Go(func() { _ = c.seat(ctx, v, wire.Seat{Rank: v.Rank, Size: uint32(v.Key), Root: root}) }) // the root sees to the rest
		}
		return
	}
	slices.SortStableFunc(visitors, func(a, b visitor) int { return cmp.Or(cmp.Compare(a.Color, b.Color), cmp.Compare(a.Key, b.Key)) })
	for len(visitors) > 0 {
		size := 1
		for size < len(visitors) && visitors[size].Color == visitors[0].Color {
			size++
		}
		var r *root
		if visitors[0].Color != NoColor {
			r = newRoot(c.node, func() {})
		}
		for rank, v := range visitors[:size] {
			seating.Go(func() {
				if r == nil {
					_ = c.seat(ctx, v, wire.Seat{}) // nobody waits for it
				} else if err := c.seat(ctx, v, wire.Seat{Rank: uint32(rank), Size: uint32(size), Root: r.listener.Address()}); err != nil {
					r.fail(err)
				}
			})
		}
		visitors = visitors[size:]
	}
}

func knowsRoot(v visitor) bool { return v.Root.Node != 0 }

// assemble waits for all ranks at once, so that one that is late hides none that is gone.
func (c *Communicator) assemble(ctx context.Context, tag uint64, ranks []int) (visitors []visitor, err error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	arrivals := make([]chan visitor, len(ranks))
	for i, rank := range ranks {
		arrivals[i] = make(chan visitor, 1)
		go func() {
			defer close(arrivals[i])
			patient, stop := c.patience(ctx, rank, 1)
			defer stop()
			v, err := c.await(patient, rank, tag)
			if err == nil {
				arrivals[i] <- v
				go func() {
					select {
					case <-v.channel.Done():
						cancel(blame(c.name(rank), v.channel.Err()))
					case <-ctx.Done():
					}
				}()
			} else {
				cancel(err)
			}
		}()
	}
	for i, rank := range ranks {
		c.journal.awaitRegroup(tag, rank)
		v, came := <-arrivals[i]
		if !came {
			continue
		}
		switch visitors = append(visitors, v); {
		case tag == wire.TagShrink && v.Color != visitors[0].Color:
			cancel(fault.Usage.Errorf("%s and %s exclude different ranks", c.name(ranks[0]), c.name(rank)))
		case tag == wire.TagGrow && v.Key != visitors[0].Key:
			cancel(fault.Usage.Errorf("%s grows to %d ranks, but %s to %d", c.name(ranks[0]), visitors[0].Key, c.name(rank), v.Key))
		}
	}
	if tag == wire.TagGrow && !slices.ContainsFunc(visitors, knowsRoot) {
		cancel(fault.Usage.Errorf("no rank has the unique id for growing"))
	}
	return visitors, context.Cause(ctx)
}

// seat tells a visitor its place, and returns why it did not get there.
func (c *Communicator) seat(ctx context.Context, v visitor, seat wire.Seat) error {
	_ = v.channel.Tell(ctx, wire.TagPlace, seat.Append(nil)) // the channel keeps its error
	select {
	case <-v.channel.Done():
	case <-ctx.Done():
		v.channel.Abort(context.Cause(ctx))
	}
	if err := v.channel.Err(); !errors.Is(err, link.ErrPeerClosed) {
		return blame(c.name(int(v.Rank)), err)
	}
	return nil
}
