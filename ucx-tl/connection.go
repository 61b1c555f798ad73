package ucxtl

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/hetlink/hetlink/core/face"
)

// slots is how many messages a peer may send before the worker progresses, besides those that its link keeps aside.
const slots = 32

// connection carries active messages both ways.
type connection struct {
	line
	peer   *peer
	dialed bool

	room          []byte // C's, for the receives
	receives      [slots]parcel
	next, reposts int // the receives that will end next, and be posted next
	lent          int // those between them, whose messages the shim is yet to read
	ended         bool

	sending parcel
	held    []byte // its message, until the peer has room for it
	marker  parcel

	// By the peer's numbers: its last message, the last that has arrived, and the last that is being asked about.
	sent, confirmed, asked uint64
	question               parcel
}

func (c *connection) slot(n int) (*parcel, []byte) {
	return &c.receives[n%slots], c.room[n%slots*maxMessage:][:maxMessage]
}

func (c *connection) post() {
	p, room := c.slot(c.reposts)
	c.reposts++
	p.receive(&c.line, room)
}

func (c *connection) tell(tag uint64) {
	c.marker.send(&c.line, nil, tag)
}

func (c *connection) ask() {
	if c.asked == c.confirmed {
		c.asked = c.sent
		c.peer.iface.hot.touch(&c.line)
		c.question.post(&c.line, c.channel.Confirm)
	}
}

// broken returns why the channel has ended, unless the peer closed it in good order.
func (c *connection) broken() error {
	if err := c.channel.Err(); err != nil && !errors.Is(err, face.ErrGoodbye) {
		return c.blame(err)
	}
	return nil
}

// takeBack ends the loan of the oldest message.
func (c *connection) takeBack() {
	if c.lent--; !c.ended {
		c.post()
	} else if c.lent == 0 {
		c.free()
	}
}

// awaitsMove keeps what the peer sends here behind what it sent on its own connection.
func (c *connection) awaitsMove() bool {
	if err := c.broken(); err != nil {
		c.end(err)
	}
	return c.ended || !c.peer.hasMoved
}

// skip gives back the slot of a message that is not for UCX. That is the connection's first, so no other is lent.
func (c *connection) skip() {
	if c.next > 1 {
		c.end(errProtocol)
	} else {
		c.post()
	}
}

func (c *connection) progress() {
	i := c.peer.iface
	for !c.ended && c.next < c.reposts {
		p, room := c.slot(c.next)
		if !p.over() || (p.err() == nil && p.Tag() == tagResumes && c.awaitsMove()) {
			break
		}
		switch c.next++; {
		case p.err() != nil:
			c.end(c.blame(p.err()))
		case p.Tag() == tagMoved:
			c.peer.hasMoved = true
			c.end(errMoved)
			for _, other := range c.peer.connections {
				other.stir()
			}
		case p.Tag() == tagResumes:
			c.skip()
		case p.Tag()-tagMessage >= messageIDs:
			c.end(errProtocol)
		default:
			i.hot.touch(&c.line)
			i.message(c, p.Tag()-tagMessage, room[:p.Size()])
		}
	}
	if !c.ended && c.held != nil && c.sending.over() {
		release(c.held)
		c.held = nil
	}
	if c.asked > c.confirmed && c.question.over() && c.question.err() == nil { // or else the connection is about to end
		c.confirmed = c.asked
	}
	c.peer.merge()
	c.peer.refresh()
}

// end follows the last message. A peer that leaves in good order may still have some on its other connection.
func (c *connection) end(cause error) {
	p, orderly := c.peer, errors.Is(cause, errMoved) || errors.Is(cause, face.ErrGoodbye)
	p.connections = slices.DeleteFunc(p.connections, func(other *connection) bool { return other == c })
	p.iface.hot.drop(&c.line)
	if c.retire(); !orderly {
		c.channel.Abort(cause)
		for _, other := range p.connections {
			other.channel.Abort(cause)
		}
	}
	if !orderly || (len(p.connections) == 0 && !p.dialing) {
		p.leave(cause)
	}
	p.forget()
}

func (c *connection) retire() {
	delete(c.peer.iface.connections, c)
	if c.ended = true; c.lent == 0 {
		c.free()
	}
}

// lastRoom is how long a closing connection waits for a peer that takes no more messages. Nobody has flushed those.
const lastRoom = 500 * time.Millisecond

func (c *connection) free() {
	held, waits := c.held, c.held != nil || (c.marker.OnDone != nil && !c.marker.over())
	c.peer.iface.background(func() error {
		defer release(held)
		defer release(c.room)
		ctx, cancel := context.WithCancel(context.Background())
		defer cancel()
		if waits {
			defer time.AfterFunc(lastRoom, cancel).Stop()
		}
		_ = c.channel.Close(ctx) // a flush is what tells of a loss
		return nil
	})
}
