package link

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/core/internal/handshake"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/awake"
)

// How a link without a connection tells a dead peer from a dead network. It needs
// a sign of death, and otherwise waits for the time-out. There are two:
//
//	the peer hung up      as its kernel does when it exits; hetlink itself resets a connection
//	its port is closed    the dialer sees that as it redials, and the acceptor enquires
//
// The peer then has resumeWithin to come back, or to show that it lives.

const (
	resumeWithin = time.Second
	enquireEvery = 100 * time.Millisecond
)

var errGivenUp = errors.New("the peer has given up the link")

// orphan is the state of a link from when it loses its last connection.
type orphan struct {
	since    time.Time
	cause    error
	trouble  error     // why the last attempt to reach the peer failed
	deadline time.Time // zero without a sign of death
}

// becomeOrphan follows the loss of the last connection. The caller holds mu.
func (lv *liveness) becomeOrphan(cause error) {
	l := lv.link
	o := &orphan{since: time.Now(), cause: cause}
	// A kernel resets the sockets of a killed process that had bytes unread. Nobody can ask after one behind a NAT.
	addr, _ := lv.wayBack()
	if time.Since(lv.hungUp) < resumeWithin || (!l.dialer && addr == nil && (errors.Is(cause, unix.ECONNRESET) || errors.Is(cause, unix.EPIPE))) {
		o.deadline = time.Now().Add(resumeWithin)
	}
	lv.orphan = o
	for _, p := range l.paths.plain {
		p.due = time.Time{}
	}
	if !l.dialer {
		l.node.host.Running.Go(func() { lv.enquire(o) })
	}
}

// weigh draws its conclusion from an attempt to reach the peer that gave an orphan no connection. The caller holds mu.
func (lv *liveness) weigh(a handshake.Attempt) {
	l, o := lv.link, lv.orphan
	switch o.trouble = a.Err; {
	case errors.Is(a.Err, ErrNotListening):
		l.lost(errGivenUp)
	case handshake.IsAbsent(a.Err) && l.dialer && time.Since(lv.hungUp) < resumeWithin:
		l.lost(errors.New("connection closed, and the process no longer listens"))
	case handshake.IsAbsent(a.Err) && o.deadline.IsZero():
		o.deadline = time.Now().Add(resumeWithin)
	case a.Greeted, a.Connected && errors.Is(a.Err, handshake.ErrNoAnswer): // a stopped process's kernel still accepts
		o.deadline = time.Time{}
	case !o.deadline.IsZero() && time.Now().After(o.deadline):
		l.lost(fmt.Errorf("connection closed (%w), and the process did not come back", o.cause))
	}
}

// onProof notes that the peer has passed a handshake, and so lives, whatever becomes of that connection.
func (lv *liveness) onProof() {
	lv.link.mu.Lock()
	defer lv.link.mu.Unlock()
	if lv.orphan != nil {
		lv.orphan.deadline = time.Time{}
	}
}

// wayBack returns where the dialer listens, unless a NAT may hide it. The caller holds mu.
func (lv *liveness) wayBack() (addr unix.Sockaddr, node uint64) {
	l := lv.link
	for _, a := range l.paths.card {
		if l.info.Local || slices.Contains(a.IPs, lv.origin) {
			a.IPs, a.Mapped = []netip.Addr{lv.origin}, netip.AddrPort{}
		} else {
			a.IPs = nil
		}
		if addrs := l.lane.Addrs(a); len(addrs) > 0 && (addr == nil || a.IPs != nil) {
			addr, node = addrs[0], a.Node
		}
	}
	return addr, node
}

// enquire asks after the dialer for as long as it stays away.
func (lv *liveness) enquire(o *orphan) {
	l := lv.link
	for pause := enquireEvery; ; {
		select {
		case <-l.ctx.Done():
			return
		case <-time.After(pause):
		}
		l.mu.Lock()
		addr, node := lv.wayBack()
		isOver, isUnused := lv.orphan != o, len(l.channels.byID) == 0 && !o.deadline.IsZero() // that is how a link ends well
		l.mu.Unlock()
		if isOver {
			return
		}
		var a handshake.Attempt
		if addr != nil && !isUnused {
			ctx, cancel := awake.WithTimeout(l.ctx, grace, handshake.ErrNoAnswer)
			a = l.node.host.Connect(ctx, ctx, l.lane, addr, 0, l.key, func() wire.Hello { return wire.Hello{Purpose: wire.Enquiry, Node: node} }, nil)
			cancel()
		}
		l.mu.Lock()
		if lv.orphan == o {
			lv.weigh(a)
		}
		if pause = enquireEvery; o.deadline.IsZero() {
			pause = resumeWithin / 2
		}
		l.mu.Unlock()
	}
}

// onEnquiry sends something on every connection, which shows up those that the peer no longer has.
func (lv *liveness) onEnquiry() {
	lv.link.mu.Lock()
	defer lv.link.mu.Unlock()
	lv.beatAll()
	lv.expectAnswer()
}
