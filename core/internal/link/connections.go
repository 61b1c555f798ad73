package link

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"sync/atomic"

	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// connections holds a link's connections, and gives each its role.
type connections struct {
	link           *link
	byID           map[uint32]*connection     // the live ones, and lost ones not yet replayed
	live           []*connection              // by path and id, rails first
	primary        atomic.Pointer[connection] // the first of those
	fast           int                        // how many of them are on rails
	railed         atomic.Bool                // some have been
	lastConnection uint32
}

// current describes the lane that carries the link's traffic now.
func (cs *connections) current() *lane.Info {
	if primary := cs.primary.Load(); primary != nil {
		return primary.info
	}
	return &cs.link.info
}

func (cs *connections) isOnRail() bool {
	primary := cs.primary.Load()
	return primary != nil && primary.rail != nil
}

// install puts a connection to work. The caller holds mu.
func (cs *connections) install(id uint32, number uint8, conn lane.Conn, origin netip.Addr) {
	l := cs.link
	p := l.paths.at(number)
	s := &connection{link: l, id: id, path: p, conn: conn, origin: origin, info: &l.info, work: lane.NewBell(), handback: lane.NewBell(), idle: true, owesBeat: true}
	s.lender, _ = conn.(lane.Lender)
	s.remote, _ = conn.(lane.Remote)
	if s.rail, _ = conn.(lane.Placer); s.rail != nil {
		info := l.node.fabric.Info()
		s.info = &info
		cs.railed.Store(true)
	}
	if p.connections, p.stalled = p.connections+1, false; p.broken > 0 {
		p.broken--
		metrics.Reconnects.Add(1)
	}
	cs.byID[id], cs.live, l.liveness.orphan = s, append(cs.live, s), nil
	// Both sides thus choose the same primary, and give it back to the best path.
	slices.SortStableFunc(cs.live, func(a, b *connection) int { return cmp.Compare(a.path.rank(), b.path.rank()) })
	cs.regroup()
	if s.rail != nil && p.connections == 1 {
		l.advertiseAgain()
	}
	l.node.host.Running.Go(s.reader)
	l.node.host.Running.Go(s.writer)
}

// regroup lets every writer find its role after the live connections changed.
func (cs *connections) regroup() {
	l := cs.link
	var primary *connection
	cs.fast = 0
	for _, s := range slices.Backward(cs.live) {
		primary, s.owesAck, s.bulky = s, true, false // the last one may have gone down with the old primary
		if s.work.Ring(); s.rail != nil {
			cs.fast++
		}
	}
	cs.primary.Store(primary)
	// Large chunks keep to the best lane, and off the primary unless it is alone there.
	best := cs.live[:cmp.Or(cs.fast, len(cs.live))]
	others := slices.Clone(best[min(1, len(best)):])
	if l.striper.bulky = others; len(others) == 0 {
		l.striper.bulky = slices.Clone(best)
	}
	l.striper.carriers = l.striper.carriers[:0]
	for _, s := range l.striper.bulky {
		s.bulky, l.striper.carriers = true, append(l.striper.carriers, s.path)
	}
	l.striper.carriers = slices.Compact(l.striper.carriers)
	l.poller.others.Store(&others)
}

// add installs a further connection, or drops it if its id has been given up. The dialer then comes again.
func (cs *connections) add(id uint32, number uint8, conn lane.Conn, origin netip.Addr) {
	l := cs.link
	l.mu.Lock()
	defer l.unlock()
	refused := l.ctx == nil || l.ctx.Err() != nil || id <= cs.lastConnection || len(cs.live) >= maxConnections || !l.paths.has(number)
	if refused || cs.skip(id-1) != nil {
		drop(conn)
		return
	}
	cs.lastConnection = id
	cs.install(id, number, conn, origin)
}

// skip gives up the ids through last. The peer may have used them.
func (cs *connections) skip(last uint32) error {
	if last > cs.lastConnection && last-cs.lastConnection > maxSkipped {
		return fmt.Errorf("connection %d cannot follow connection %d", last, cs.lastConnection)
	}
	for cs.lastConnection < last {
		cs.lastConnection++
		cs.link.frames.control(wire.Header{Kind: wire.Retire, Channel: cs.lastConnection}, nil, nil)
	}
	return nil
}

// onRetire handles the peer's Retire. The caller holds mu.
func (cs *connections) onRetire(id uint32, peerHas uint64) error {
	s := cs.byID[id]
	if s == nil {
		return cs.skip(id)
	}
	if peerHas < s.peerHas || peerHas > s.sent {
		return fmt.Errorf("connection %d retired after %d of %d frames", id, peerHas, s.sent)
	}
	s.peerHas, s.retired = peerHas, true
	s.lose(errRetired)
	s.replay()
	return nil
}
