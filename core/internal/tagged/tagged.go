// Package tagged owns sends and receives among a communicator's ranks that match by tag, and not by the order of
// all calls. None waits for another, or for a collective. It calls endpoint, bootstrap, link, gpu and wire.
//
// Each direction that is used has an endpoint. A send offers its buffer there, and passes the ticket in a
// message with its tag. The receiver takes the payload once a receive matches, or sooner if it is short and no receive comes.
package tagged

import (
	"context"
	"errors"
	"sync"

	"github.com/hetlink/hetlink/core/endpoint"
	"github.com/hetlink/hetlink/core/internal/bootstrap"
	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/fault"
	"github.com/hetlink/hetlink/internal/fifo"
)

// Any is the peer of a receive that takes a message from whichever rank comes first.
const Any = -1

// Message is a send or a receive.
type Message struct {
	endpoint.Buffer
	Peer int
	Tag  uint64
	// Done is called once, on any thread, when the buffer is free. It must be quick.
	Done func(peer int, size uint64, err error)
}

// Table is one rank's messages. Any goroutine may call its methods.
type Table struct {
	peers *bootstrap.Peers
	rank  int

	// receiving ends when this rank takes no more messages, and sending when it gives up its own.
	receiving, sending         context.Context
	stopReceiving, stopSending context.CancelCauseFunc
	dials, takes, sends        sync.WaitGroup
	running                    sync.WaitGroup

	mu        sync.Mutex
	out       map[int]*outbound
	sources   map[int]error // those that are listened to, and why each will send no more
	byTag     map[uint64]*queues
	kept      map[int]uint64 // of each source's earlyRoom
	unclaimed map[*early]bool
}

// NewTable returns one that holds nothing until its first message.
func NewTable(peers *bootstrap.Peers, rank int) *Table {
	t := &Table{peers: peers, rank: rank, out: map[int]*outbound{}, sources: map[int]error{}, byTag: map[uint64]*queues{}, kept: map[int]uint64{}, unclaimed: map[*early]bool{}}
	t.sending, t.stopSending = context.WithCancelCause(context.Background())
	t.receiving, t.stopReceiving = context.WithCancelCause(t.sending)
	return t
}

// refusal is for a caller that holds mu.
func (t *Table) refusal(peer, least int) error {
	if ranks := len(t.peers.Members); peer < least || peer >= ranks {
		return fault.Argument.Errorf("peer %d is not one of the ranks 0 to %d", peer, ranks-1)
	}
	return context.Cause(t.receiving)
}

// outbound is the sends to one peer whose tickets have yet to go.
type outbound struct {
	queue  fifo.Queue[Message]
	end    *endpoint.Endpoint
	broken error
}

// Send returns at once. The message is done when the peer has it.
func (t *Table) Send(m Message) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if err := t.refusal(m.Peer, 0); err != nil {
		return err
	}
	o := t.out[m.Peer]
	if o == nil {
		o = new(outbound)
		t.out[m.Peer] = o
		t.dials.Add(1)
	}
	if m.Peer == t.rank {
		t.listenTo(t.rank)
	}
	t.sends.Add(1)
	if o.queue.Push(m); o.queue.Len() == 1 {
		t.running.Go(func() { t.drain(o, m.Peer) })
	}
	return nil
}

func (t *Table) drain(o *outbound, peer int) {
	if o.end == nil && o.broken == nil {
		var channel *link.Channel
		if channel, o.broken = t.peers.VisitWith(t.sending, peer, wire.TagMessages, endpoint.Siblings); o.broken == nil {
			o.end = endpoint.Over(t.peers.Node, channel, false)
			t.endWith(t.sending, o.end)
		}
		t.dials.Done()
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	for ; o.queue.Len() > 0; o.queue.Pop() {
		m := o.queue.At(0)
		t.mu.Unlock()
		t.offer(o, m)
		t.mu.Lock()
	}
}

func (t *Table) offer(o *outbound, m Message) {
	r := new(endpoint.Request)
	done := func(err error) {
		m.Done(m.Peer, m.Size, t.blame(t.sending, m.Peer, err))
		t.sends.Done()
	}
	endpoint.OnDone(r, func() { done(r.Err()) })
	if o.broken != nil {
		done(o.broken)
		return
	}
	ticket, err := o.end.Offer(r, m.Buffer)
	if err != nil {
		done(err)
		return
	}
	if header := (&endpoint.Message{Eager: true}); o.end.Messages().Send(header, ticket.Append(nil), m.Tag) == nil {
		_ = header.Sleep(context.Background()) // the offer ends with the endpoint
	}
}

// endWith closes an endpoint once ctx has ended: in good order after Shut and Close, and otherwise with the cause.
func (t *Table) endWith(ctx context.Context, end *endpoint.Endpoint) {
	context.AfterFunc(t.sending, func() {
		if cause := context.Cause(t.sending); !errors.Is(cause, errClosed) {
			end.Abort(cause)
		}
	})
	t.running.Go(func() {
		if <-ctx.Done(); errors.Is(context.Cause(ctx), errClosed) {
			t.takes.Wait()
			_ = end.Close(context.Background()) // each message has its own answer
		}
	})
}

// blame prefers this rank's own reason to what that has done to an endpoint.
func (t *Table) blame(ctx context.Context, peer int, err error) error {
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return t.peers.Blame(peer, err)
}

var errClosed = fault.Usage.Errorf("the group was closed")

// Shut refuses further messages, and ends the receives that have no match. It returns once this rank may leave its communicator.
func (t *Table) Shut() {
	t.stop(t.stopReceiving, errClosed)
	t.dials.Wait()
}

// Close follows Shut. It waits until each send has been received, or its peer has gone.
func (t *Table) Close() {
	t.sends.Wait()
	t.takes.Wait()
	t.stop(t.stopSending, errClosed)
	t.running.Wait()
	t.mu.Lock()
	defer t.mu.Unlock()
	for e := range t.unclaimed {
		e.Close()
	}
	clear(t.unclaimed)
}

// Abort ends every message with the cause, and tells the peers. It returns once no buffer is in use.
func (t *Table) Abort(cause error) {
	t.stop(t.stopSending, cause)
	t.sends.Wait()
	t.takes.Wait()
}

func (t *Table) stop(stop context.CancelCauseFunc, cause error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	stop(cause)
	t.failReceives(func(Message) error { return context.Cause(t.receiving) })
}
