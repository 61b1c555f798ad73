package bootstrap

import (
	"context"
	"errors"
	"fmt"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/fault"
)

// Punctual is how long a rank waits for another before it starts to watch whether that one still lives.
const Punctual = 100 * time.Millisecond

// Peers lets a rank reach any other for as long as the communicator lasts, so that a channel is opened only when it is needed.
// The first message on such a channel is a visit, whose tag says what it is for.
type Peers struct {
	Members
	Node *link.Node
	rank int

	// Alive ends when the communicator fails, with the error as its cause, or when this rank leaves.
	Alive context.Context
	Die   context.CancelCauseFunc

	present context.Context // lasts until this rank leaves, since shrinking works after a failure
	depart  context.CancelCauseFunc

	listener *link.Listener
	boxes    sync.Map // by purpose, of chan Visitor
	shrinks  sync.Map // by colour, of *attempt
	running  sync.WaitGroup

	toPrev     atomic.Pointer[link.Channel]
	dialedBack sync.Map // by rank
}

func newPeers(node *link.Node, listener *link.Listener, members Members, rank int) *Peers {
	p := &Peers{Members: members, Node: node, rank: rank, listener: listener}
	p.present, p.depart = context.WithCancelCause(context.Background())
	p.Alive, p.Die = context.WithCancelCause(p.present)
	return p
}

// Ours words an error of this rank's.
func (p *Peers) Ours(err error) error { return ownedBy(p.Members[p.rank], err) }

func (p *Peers) dial(ctx context.Context, rank, siblings int) (*link.Channel, error) {
	channel, err := p.Node.DialWith(ctx, p.Members[rank].Address, link.DialOptions{Siblings: siblings, Ask: func() { p.askToDial(rank, p.rank) }})
	switch {
	case ctx.Err() != nil && err != nil:
		return nil, context.Cause(ctx)
	case errors.Is(err, link.ErrNotListening):
		return nil, p.Blame(rank, link.ErrPeerClosed)
	case err != nil:
		return nil, named{fault.KindOf(err).Errorf("%s cannot reach %s: %w", p.Name(p.rank), p.Name(rank), err)}
	}
	return channel, nil
}

// UseRing lets a rank that cannot dial another ask it, round the ring, to dial instead. Until then, ranks dial those that they wait for.
func (p *Peers) UseRing(toPrev *link.Channel) { p.toPrev.Store(toPrev) }

func (p *Peers) askToDial(rank, asker int) {
	if toPrev := p.toPrev.Load(); toPrev != nil {
		_ = toPrev.Send(new(link.Request), wire.Visit{Rank: uint32(asker), Color: int32(rank)}.Append(nil), wire.TagDialMe) // or else the dial fails
	}
}

// HearDialMe passes such a request on, or keeps a link to its rank for as long as the communicator lasts.
func (p *Peers) HearDialMe(message []byte) {
	v, err := wire.ParseVisit(message)
	asker, rank := int(v.Rank), int(v.Color)
	if err != nil || asker >= len(p.Members) || asker == p.rank {
		return
	}
	if rank != p.rank {
		p.askToDial(rank, asker)
	} else if _, busy := p.dialedBack.LoadOrStore(asker, nil); !busy {
		go func() { _ = p.watch(p.present, asker, wire.TagShrink) }() // the asker reports a failure
	}
}

// Visit opens a channel to a rank, which takes it with Await.
func (p *Peers) Visit(ctx context.Context, rank int, tag uint64, v wire.Visit) (*link.Channel, error) {
	return p.visit(ctx, rank, tag, v, 0)
}

// VisitWith is Visit for a channel with siblings.
func (p *Peers) VisitWith(ctx context.Context, rank int, tag uint64, siblings int) (*link.Channel, error) {
	return p.visit(ctx, rank, tag, wire.Visit{}, siblings)
}

func (p *Peers) visit(ctx context.Context, rank int, tag uint64, v wire.Visit, siblings int) (*link.Channel, error) {
	v.Rank = uint32(p.rank)
	channel, err := p.dial(ctx, rank, siblings)
	if err != nil {
		return nil, err
	}
	if err := channel.Tell(ctx, tag, v.Append(nil)); err != nil {
		channel.Abort(err)
		return nil, p.Blame(rank, err)
	}
	return channel, nil
}

// watch returns why a rank will make no visit with the tag, or once ctx has ended.
func (p *Peers) watch(ctx context.Context, rank int, tag uint64) error {
	watch, err := p.Visit(ctx, rank, wire.TagWatch, wire.Visit{Color: int32(tag)})
	if err != nil {
		return err
	}
	defer watch.Abort(ErrClosed)
	return awaitEnd(ctx, watch, p.Name(rank))
}

// Await returns a rank's visit, or an error once that rank is gone.
func (p *Peers) Await(ctx context.Context, rank int, tag uint64) (Visitor, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer time.AfterFunc(Punctual, func() { cancel(p.watch(ctx, rank, tag)) }).Stop()
	select {
	case v := <-p.box(tag, rank):
		return v, nil
	case <-ctx.Done():
		return Visitor{}, context.Cause(ctx)
	}
}

// AskProgress finds out how far a rank has got.
func (p *Peers) AskProgress(ctx context.Context, rank int, patience time.Duration) (wire.Progress, error) {
	answer, err := p.ask(ctx, rank, patience, wire.TagProgress, 0, wire.MaxCalls)
	if err != nil {
		return wire.Progress{}, err
	}
	return wire.ParseProgress(answer)
}

// AskReport has a rank describe itself, and sample its time for so long.
func (p *Peers) AskReport(ctx context.Context, rank int, watch time.Duration) ([]byte, error) {
	return p.ask(ctx, rank, AskPatience, wire.TagReport, int32(min(watch/time.Second, math.MaxInt32)), wire.MaxReport)
}

func (p *Peers) ask(ctx context.Context, rank int, patience time.Duration, tag uint64, color int32, limit int) ([]byte, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, patience, fmt.Errorf("no answer within %v", patience))
	defer cancel()
	address := p.Members[rank].Address
	address.NICs = 0 // one question is not worth a queue pair
	channel, err := p.Node.Dial(ctx, address)
	if errors.Is(err, link.ErrNotListening) {
		return nil, errors.New("it has left the communicator")
	} else if err != nil {
		return nil, err
	}
	defer channel.Abort(ErrClosed)
	_ = channel.Tell(ctx, tag, wire.Visit{Rank: uint32(p.rank), Color: color}.Append(nil)) // the channel keeps its error
	return expect(ctx, channel, tag, limit)
}
