package link

import (
	"errors"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/core/internal/handshake"
	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/awake"
	"github.com/hetlink/hetlink/internal/logging"
	"github.com/hetlink/hetlink/internal/sys"
)

// How the dialer keeps its connections.

const (
	retryEvery = handshake.RetryEvery
	// grace is how long an attempt may take at first.
	grace = 2 * time.Second
	// ownTurn is how long a connection is dialed alone. One that is overtaken has to be dialed again.
	ownTurn = 100 * time.Millisecond
)

// reconnector is the dialer's part of a link: it adds the connections that traffic needs, and replaces those that end.
type reconnector struct {
	link      *link
	peer      target
	addr      unix.Sockaddr // that answered first
	short     lane.Bell     // there are fewer connections than it wants
	railTried chan struct{}
	firstRail sync.Once // closes that
	reserved  []uint32  // ids of connections that are being dialed
	wide      bool      // large messages have flowed
}

// widen asks for the connections that large messages need. The caller holds mu.
func (r *reconnector) widen() {
	if r.link.dialer && !r.wide {
		r.wide = true
		r.short.Ring()
	}
}

// wanted returns how many connections a path should have. Even a link for small
// messages keeps a second path, since only there can the acceptor say that the first is dead.
func (r *reconnector) wanted(p *path) int {
	l := r.link
	switch wide := r.wide && l.conns.fast == 0; {
	case p.isRail():
		return r.wantedOnRail(p)
	case wide && p.number == 0:
		return 1 + l.node.bulkConnections
	case wide:
		return (l.node.bulkConnections + len(l.paths.plain) - 1) / len(l.paths.plain)
	case p.number == 0 || len(l.conns.live) < 2:
		return 1
	}
	return 0
}

// needy returns the path to dial next, if any. The caller holds mu.
func (r *reconnector) needy() (neediest *path) {
	for _, paths := range [2][]*path{r.link.paths.plain, r.link.paths.rails} {
		for _, p := range paths {
			if !p.dialing && p.connections < r.wanted(p) && !time.Now().Before(p.due) && (neediest == nil || p.connections < neediest.connections) {
				neediest = p
			}
		}
	}
	return neediest
}

func (r *reconnector) run() {
	l := r.link
	for l.ctx.Err() == nil {
		l.mu.Lock()
		p := r.needy()
		redial, turn := r.redial, ownTurn
		if p != nil {
			if p.dialing = true; p.isRail() {
				redial = r.redialRail
			}
			if p.isRail() && p.failures == 0 && p.proven == nil { // nothing is amiss, and registering memory takes its time
				turn = grace
			}
		}
		l.mu.Unlock()
		wake, overdue := r.short, (<-chan time.Time)(nil)
		if p != nil {
			wake, overdue = make(chan struct{}), time.After(turn)
			l.node.host.Running.Go(func() {
				defer close(wake)
				redial(p)
			})
		}
		select {
		case <-wake:
		case <-overdue:
		case <-l.ctx.Done():
		}
	}
}

// dialConnection makes one attempt, and installs the connection that it gives.
func (r *reconnector) dialConnection(p *path, addr unix.Sockaddr, patience time.Duration, open lane.Opener) handshake.Attempt {
	l := r.link
	ctx, cancel := awake.WithTimeout(l.ctx, patience, handshake.ErrNoAnswer)
	defer cancel()
	var id uint32
	a := l.node.host.Connect(ctx, ctx, l.lane, addr, r.peer.class, l.key, func() wire.Hello {
		id = r.reserve()
		return wire.Hello{Purpose: wire.NewConnection, Path: p.number, Node: r.peer.node, Number: id}
	}, open)
	if a.Err == nil {
		l.conns.add(id, p.number, a.Conn, sys.IP(addr))
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	r.reserved = slices.DeleteFunc(r.reserved, func(other uint32) bool { return other == id })
	return a
}

// redial tries to add one connection to a path.
func (r *reconnector) redial(p *path) {
	l := r.link
	l.mu.Lock()
	addr, patience := p.next, grace<<min(p.failures/2, 3)
	l.mu.Unlock()
	a := r.dialConnection(p, addr, patience, handshake.AsDialer(l.lane))

	l.mu.Lock()
	p.dialing = false
	isFirstFailure := a.Err != nil && p.failures == 0 && len(l.conns.live) > 0
	if a.Err == nil {
		p.proven, p.failures, p.refusing = addr, 0, time.Time{}
		r.short.Ring()
	} else {
		r.backOff(p, a)
	}
	l.mu.Unlock()
	if isFirstFailure && l.ctx.Err() == nil && (p.number > 0 || !handshake.IsAbsent(a.Err)) {
		metrics.Fallbacks[metrics.FewerConnections].Note(a.Err)
		logging.Log.Info("going on with fewer connections", "lane", l.info.Name, "address", sys.Name(addr), "cause", a.Err)
	}
}

// reserve returns an id for a connection. One whose dial fails may be used again:
// if the acceptor has met it, it refuses the second, and both sides retire it.
func (r *reconnector) reserve() uint32 {
	l := r.link
	l.mu.Lock()
	defer l.mu.Unlock()
	id := l.conns.lastConnection + 1
	for slices.Contains(r.reserved, id) {
		id++
	}
	r.reserved = append(r.reserved, id)
	return id
}

// backOff handles a failed redial. The caller holds mu.
func (r *reconnector) backOff(p *path, a handshake.Attempt) {
	l := r.link
	if a.Addr == p.proven && handshake.IsAbsent(a.Err) && p.refusing.IsZero() {
		p.refusing = time.Now()
	}
	// If it refused while the peer lived on another path, a firewall did.
	if o := l.liveness.orphan; o != nil && a.Addr == p.proven && (p.refusing.IsZero() || o.since.Sub(p.refusing) < resumeWithin/2) {
		l.liveness.weigh(a)
	}
	switch {
	case a.Addr == p.proven && (a.Connected || handshake.IsAbsent(a.Err)):
	case a.Addr == p.proven || p.proven == nil: // the others have every second turn
		p.addrs = append(p.addrs[1:], p.addrs[0])
		p.next = p.addrs[0]
	default:
		p.next = p.proven
	}
	first, longest := retryEvery, time.Second
	switch {
	case len(l.conns.live) == 0 && a.Greeted: // the peer is there, so the next try may well pass
		longest = first
	case len(l.conns.live) == 0 && p.proven != nil:
		longest /= 4
	case len(l.conns.live) == 0:
	case errors.Is(a.Err, unix.EMFILE), p.proven == nil && p.failures >= len(p.addrs): // it may lead nowhere
		first, longest = time.Second, time.Minute
	}
	pause := min(first<<min(p.failures, 8), longest)
	if len(l.conns.live) == 0 && errors.Is(a.Err, handshake.ErrNoAnswer) { // it has waited already
		pause = 0
	}
	p.failures, p.due = p.failures+1, time.Now().Add(pause)
	if len(l.conns.live) == 0 || p.failures <= len(p.addrs) { // after that, only traffic brings it up again
		time.AfterFunc(pause, func() { r.short.Ring() })
	}
}
