package ucxtl

import (
	"context"
	"errors"
	"slices"

	"github.com/hetlink/hetlink/core"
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
	_ = c.channel.Send(&core.HostRequest{Eager: true}, nil, tag) // the channel keeps its error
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
	if err := c.channel.Err(); err != nil && !errors.Is(err, core.ErrGoodbye) {
		c.end(c.blame(err))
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
		case p.Tag() == tagBye:
			c.end(errBye)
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
	c.peer.merge()
	c.peer.refresh()
}

// end follows the last message. A peer that leaves in good order may still have some on its other connection.
func (c *connection) end(cause error) {
	p, orderly := c.peer, errors.Is(cause, errBye) || errors.Is(cause, errMoved) || errors.Is(cause, core.ErrGoodbye)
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
	if c.ended = true; c.lent == 0 {
		c.free()
	}
}

func (c *connection) free() {
	held, closing := c.held, c.channel.Err() == nil
	c.peer.iface.background(func() error {
		defer release(held)
		defer release(c.room)
		if err := c.channel.Close(context.Background()); err != nil && closing && !errors.Is(err, core.ErrGoodbye) {
			return c.blame(err)
		}
		return nil
	})
}
