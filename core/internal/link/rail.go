package link

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/hetlink/hetlink/core/internal/handshake"
	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/logging"
)

// How a link on TCP gains rails: paths whose connections are on RDMA. While it has
// one, its TCP connections only stand by. A rail's connections end and are replayed as any others.

// railPatience covers registering memory, and the probe.
const railPatience = 10 * time.Second

func (p *path) isRail() bool { return p.number >= wire.FirstRail }

// has reports whether a hello's number can be one of the link's paths.
func (ps *pathSet) has(number uint8) bool {
	return number < wire.MaxPaths || (ps.link.fabric != nil && number >= wire.FirstRail && number <= wire.SpareRail)
}

func (r *reconnector) dialsRails() bool { return r.link.fabric != nil && r.peer.theirs != 0 }

// awaitRail waits until the dialer's first rail has been tried.
func (r *reconnector) awaitRail(ctx context.Context) {
	if !r.dialsRails() {
		return
	}
	select {
	case <-r.railTried:
	case <-r.link.ctx.Done():
	case <-ctx.Done():
	}
}

// wantedOnRail is wanted for a rail. The caller holds mu.
func (r *reconnector) wantedOnRail(p *path) int {
	l := r.link
	strict, index := l.paths.rails[:wire.Rails(r.peer.own, r.peer.theirs)], int(p.number-wire.FirstRail)
	hopeful := func(p *path) bool { return p.connections > 0 || p.failures == 0 }
	switch asked := l.node.fabric.Pairs(); {
	case l.paths.card == nil: // until then the acceptor may not know the link
		return 0
	case l.conns.fast == len(l.conns.live): // a rail's connections start on an address that is known to work
		return 0
	case p.number == wire.SpareRail && slices.ContainsFunc(strict, hopeful):
		return 0
	case p.number == wire.SpareRail && r.wide:
		return 1 + cmp.Or(asked, l.node.bulkConnections)
	case p.number == wire.SpareRail:
		return 1
	case index >= len(strict):
		return 0
	case r.wide && index == 0:
		return 1 + cmp.Or(asked, l.node.bulkConnections/len(strict), 1)
	case r.wide: // two, so that it still has one for large chunks if it takes the primary
		return cmp.Or(asked, max(l.node.bulkConnections/len(strict), 2))
	case slices.ContainsFunc(strict[:index], hopeful):
		return 0
	}
	return 1
}

// redialRail tries to add one connection to a rail.
func (r *reconnector) redialRail(p *path) {
	l := r.link
	l.mu.Lock()
	addr, turn := r.addr, p.turn
	if l.conns.fast < len(l.conns.live) && l.conns.live[l.conns.fast].path.proven != nil {
		addr = l.conns.live[l.conns.fast].path.proven
	}
	l.mu.Unlock()
	var a handshake.Attempt
	var open lane.Opener
	if open, a.Err = l.fabric.ChoosePorts(r.peer.own, r.peer.theirs, int(p.number-wire.FirstRail), turn, r.peer.class); a.Err == nil {
		a = r.dialConnection(p, addr, railPatience, open)
	}

	l.mu.Lock()
	defer l.mu.Unlock()
	if p.dialing = false; a.Err == nil {
		p.proven, p.failures = addr, 0
		r.dismissSpare(p)
	} else {
		r.backOffRail(p, a)
	}
	r.firstRail.Do(func() { close(r.railTried) })
	r.short.Ring()
}

var errDismissed = errors.New("a nearer rail is back")

func (r *reconnector) dismissSpare(back *path) {
	if back.number == wire.SpareRail {
		return
	}
	r.link.paths.rails[wire.MaxRails].turn = 0
	for _, s := range r.link.conns.live {
		if s.path.number == wire.SpareRail {
			s.lose(errDismissed)
		}
	}
}

// eagerTries of a rail follow each other quickly. After that, only traffic brings it up again.
const eagerTries = 4

func (r *reconnector) backOffRail(p *path, a handshake.Attempt) {
	isTCPs := !a.Greeted && a.Addr != nil
	if a.Greeted && (p.proven == nil || p.number == wire.SpareRail || p.failures >= 2*eagerTries) {
		p.turn++
	}
	longest := time.Minute // it may lead nowhere
	if p.proven != nil {
		longest = 2 * time.Second
	}
	pause := min(retryEvery<<min(p.failures, 11), longest)
	if p.failures, p.due = p.failures+1, time.Now().Add(pause); p.failures <= eagerTries {
		time.AfterFunc(pause, func() { r.short.Ring() })
	}
	if !isTCPs && !handshake.MayPass(a.Err) && r.link.ctx.Err() == nil {
		r.link.reportRail(p, a.Err)
	}
}

var unproven sync.Once

// reportRail says once for each outage that a rail is down. The caller holds mu.
func (l *link) reportRail(p *path, cause error) {
	if p.stalled {
		return
	}
	p.stalled = true
	log := logging.Log.Warn
	if l.dialer && p.proven == nil { // which will be so with every peer
		log = logging.Log.Info
		unproven.Do(func() { log = logging.Log.Warn })
		metrics.Fallbacks[metrics.NoRail].Note(cause)
	} else {
		l.node.fabric.Info().Traffic.Failovers.Add(1)
	}
	// Not under the lock, since standard error may block.
	go log("a rail does not work; going on with any others or with tcp, and trying it again", "lane", l.node.fabric.Info().Name, "peer", l.name, "cause", cause)
}

// leaveRail draws the conclusions from the end of a rail's connection. The caller holds mu.
func (s *connection) leaveRail(cause error) {
	if l := s.link; (s.rail.IsUnanswered(cause) || errors.Is(cause, errSilent)) && l.ctx.Err() == nil {
		l.reportRail(s.path, cause)
		for _, other := range l.conns.live {
			if other.path == s.path { // each would take as long to find out
				other.lose(errStalled)
			}
		}
	}
}
