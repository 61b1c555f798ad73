package ucxtl

import (
	"context"
	"errors"
	"slices"

	"github.com/hetlink/hetlink/core"
)

// slots is how many messages a peer may send before the worker progresses, besides those that its link keeps aside.
const slots = 32

// peer is another interface. All endpoints to it send on one connection: the
// peer's if it has opened one, since over TCP each message then acknowledges the last.
type peer struct {
	iface       *iface
	name        core.Name
	eps         []*endpoint
	connections []*connection
	sender      *connection
	dialing     bool
	gone        error
}

func (i *iface) peerNamed(name core.Name) *peer {
	if i.peers[name] == nil {
		i.peers[name] = &peer{iface: i, name: name}
	}
	return i.peers[name]
}

// connection carries active messages both ways.
type connection struct {
	line
	peer *peer

	room          []byte // C's, for the receives
	receives      [slots]parcel
	next, reposts int // the receives that will end next, and be posted next
	lent          int // those between them, whose messages the shim is yet to read
	ended         bool

	sending parcel
	held    []byte // its message, until the peer has room for it
}

func (p *peer) attach(channel *core.HostChannel) *connection {
	c := &connection{peer: p, room: allocate(slots * maxMessage)}
	c.channel, c.step, c.agenda = channel, c.progress, &p.iface.forWorker
	for range slots {
		c.post()
	}
	p.connections = append(p.connections, c)
	c.stir()
	return c
}

func (p *peer) call() {
	switch {
	case p.sender != nil || p.dialing:
	case len(p.connections) > 0:
		p.sender = p.connections[0]
	default:
		p.dialing = true
		p.iface.dial(p.name, tagMessages, p.answered)
	}
}

func (p *peer) answered(channel *core.HostChannel, err error) {
	switch p.dialing = false; {
	case p.gone != nil && channel != nil:
		channel.Abort(p.gone)
	case err == nil:
		p.sender = p.attach(channel)
	case len(p.connections) > 0: // it can reach us, although we cannot reach it
		p.sender = p.connections[0]
		p.sender.stir()
	default: // gates change only on the worker's thread
		(&line{agenda: &p.iface.forWorker, step: func() { p.leave(err) }}).stir()
	}
}

func (p *peer) canSend() bool { return p.gone == nil && p.sender != nil && p.sender.held == nil }

// send takes the message that the shim has packed. If the channel has ended, a failure will follow.
func (p *peer) send(id uint64, size int) {
	c, port := p.sender, p.iface.port
	if p.iface.hot.touch(&c.line); !c.sending.send(&c.line, scratch(port, size), tagMessage+id) {
		c.held = keepScratch(port)
		p.refresh()
	}
}

func (p *peer) refresh() {
	for _, e := range p.eps {
		e.refresh()
	}
}

// leave fails the endpoints. If the peer has closed its interface, that harms only those that still need it.
func (p *peer) leave(cause error) {
	if p.gone != nil {
		return
	}
	p.gone = cause
	for _, e := range p.eps {
		if !errors.Is(cause, errBye) || *e.gate == gateWaiting {
			e.fail(cause)
		}
	}
	p.refresh()
	p.forget()
}

// forget lets a later endpoint start afresh.
func (p *peer) forget() {
	if len(p.connections) == 0 && (p.gone != nil || (len(p.eps) == 0 && !p.dialing)) && p.iface.peers[p.name] == p {
		delete(p.iface.peers, p.name)
	}
}

func (p *peer) sayGoodbye() {
	for _, c := range p.connections {
		_ = c.channel.Send(&core.HostRequest{Eager: true}, nil, tagBye) // the peer may be gone
		c.retire()
	}
}

func (c *connection) slot(n int) (*parcel, []byte) {
	return &c.receives[n%slots], c.room[n%slots*maxMessage:][:maxMessage]
}

func (c *connection) post() {
	p, room := c.slot(c.reposts)
	c.reposts++
	p.receive(&c.line, room)
}

// takeBack ends the loan of the oldest message.
func (c *connection) takeBack() {
	if c.lent--; !c.ended {
		c.post()
	} else if c.lent == 0 {
		c.free()
	}
}

func (c *connection) progress() {
	i := c.peer.iface
	for !c.ended && c.next < c.reposts {
		p, room := c.slot(c.next)
		if !p.over() {
			break
		}
		switch c.next++; {
		case p.err() != nil:
			c.end(c.blame(p.err()))
		case p.Tag() == tagBye:
			c.end(errBye)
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
	c.peer.refresh()
}

// end follows the last message. A peer that leaves in good order may still have some on its other connection.
func (c *connection) end(cause error) {
	p, orderly := c.peer, errors.Is(cause, errBye) || errors.Is(cause, core.ErrGoodbye)
	p.connections = slices.DeleteFunc(p.connections, func(other *connection) bool { return other == c })
	p.iface.hot.drop(&c.line)
	if c.retire(); !orderly {
		c.channel.Abort(cause)
		for _, other := range p.connections {
			other.channel.Abort(cause)
		}
	}
	if !orderly || len(p.connections) == 0 {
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
	held, closing := c.held, c.peer.iface.ctx.Err() != nil
	c.peer.iface.background(func() error {
		defer release(held)
		defer release(c.room)
		if err := c.channel.Close(context.Background()); err != nil && closing && !errors.Is(err, core.ErrGoodbye) {
			return c.blame(err)
		}
		return nil
	})
}
