package bootstrap

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"slices"
	"sync"
	"time"

	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/awake"
	"github.com/hetlink/hetlink/internal/fault"
)

// NoColor puts a rank in none of the communicators of a split.
const NoColor = -1

// Regroup makes communicators from some ranks of another. Each asks the first for its place. That one
// stays until all have joined, because the new roots are in its process.
type Regroup struct {
	*Peers
	Tag   uint64 // wire.TagSplit, TagRegroup, TagShrink or TagGrow
	Ranks []int
	// Awaiting is told which rank this one waits for, and -1 once it has its place.
	Awaiting func(rank int)
	// Fail ends the old communicator, if a split or growth has failed that other ranks are still to come to.
	Fail func(error)
}

// ShrinkColor differs between ranks that disagree on who stays.
func (r Regroup) ShrinkColor() int32 {
	var list []byte
	for _, rank := range r.Ranks {
		list = binary.LittleEndian.AppendUint32(list, uint32(rank))
	}
	color := int32(crc32.ChecksumIEEE(list) >> 1)
	if r.attempt(color).ctx.Err() != nil {
		r.shrinks.Delete(color) // this is another try
	}
	return color
}

// Run calls join with this rank's place, unless it has none.
func (r Regroup) Run(wish wire.Visit, join func(context.Context, wire.Seat) error) error {
	var leading sync.WaitGroup
	ctx, cancel := context.WithCancelCause(r.lifeOf(r.Tag))
	defer cancel(nil)
	defer r.Awaiting(-1)
	defer leading.Wait()
	if r.rank == r.Ranks[0] {
		leading.Go(func() { r.lead(ctx) })
	}
	first, err := r.Visit(ctx, r.Ranks[0], r.Tag, wish)
	if err != nil {
		cancel(err)
		return err
	}
	if err = r.takePlace(ctx, first, join); err != nil {
		first.Abort(r.Ours(err))
	}
	_ = first.Close(context.Background()) // it has nothing of ours left to receive
	return err
}

// patience bounds the wait for a rank that lives but does not come.
func (r Regroup) patience(ctx context.Context, rank int, times time.Duration) (context.Context, context.CancelFunc) {
	limit := times * joinTimeouts * r.Node.Timeout()
	return awake.WithTimeout(ctx, limit, fault.Remote.Errorf("%s did not make the call within %v", r.Name(rank), limit))
}

func (r Regroup) takePlace(ctx context.Context, first *link.Channel, join func(context.Context, wire.Seat) error) error {
	waiting, cancel := r.patience(ctx, r.Ranks[0], 2)
	defer cancel()
	raw, err := expect(waiting, first, wire.TagPlace, wire.MaxMember)
	if err != nil {
		return r.Blame(r.Ranks[0], err)
	}
	r.Awaiting(-1)
	seat, err := wire.ParseSeat(raw)
	if err != nil || seat.Size == 0 {
		return err
	}
	return join(ctx, seat)
}

func (r Regroup) lead(ctx context.Context) {
	visitors, err := r.assemble(ctx)
	if err != nil {
		// Those that are still to come must hear of it too.
		if r.Tag == wire.TagSplit || r.Tag == wire.TagGrow {
			r.Fail(err)
		}
		for _, v := range visitors {
			if r.Tag == wire.TagShrink {
				r.attempt(v.Color).fail(err)
			}
			v.Channel.Abort(err)
		}
		return
	}
	var seating sync.WaitGroup
	defer seating.Wait()
	if r.Tag == wire.TagGrow {
		root := visitors[slices.IndexFunc(visitors, knowsRoot)].Root
		for _, v := range visitors {
			seating.Go(func() { _ = r.seat(ctx, v, wire.Seat{Rank: v.Rank, Size: uint32(v.Key), Root: root}) }) // the root sees to the rest
		}
		return
	}
	slices.SortStableFunc(visitors, func(a, b Visitor) int { return cmp.Or(cmp.Compare(a.Color, b.Color), cmp.Compare(a.Key, b.Key)) })
	for len(visitors) > 0 {
		size := 1
		for size < len(visitors) && visitors[size].Color == visitors[0].Color {
			size++
		}
		var made *root
		if visitors[0].Color != NoColor {
			made = newRoot(r.Node, func() {})
		}
		for rank, v := range visitors[:size] {
			seating.Go(func() {
				if made == nil {
					_ = r.seat(ctx, v, wire.Seat{}) // nobody waits for it
				} else if err := r.seat(ctx, v, wire.Seat{Rank: uint32(rank), Size: uint32(size), Root: made.listener.Address()}); err != nil {
					made.fail(err)
				}
			})
		}
		visitors = visitors[size:]
	}
}

func knowsRoot(v Visitor) bool { return v.Root.Node != 0 }

// assemble waits for all ranks at once, so that one that is late hides none that is gone.
func (r Regroup) assemble(ctx context.Context) (visitors []Visitor, err error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	arrivals := make([]chan Visitor, len(r.Ranks))
	for i, rank := range r.Ranks {
		arrivals[i] = make(chan Visitor, 1)
		go func() {
			defer close(arrivals[i])
			patient, stop := r.patience(ctx, rank, 1)
			defer stop()
			v, err := r.Await(patient, rank, r.Tag)
			if err != nil {
				cancel(err)
				return
			}
			arrivals[i] <- v
			go func() { cancel(awaitEnd(ctx, v.Channel, r.Name(rank))) }()
		}()
	}
	for i, rank := range r.Ranks {
		r.Awaiting(rank)
		v, came := <-arrivals[i]
		if !came {
			continue
		}
		switch visitors = append(visitors, v); {
		case r.Tag == wire.TagShrink && v.Color != visitors[0].Color:
			cancel(fault.Usage.Errorf("%s and %s exclude different ranks", r.Name(r.Ranks[0]), r.Name(rank)))
		case r.Tag == wire.TagGrow && v.Key != visitors[0].Key:
			cancel(fault.Usage.Errorf("%s grows to %d ranks, but %s to %d", r.Name(r.Ranks[0]), visitors[0].Key, r.Name(rank), v.Key))
		}
	}
	if r.Tag == wire.TagGrow && !slices.ContainsFunc(visitors, knowsRoot) {
		cancel(fault.Usage.Errorf("no rank has the unique id for growing"))
	}
	return visitors, context.Cause(ctx)
}

// seat tells a visitor its place, and returns why it did not get there.
func (r Regroup) seat(ctx context.Context, v Visitor, seat wire.Seat) error {
	_ = v.Channel.Tell(ctx, wire.TagPlace, seat.Append(nil)) // the channel keeps its error
	select {
	case <-v.Channel.Done():
	case <-ctx.Done():
		v.Channel.Abort(context.Cause(ctx))
	}
	if err := v.Channel.Err(); !errors.Is(err, link.ErrPeerClosed) {
		return r.Blame(int(v.Rank), err)
	}
	return nil
}
