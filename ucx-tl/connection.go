package ucxtl

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/hetlink/hetlink/core"
	"github.com/hetlink/hetlink/core/endpoint"
)

// The tags of the messages on a connection. docs/wire-format.md has their layouts.
const (
	tagHello    = 40 // the dialer's name
	tagMoved    = 48 // the last on a connection that its dialer gives up
	tagResumes  = 49 // and before its messages on the one that it goes on with
	tagQuestion = 50 // has the worker had the messages so far?
	tagHeard    = 51 // the answer, once it has
	tagNudge    = 52 // a cell has come while its shortcut closed
	tagMessage  = 64 // plus its id
)

var (
	errMoved    = fmt.Errorf("%w: the peer gave up its connection for one that is gone", core.ErrRemote)
	errProtocol = fmt.Errorf("%w: a peer of the UCX transport broke its protocol", core.ErrRemote)
)

// slots is how many messages a peer may send before the worker progresses, besides those that its link keeps aside.
// It is more than the shim and its markers can hold, so that a question finds room.
const slots = maxEvents + 8

// connection carries active messages both ways.
type connection struct {
	line
	peer     *peer
	dialed   bool
	shortcut *shortcut

	room          []byte // C's, for the receives
	receives      [slots]request
	next, reposts int // the receives that will end next, and be posted next
	lent          int // those between them, whose events have yet to be settled
	draining      int // events for its shortcut
	ended         bool

	sending request
	held    []byte   // its message, until the peer has room for it
	marker  *request // the last

	questions line // see answerIdle
	answered  int  // no question before this receive is open
}

func (c *connection) slot(n int) (*request, []byte) {
	return &c.receives[n%slots], c.room[n%slots*maxMessage:][:maxMessage]
}

func (c *connection) post() {
	p, room := c.slot(c.reposts)
	c.reposts++
	p.receive(&c.line, room)
}

func (c *connection) tell(tag uint64) {
	if c.marker == nil || !c.marker.over() {
		c.marker = new(request)
	}
	c.shortcut.announce()
	c.marker.send(&c.line, nil, tag)
}

// broken returns why the channel has ended, unless the peer closed it in good order.
func (c *connection) broken() error {
	if err := c.end.Messages().Err(); err != nil && !errors.Is(err, endpoint.ErrGoodbye) {
		return c.end.Blame(err)
	}
	return nil
}

// takeBack ends the loan of the oldest message.
func (c *connection) takeBack() {
	if c.lent--; !c.ended {
		c.post()
	}
	c.freeIfUnused()
}

// awaitsMove keeps what the peer sends here behind what it sent on its own connection.
func (c *connection) awaitsMove() bool {
	if err := c.broken(); err != nil {
		c.finish(err)
	}
	return c.ended || !c.peer.hasMoved
}

func (c *connection) progress() {
	i := c.peer.iface
	for !c.ended && c.next < c.reposts {
		p, room := c.slot(c.next)
		if !p.over() || (p.Err() == nil && p.Tag() == tagResumes && c.awaitsMove()) {
			break
		}
		c.drain()
		switch c.next++; {
		case p.Err() != nil:
			c.finish(c.end.Blame(p.Err()))
		case p.Tag() == tagMoved:
			c.peer.hasMoved = true
			c.finish(errMoved)
			for _, other := range c.peer.connections {
				other.stir()
			}
		case p.Tag() == tagHeard:
			c.peer.confirmed = c.peer.asked
			c.peer.refresh() // the peer's goodbye may be next
			fallthrough
		case p.Tag() == tagQuestion, p.Tag() == tagResumes, p.Tag() == tagNudge:
			i.marker(c, c.next-1)
		case p.Tag()-tagMessage >= messageIDs:
			c.finish(errProtocol)
		default:
			i.hot.touch(&c.line)
			i.message(c, p.Tag()-tagMessage, room[:p.Size()])
		}
	}
	if !c.ended {
		c.drain()
	}
	if !c.ended && c.held != nil && c.sending.over() {
		release(c.held)
		c.held = nil
	}
	c.peer.merge()
	c.peer.refresh()
}

// finish follows the last message. A peer that leaves in good order may still have some on its other connection.
func (c *connection) finish(cause error) {
	p, orderly := c.peer, errors.Is(cause, errMoved) || errors.Is(cause, endpoint.ErrGoodbye)
	p.connections = slices.DeleteFunc(p.connections, func(other *connection) bool { return other == c })
	p.iface.hot.drop(&c.line)
	if c.retire(); !orderly {
		c.end.Abort(cause)
		for _, other := range p.connections {
			other.end.Abort(cause)
		}
	}
	if !orderly || (len(p.connections) == 0 && !p.dialing) {
		p.leave(cause)
	}
	p.forget()
}

func (c *connection) retire() {
	delete(c.peer.iface.connections, c)
	c.ended = true
	c.shortcut.setOpen(false)
	c.freeIfUnused()
}

// lastRoom is how long a closing connection waits for a peer that takes no more messages. Nobody has flushed those.
const lastRoom = 500 * time.Millisecond

func (c *connection) freeIfUnused() {
	if !c.ended || c.lent+c.draining > 0 {
		return
	}
	c.shortcut.free()
	c.shortcut = nil
	held, waits := c.held, c.held != nil || (c.marker != nil && !c.marker.over())
	c.peer.iface.background(func() {
		defer release(held)
		defer release(c.room)
		ctx, cancel := context.WithCancel(context.Background())
		defer cancel()
		if waits {
			defer time.AfterFunc(lastRoom, cancel).Stop()
		}
		_ = c.end.Close(ctx) // a flush is what tells of a loss
	})
}
