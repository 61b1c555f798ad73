package link

import (
	"context"
	"time"

	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/fault"
	"github.com/hetlink/hetlink/internal/fifo"
	"github.com/hetlink/hetlink/internal/sys"
)

// ErrWindow refuses one request, and leaves the channel as it was.
var ErrWindow = fault.Usage.Errorf("more than %d requests in flight on a channel", wire.Window)

// Channel carries ordered messages both ways. The nth send fills the nth
// receive, and only a few small messages are sent before it is posted, so a
// channel whose reader is slow holds up no other. Any goroutine may call its methods.
type Channel struct {
	link    *link
	family  []*Channel // itself, and any that were opened with it
	id      uint32
	opened  chan struct{}    // the acceptor has proved the secret
	done    chan struct{}    // it has ended and all requests are complete
	told    chan struct{}    // the peer knows that it has ended
	drained lane.Bell        // the last send completed
	sides   chan *sys.Socket // for SideSocket

	// Guarded by the link's mu.
	err                error
	proof              []byte // expected in the Accept
	nextSeq            uint64
	sends              fifo.Queue[*Request] // but not eager ones
	cutting            int                  // how many of those are wholly queued
	credit             uint64               // the first message that may not be sent
	lastEager          bool                 // the last message went without credit
	eagerOut           int                  // such messages that are not yet acknowledged
	inTurn             bool                 // in the link's bulk queue
	peerHas            uint64               // messages that the peer had when it closed
	undelivered        bool                 // it ended before a send arrived
	final, finalCredit bool                 // this side will post no more receives; nor will the peer
	recvs              fifo.Queue[*Request]
	recvsDone          uint64
	granted            uint64            // the credit that the peer has been given
	wanted             uint64            // and has asked for
	credited           uint64            // the message after the last one that used credit
	parked             map[uint64]*frame // eager messages that came before their receives
	lentUntil          time.Duration
	regions            []*region
	keys               wire.Keys             // room for those of one
	distrusted         uint64                // the messages before it are not placed from or in a GPU
	landings           *[wire.Window]landing // by message
}

// Lane describes the lane that the channel runs on now.
func (c *Channel) Lane() lane.Info { return *c.link.conns.current() }

// CanPlace reports whether that lane writes registered memory in place.
func (c *Channel) CanPlace() bool { return c.link.conns.isOnRail() }

// MayPlace reports whether it could do so later.
func (c *Channel) MayPlace() bool { return c.link.fabric != nil }

// PollAll has a caller that polls move the large chunks too, while they are placed. That takes it less time than waking a goroutine.
func (c *Channel) PollAll() { c.link.poller.places.Store(true) }

// Family returns the channel that was dialed or accepted, and then its siblings. An error on one ends them all.
func (c *Channel) Family() []*Channel { return c.family }

// Peer describes the other end, for messages.
func (c *Channel) Peer() string { return c.link.name }

// Poll makes progress on the caller's thread. While somebody polls, the link's
// own reader stands back; Rest says that the polling has stopped.
func (c *Channel) Poll() { c.link.poller.poll() }

// Help is for a caller that polls and waits for a large message. It costs a system call for each connection.
func (c *Channel) Help() { c.link.poller.help() }

// PollsWith reports whether a Poll of one channel serves the other too.
func (c *Channel) PollsWith(other *Channel) bool { return c.link == other.link }

// Rest ends a run of calls to Poll.
func (c *Channel) Rest() { c.link.poller.rest() }

// Tell sends one message and waits until it has arrived.
func (c *Channel) Tell(ctx context.Context, tag uint64, message []byte) error {
	r := new(Request)
	if err := c.Send(r, message, tag); err != nil {
		return err
	}
	return r.Sleep(ctx)
}

// Hear waits for one message of at most limit bytes.
func (c *Channel) Hear(ctx context.Context, limit int) (tag uint64, message []byte, err error) {
	return c.HearInto(ctx, new(Request), make([]byte, limit))
}

// HearInto is Hear without an allocation.
func (c *Channel) HearInto(ctx context.Context, r *Request, room []byte) (tag uint64, message []byte, err error) {
	if err = c.Receive(r, room); err == nil {
		c.link.poller.flush()
		err = r.Sleep(ctx)
	}
	if err != nil {
		return 0, nil, err
	}
	return r.Tag(), room[:r.Size()], nil
}
