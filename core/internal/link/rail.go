package link

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/hetlink/hetlink/core/internal/config"
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/lane/rdma"
	"github.com/hetlink/hetlink/core/internal/logging"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/sys"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// How a link on TCP gains rails: paths whose streams are on RDMA. While it has
// one, its TCP streams only stand by. A rail's streams end and are replayed as any others.

// railPatience covers registering memory, and the NIC's retries of a probe.
const railPatience = 10 * time.Second

// openRDMA returns nil if the lane is not to be had. That is an error only if TCP was not allowed in its place.
func openRDMA(cfg config.Config) (*rdma.Lane, error) {
	if !slices.Contains(cfg.Lanes, "rdma") {
		return nil, nil
	}
	var ln *rdma.Lane
	var err error
	switch {
	case cfg.Encrypt:
		err = errors.New("it cannot encrypt, and HETLINK_ENCRYPT is on")
	case cfg.RDMA.Off:
		err = errors.New("NCCL_IB_DISABLE is 1")
	default:
		ln, err = rdma.New(cfg.RDMA, cfg.Timeout)
	}
	log := logging.Log.Info
	switch {
	case err == nil:
		return ln, nil
	case !slices.Contains(cfg.Lanes, "tcp") && !slices.Contains(cfg.Lanes, "shm"):
		return nil, fmt.Errorf("lane rdma is the only one in HETLINK_LANES: %w", err)
	case errors.Is(err, rdma.ErrAbsent), cfg.RDMA.Off:
		log = logging.Log.Debug
	case !cfg.Encrypt:
		if metrics.Fallbacks[metrics.LaneUnavailable].Add(1); !errors.Is(err, rdma.ErrDown) { // many a server has an unused port
			log = logging.Log.Warn
		}
	}
	log("lane is unavailable; falling back", "lane", "rdma", "cause", err)
	return nil, nil
}

// RDMA returns that lane, or nil.
func (n *Node) RDMA() *rdma.Lane { return n.rdma }

// Near returns the node as seen from a device: its listeners and links prefer the nearest RDMA ports.
func (n *Node) Near(d gpu.Device) *Node {
	if g, isGPU := d.(gpu.GPU); isGPU && n.rdma != nil {
		return &Node{n.presence, n.rdma.Near(g)}
	}
	return n
}

// On is Near for the RDMA port with a name, if there is one.
func (n *Node) On(port string) *Node {
	if n.rdma == nil {
		return n
	}
	return &Node{n.presence, cmp.Or(n.rdma.Named(port), n.nics)}
}

// railLane opens the sockets of another lane in a way of its own.
type railLane struct {
	lane.Lane
	open func(*sys.Socket, wire.Key) (*rdma.Stream, error)
}

func (r railLane) Open(socket *sys.Socket, _ bool, session wire.Key) (lane.Stream, error) {
	s, err := r.open(socket, session)
	if err != nil {
		return nil, err
	}
	return s, nil
}

func (p *path) isRail() bool { return p.number >= wire.FirstRail }

// hasPath reports whether a hello's number can be one of the link's paths.
func (l *link) hasPath(number uint8) bool {
	return number < wire.MaxPaths || (l.rdma != nil && number >= wire.FirstRail && number <= wire.SpareRail)
}

func (l *link) dialsRails() bool { return l.rdma != nil && l.peer.theirs != 0 }

// awaitRail waits until the dialer's first rail has been tried.
func (l *link) awaitRail(ctx context.Context) {
	if !l.dialsRails() {
		return
	}
	select {
	case <-l.railTried:
	case <-l.ctx.Done():
	case <-ctx.Done():
	}
}

// wantedOnRail is wanted for a rail. The caller holds mu.
func (l *link) wantedOnRail(p *path) int {
	strict, index := l.rails[:rdma.Rails(l.peer.own, l.peer.theirs)], int(p.number-wire.FirstRail)
	hopeful := func(p *path) bool { return p.streams > 0 || p.failures == 0 }
	switch {
	case l.card == nil: // until then the acceptor may not know the link
		return 0
	case l.fast == len(l.live): // a rail's streams start on a route that is known to work
		return 0
	case p.number == wire.SpareRail && slices.ContainsFunc(strict, hopeful):
		return 0
	case p.number == wire.SpareRail && l.wide:
		return 1 + l.node.bulkStreams
	case p.number == wire.SpareRail:
		return 1
	case index >= len(strict):
		return 0
	case l.wide && index == 0:
		return 1 + max(l.node.bulkStreams/len(strict), 1)
	case l.wide: // two, so that it still has one for large chunks if it takes the lead
		return max(l.node.bulkStreams/len(strict), 2)
	case slices.ContainsFunc(strict[:index], hopeful):
		return 0
	}
	return 1
}

