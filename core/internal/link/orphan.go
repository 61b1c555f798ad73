package link

import (
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/awake"
)

// How a link without a stream tells a dead peer from a dead network. It needs
// a sign of death, and otherwise waits for the time-out. There are two:
//
//	the peer hung up      as its kernel does when it exits; hetlink itself resets a stream
//	its port is closed    the dialer sees that as it redials, and the acceptor enquires
//
// The peer then has resumeWithin to come back, or to show that it lives.

const (
	resumeWithin = time.Second
	enquireEvery = 100 * time.Millisecond
)

var errGivenUp = errors.New("the peer has given up the link")

// orphan is the state of a link from when it loses its last stream.
type orphan struct {
	since    time.Time
	cause    error
	trouble  error     // why the last attempt to reach the peer failed
	deadline time.Time // zero without a sign of death
}

// isAbsent reports whether an attempt reached a host, and the process was not there.
func isAbsent(err error) bool {
	return errors.Is(err, unix.ECONNREFUSED) || errors.Is(err, unix.ENOENT) || errors.Is(err, errWrongNode)
}

// becomeOrphan follows the loss of the last stream. The caller holds mu.
func (l *link) becomeOrphan(cause error) {
	o := &orphan{since: time.Now(), cause: cause}
	// A kernel resets the sockets of a killed process that had bytes unread. Nobody can ask after one behind a NAT.
	route, _ := l.wayBack()
	if time.Since(l.hungUp) < resumeWithin || (!l.dialer && route == nil && (errors.Is(cause, unix.ECONNRESET) || errors.Is(cause, unix.EPIPE))) {
		o.deadline = time.Now().Add(resumeWithin)
	}
	l.orphan = o
	for _, p := range l.paths {
		p.due = time.Time{}
	}
	if !l.dialer {
		l.node.running.Go(func() { l.enquire(o) })
	}
}

// weigh draws its conclusion from an attempt to reach the peer that gave no stream. The caller holds mu.
func (l *link) weigh(a attempt) {
	o := l.orphan
	if o == nil {
		return
	}
	switch o.trouble = a.err; {
	case errors.Is(a.err, ErrNotListening):
		l.lost(errGivenUp)
	case isAbsent(a.err) && l.dialer && time.Since(l.hungUp) < resumeWithin:
		l.lost(errors.New("connection closed, and the process no longer listens"))
	case isAbsent(a.err) && o.deadline.IsZero():
		o.deadline = time.Now().Add(resumeWithin)
	case a.greeted, a.connected && errors.Is(a.err, errNoAnswer): // a stopped process's kernel still accepts
		o.deadline = time.Time{}
	case !o.deadline.IsZero() && time.Now().After(o.deadline):
		l.lost(fmt.Errorf("connection closed (%w), and the process did not come back", o.cause))
	}
}

// onProof notes that the peer has passed a handshake, and so lives, whatever becomes of that connection.
func (l *link) onProof() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.orphan != nil {
		l.orphan.deadline = time.Time{}
	}
}

// enquire asks after the dialer for as long as it stays away.
func (l *link) enquire(o *orphan) {
	for pause := enquireEvery; ; {
		select {
		case <-l.ctx.Done():
			return
		case <-time.After(pause):
		}
		l.mu.Lock()
		route, node := l.wayBack()
		isOver, isUnused := l.orphan != o, len(l.channels) == 0 && !o.deadline.IsZero() // that is how a link ends well
		l.mu.Unlock()
		if isOver {
			return
		}
		var a attempt
		if route != nil && !isUnused {
			ctx, cancel := awake.WithTimeout(l.ctx, grace, errNoAnswer)
			a = l.node.connect(ctx, ctx, l.lane, route, 0, l.key, func() wire.Hello { return wire.Hello{Purpose: wire.Enquiry, Node: node} })
			cancel()
		}
		l.mu.Lock()
		if l.orphan == o {
			l.weigh(a)
		}
		if pause = enquireEvery; o.deadline.IsZero() {
			pause = resumeWithin / 2
		}
		l.mu.Unlock()
	}
}

// onEnquiry sends something on every stream, which shows up those that the peer no longer has.
func (l *link) onEnquiry() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.beatAll()
	l.expectAnswer()
}
