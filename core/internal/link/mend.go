package link

import (
	"errors"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/logging"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/sys"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/awake"
)

// How the dialer keeps its streams.

const (
	retryEvery = 50 * time.Millisecond
	// ownTurn is how long a stream is dialed alone. One that is overtaken has to be dialed again.
	ownTurn = 100 * time.Millisecond
)

// widen asks for the streams that large messages need. The caller holds mu.
func (l *link) widen() {
	if l.dialer && !l.wide {
		l.wide = true
		signal(l.short)
	}
}

// wanted returns how many streams a path should have. Even a link for small
// messages keeps a second path, since only there can the acceptor say that the first is dead.
func (l *link) wanted(p *path) int {
	switch wide := l.wide && l.fast == 0; {
	case p.isRail():
		return l.wantedOnRail(p)
	case wide && p.number == 0:
		return 1 + l.node.bulkStreams
	case wide:
		return (l.node.bulkStreams + len(l.paths) - 1) / len(l.paths)
	case p.number == 0 || len(l.live) < 2:
		return 1
	}
	return 0
}

// needy returns the path to dial next, if any. The caller holds mu.
func (l *link) needy() (neediest *path) {
	for _, paths := range [2][]*path{l.paths, l.rails} {
		for _, p := range paths {
			if !p.dialing && p.streams < l.wanted(p) && !time.Now().Before(p.due) && (neediest == nil || p.streams < neediest.streams) {
				neediest = p
			}
		}
	}
	return neediest
}

func (l *link) mend() {
	for l.ctx.Err() == nil {
		l.mu.Lock()
		p := l.needy()
		redial, turn := l.redial, ownTurn
		if p != nil {
			if p.dialing = true; p.isRail() {
				redial = l.redialRail
			}
			if p.isRail() && p.failures == 0 && p.proven == nil { // nothing is amiss, and registering memory takes its time
				turn = grace
			}
		}
		l.mu.Unlock()
		wake, overdue := l.short, (<-chan time.Time)(nil)
		if p != nil {
			wake, overdue = make(chan struct{}), time.After(turn)
			l.node.running.Go(func() {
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

// dialStream makes one attempt, and installs the stream that it gives.
func (l *link) dialStream(p *path, route unix.Sockaddr, patience time.Duration, ln lane.Lane) attempt {
	ctx, cancel := awake.WithTimeout(l.ctx, patience, errNoAnswer)
	defer cancel()
	var id uint32
	a := l.node.connect(ctx, ctx, ln, route, l.peer.class, l.key, func() wire.Hello {
		id = l.reserve()
		return wire.Hello{Purpose: wire.NewStream, Path: p.number, Node: l.peer.node, Number: id}
	})
	if a.err == nil {
		_ = l.addStream(id, p.number, a.connection) // or else it is dialed again
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.reserved = slices.DeleteFunc(l.reserved, func(other uint32) bool { return other == id })
	return a
}

// redial tries to add one stream to a path.
func (l *link) redial(p *path) {
	l.mu.Lock()
	route, patience := p.next, grace<<min(p.failures/2, 3)
	l.mu.Unlock()
	a := l.dialStream(p, route, patience, l.lane)

	l.mu.Lock()
	p.dialing = false
	isFirstFailure := a.err != nil && p.failures == 0 && len(l.live) > 0
	if a.err == nil {
		p.proven, p.failures, p.refusing = route, 0, time.Time{}
		signal(l.short)
	} else {
		l.backOff(p, a)
	}
	l.mu.Unlock()
	if isFirstFailure && l.ctx.Err() == nil && (p.number > 0 || !isAbsent(a.err)) {
		metrics.Fallbacks[metrics.FewerStreams].Add(1)
		logging.Log.Info("going on with fewer streams", "lane", l.info.Name, "address", sys.Name(route), "cause", a.err)
	}
}

// reserve returns an id for a stream. One whose dial fails may be used again:
// if the acceptor has met it, it refuses the second, and both sides retire it.
func (l *link) reserve() uint32 {
	l.mu.Lock()
	defer l.mu.Unlock()
	id := l.lastStream + 1
	for slices.Contains(l.reserved, id) {
		id++
	}
	l.reserved = append(l.reserved, id)
	return id
}

// backOff handles a failed redial. The caller holds mu.
func (l *link) backOff(p *path, a attempt) {
	if a.route == p.proven && isAbsent(a.err) && p.refusing.IsZero() {
		p.refusing = time.Now()
	}
	// If it refused while the peer lived on another path, a firewall did.
	if o := l.orphan; o != nil && a.route == p.proven && (p.refusing.IsZero() || o.since.Sub(p.refusing) < resumeWithin/2) {
		l.weigh(a)
	}
	switch {
	case a.route == p.proven && (a.connected || isAbsent(a.err)):
	case a.route == p.proven || p.proven == nil: // the others have every second turn
		p.routes = append(p.routes[1:], p.routes[0])
		p.next = p.routes[0]
	default:
		p.next = p.proven
	}
	first, longest := retryEvery, time.Second
	switch {
	case len(l.live) == 0 && a.greeted: // the peer is there, so the next try may well pass
		longest = first
	case len(l.live) == 0 && p.proven != nil:
		longest /= 4
	case len(l.live) == 0:
	case errors.Is(a.err, unix.EMFILE), p.proven == nil && p.failures >= len(p.routes): // it may lead nowhere
		first, longest = time.Second, time.Minute
	}
	pause := min(first<<min(p.failures, 8), longest)
	if len(l.live) == 0 && errors.Is(a.err, errNoAnswer) { // it has waited already
		pause = 0
	}
	p.failures, p.due = p.failures+1, time.Now().Add(pause)
	if len(l.live) == 0 || p.failures <= len(p.routes) { // after that, only traffic brings it up again
		time.AfterFunc(pause, func() { signal(l.short) })
	}
}

var errNoAnswer = errors.New("no answer")
