package ucxtl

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
		if !p.over() || p.err() != nil || p.Tag() >= tagMessage || (p.Tag() == tagResumes && !c.peer.hasMoved) {
			return
		}
		c.peer.hasMoved = c.peer.hasMoved || p.Tag() == tagMoved
		c.answer(n)
	}
}