// redialRail tries to add one stream to a rail.
func (l *link) redialRail(p *path) {
	l.mu.Lock()
	route, turn := l.route, p.turn
	if l.fast < len(l.live) && l.live[l.fast].path.proven != nil {
		route = l.live[l.fast].path.proven
	}
	l.mu.Unlock()
	var a attempt
	var plan rdma.Plan
	if plan, a.err = l.node.rdma.Plan(l.peer.own, l.peer.theirs, int(p.number-wire.FirstRail), turn, l.peer.class); a.err == nil {
		a = l.dialStream(p, route, railPatience, railLane{l.lane, func(socket *sys.Socket, session wire.Key) (*rdma.Stream, error) {
			return l.rdma.Dial(socket, session, plan)
		}})
	}

	l.mu.Lock()
	defer l.mu.Unlock()
	if p.dialing = false; a.err == nil {
		p.proven, p.failures = route, 0
		l.dismissSpare(p)
	} else {
		l.backOffRail(p, a)
	}
	select {
	case <-l.railTried:
	default:
		close(l.railTried)
	}
	signal(l.short)
}

var errDismissed = errors.New("a nearer rail is back")

func (l *link) dismissSpare(back *path) {
	if back.number == wire.SpareRail {
		return
	}
	l.rails[wire.MaxRails].turn = 0
	for _, s := range l.live {
		if s.path.number == wire.SpareRail {
			s.lose(errDismissed)
		}
	}
}

// eagerTries of a rail follow each other quickly. After that, only traffic brings it up again.
const eagerTries = 4

func (l *link) backOffRail(p *path, a attempt) {
	isTCPs := !a.greeted && a.route != nil
	if a.greeted && (p.proven == nil || p.number == wire.SpareRail || p.failures >= 2*eagerTries) {
		p.turn++
	}
	longest := time.Minute // it may lead nowhere
	if p.proven != nil {
		longest = 2 * time.Second
	}
	pause := min(retryEvery<<min(p.failures, 11), longest)
	if p.failures, p.due = p.failures+1, time.Now().Add(pause); p.failures <= eagerTries {
		time.AfterFunc(pause, func() { signal(l.short) })
	}
	if !isTCPs && !mayPass(a.err) && l.ctx.Err() == nil {
		l.reportRail(p, a.err)
	}
}

var unproven sync.Once

// reportRail says once for each outage that a rail is down. The caller holds mu.
func (l *link) reportRail(p *path, cause error) {
	if p.stalled {
		return
	}
	p.stalled = true
	log, count := logging.Log.Warn, &metrics.RDMA.Failovers
	if l.dialer && p.proven == nil { // which will be so with every peer
		log, count = logging.Log.Info, &metrics.Fallbacks[metrics.NoRail]
		unproven.Do(func() { log = logging.Log.Warn })
	}
	count.Add(1)
	// Not under the lock, since standard error may block.
	go log("a rail does not work; going on with any others or with tcp, and trying it again", "lane", "rdma", "peer", l.name, "cause", cause)
}

// leaveRail draws the conclusions from the end of a rail's stream. The caller holds mu.
func (s *stream) leaveRail(cause error) {
	if l := s.link; errors.Is(cause, rdma.ErrUnanswered) && l.ctx.Err() == nil {
		l.reportRail(s.path, cause)
		for _, other := range l.live {
			if other.path == s.path { // each would take as long to find out
				other.lose(errStalled)
			}
		}
	}
}

// current describes the lane that carries the link's traffic now.
func (l *link) current() *lane.Info {
	if lead := l.lead.Load(); lead != nil {
		return lead.info
	}
	return &l.info
}
