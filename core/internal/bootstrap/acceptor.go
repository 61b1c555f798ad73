package bootstrap

import (
	"context"
	"sync"

	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/fault"
)

// acceptor keeps each visit until a call takes it.
type acceptor struct {
	// Alive ends when the communicator fails, with the error as its cause, or when this rank leaves.
	Alive context.Context
	Die   context.CancelCauseFunc

	present context.Context // lasts until this rank leaves, since shrinking works after a failure
	depart  context.CancelCauseFunc

	listener *link.Listener
	ranks    int
	name     string
	boxes    sync.Map // by purpose, of chan Visitor
	shrinks  sync.Map // by colour, of *attempt
	running  sync.WaitGroup
}

// Visitor is a channel that another rank has opened, and its first message.
type Visitor struct {
	wire.Visit
	Channel *link.Channel
}

func newAcceptor(listener *link.Listener, members Members, rank int) *acceptor {
	a := &acceptor{listener: listener, ranks: len(members), name: members.Name(rank)}
	a.present, a.depart = context.WithCancelCause(context.Background())
	a.Alive, a.Die = context.WithCancelCause(a.present)
	return a
}

// Serve takes visits until Leave. It answers those that ask for this rank's progress itself.
func (a *acceptor) Serve(progress func(asker int) wire.Progress) {
	a.running.Go(func() {
		for {
			channel, err := a.listener.Accept(context.Background())
			if err != nil {
				return
			}
			a.running.Go(func() {
				if err := a.keep(channel, progress); err != nil {
					channel.Abort(err)
				}
			})
		}
	})
}

// Leave sends every visitor away with a cause.
func (a *acceptor) Leave(cause error) {
	a.depart(cause)
	a.listener.CloseWith(cause)
	a.running.Wait()
}

// keep returns once a call has taken the visitor. No call takes one that only watches.
func (a *acceptor) keep(channel *link.Channel, progress func(int) wire.Progress) error {
	tag, raw, err := channel.Hear(a.present, wire.MaxMember)
	if err != nil {
		return err
	}
	v := Visitor{Channel: channel}
	if v.Visit, err = wire.ParseVisit(raw); err != nil || int(v.Rank) >= a.ranks {
		return wire.ErrMalformed
	}
	var box chan Visitor
	life := a.lifeOf(tag)
	switch tag {
	case wire.TagShrink:
		if life = a.attempt(v.Color).ctx; life.Err() != nil {
			return context.Cause(life)
		}
		fallthrough
	case wire.TagRing, wire.TagSends, wire.TagSlices, wire.TagTree, wire.TagBarrier, wire.TagReceipt, wire.TagIsland, wire.TagSplit, wire.TagRegroup, wire.TagGrow:
		box = a.box(tag, int(v.Rank))
	case wire.TagProgress:
		return channel.Tell(a.present, wire.TagProgress, progress(int(v.Rank)).Append(nil))
	case wire.TagWatch:
		life = a.lifeOf(uint64(v.Color))
	default:
		return fault.Unsupported.Errorf("%s knows no visit of kind %d", a.name, tag)
	}
	select {
	case box <- v:
	case <-channel.Done():
	case <-life.Done():
		return context.Cause(life)
	}
	return nil
}

func (a *acceptor) lifeOf(tag uint64) context.Context {
	if tag == wire.TagShrink || tag == wire.TagRegroup {
		return a.present
	}
	return a.Alive
}

func (a *acceptor) box(tag uint64, rank int) chan Visitor {
	box, _ := a.boxes.LoadOrStore([2]uint64{tag, uint64(rank)}, make(chan Visitor))
	return box.(chan Visitor)
}

// attempt ends when a shrink that this rank leads has failed, and so sends its visitors away.
type attempt struct {
	ctx  context.Context
	fail context.CancelCauseFunc
}

func (a *acceptor) attempt(color int32) *attempt {
	fresh := new(attempt)
	fresh.ctx, fresh.fail = context.WithCancelCause(a.present)
	known, found := a.shrinks.LoadOrStore(color, fresh)
	if found {
		fresh.fail(nil)
	}
	return known.(*attempt)
}
