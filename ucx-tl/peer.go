package ucxtl

import (
	"bytes"
	"slices"

	"github.com/hetlink/hetlink/core/endpoint"
)

// peer is another interface. All endpoints to it send on one connection, and so does
// the peer: there is less to poll, and over TCP each message acknowledges the last.
type peer struct {
	iface       *iface
	name        endpoint.Name
	eps         []*ep
	connections []*connection
	sender      *connection
	dialing     bool
	hasMoved    bool // all that it sent on its own connection has arrived
	unread      int  // its messages among the events that wait
	gone        error

	// Active messages by number: the last that was sent, that is being asked about, and that its worker has had.
	sent, asked, confirmed uint64
}

// peerNamed starts afresh after a failure, even one that the worker has yet to hear of.
func (i *iface) peerNamed(name endpoint.Name) *peer {
	if p := i.peers[name]; p == nil || p.gone != nil || slices.ContainsFunc(p.connections, func(c *connection) bool { return c.broken() != nil }) {
		i.peers[name] = &peer{iface: i, name: name}
	}
	return i.peers[name]
}

func (p *peer) attach(end *endpoint.Endpoint, s *shortcut) *connection {
	c := &connection{peer: p, shortcut: s, room: allocate(slots * maxMessage)}
	c.connection, c.end, c.step, c.readyList = c, end, c.progress, &p.iface.forWorker
	c.questions.step, c.questions.readyList = p.answerIdle, &p.iface.forAnyone
	for n := range slots {
		c.receives[n].markers = &c.questions
		c.post()
	}
	p.connections, p.iface.connections[c] = append(p.connections, c), struct{}{}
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
		p.iface.background(p.dial)
	}
}

// dial opens a connection for active messages. It takes the lock itself.
func (p *peer) dial() {
	i, end := p.iface, endpoint.New()
	err := blame(end, i.dial(end, p.name, true))
	var s *shortcut
	if err == nil {
		_ = end.Messages().Send(&endpoint.Message{Eager: true}, i.name[:], tagHello) // the channel keeps its error
		s = makeShortcut(i.ctx, end, true)
	}
	i.Lock()
	defer i.Unlock()
	switch p.dialing = false; {
	case i.ctx.Err() != nil:
		end.Abort(errClosed)
		s.free()
	case p.gone != nil:
		end.Abort(p.gone)
		s.free()
	case err == nil:
		p.sender = p.attach(end, s)
		p.sender.dialed = true
	default: // gates change only on the worker's thread
		(&line{readyList: &p.iface.forWorker, step: func() { p.unanswered(err) }}).stir()
	}
}

func (p *peer) unanswered(err error) {
	if len(p.connections) == 0 {
		p.leave(err)
	} else if p.sender == nil { // it can reach us, although we cannot reach it
		p.sender = p.connections[0]
		p.refresh()
	}
}

// merge has the higher name give up its connection, if both sides dialed at once.
func (p *peer) merge() {
	if len(p.connections) < 2 || !p.canSend() || !p.sender.dialed {
		return
	}
	theirs := p.connections[0]
	if theirs == p.sender {
		theirs = p.connections[1]
	}
	if bytes.Compare(p.iface.name[:], p.name[:]) > 0 {
		p.sender.tell(tagMoved)
		theirs.tell(tagResumes)
		p.sender = theirs
	}
}

func (p *peer) canSend() bool { return p.gone == nil && p.sender != nil && p.sender.held == nil }

// send takes the message that the shim has packed, and returns its number. If the channel has ended, a failure will follow.
func (p *peer) send(id uint64, size int) uint64 {
	c, port := p.sender, p.iface.port
	p.sent++
	c.shortcut.announce()
	if p.iface.hot.touch(&c.line); !c.sending.send(&c.line, scratch(port, size), tagMessage+id) {
		c.held = keepScratch(port)
		p.refresh()
	}
	return p.sent
}

func (p *peer) refresh() {
	for _, e := range p.eps {
		e.refresh()
	}
}

func (p *peer) leave(cause error) {
	if p.gone == nil {
		p.gone = cause
		for _, e := range p.eps {
			e.fail(cause)
		}
		p.forget()
	}
}

// forget lets a later endpoint start afresh.
func (p *peer) forget() {
	if len(p.connections) == 0 && (p.gone != nil || (len(p.eps) == 0 && !p.dialing)) && p.iface.peers[p.name] == p {
		delete(p.iface.peers, p.name)
	}
}

// UCP closes a connection on a socket of its own, right after a flush, and its peer drops the
// messages that it has not seen by then. So a flush asks whether the peer's worker has had them.

// confirm reports whether the peer's worker has had the messages up to a number, and otherwise asks.
func (p *peer) confirm(message uint64) bool {
	if p.confirmed < message && p.asked == p.confirmed {
		p.asked = p.sent
		p.iface.hot.touch(&p.sender.line)
		p.sender.tell(tagQuestion)
	}
	return p.confirmed >= message
}

// answer replies if receive n is an open question. The shim must have been handed all before it.
func (c *connection) answer(n int) {
	if p, _ := c.slot(n); p.Tag() == tagQuestion && n >= c.answered {
		c.answered = n + 1
		c.tell(tagHeard)
	}
}

// answerIdle answers for a worker that has had every message and no longer progresses,
// or the flush of a put would wait for it.
func (p *peer) answerIdle() {
	for range p.connections { // a move on one may release another
		for _, c := range p.connections {
			if p.unread == 0 && !c.ended {
				c.lookAhead()
			}
		}
	}
}

func (c *connection) lookAhead() {
	for n := c.next; n < c.reposts; n++ {
		p, _ := c.slot(n)
		if !p.over() || p.Err() != nil || p.Tag() >= tagMessage || (p.Tag() == tagResumes && !c.peer.hasMoved) {
			return
		}
		if c.shortcut.hasCellBefore(n) { // the shim reads it without a word, so the engine looks again after a nap
			c.peer.iface.polled.Store(true)
			c.questions.stir()
			return
		}
		c.peer.hasMoved = c.peer.hasMoved || p.Tag() == tagMoved
		c.answer(n)
	}
}
