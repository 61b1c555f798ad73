package link

import (
	"context"
	"errors"
	"net/netip"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/core/internal/handshake"
	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/fault"
	"github.com/hetlink/hetlink/internal/fifo"
)

// ErrLost is in the error of every channel whose peer vanished without a goodbye.
var ErrLost = errors.New("lost")

var errUnused = errors.New("the link has no channels left")

// link is all that a process has with one peer. Its parts each own a concern, and share its lock,
// because one frame may touch several of them. Whatever is not atomic or fixed at the start is under that lock.
type link struct {
	node   *presence
	lane   lane.Dialable
	info   lane.Info
	fabric lane.Peer // nil unless the link may have rails
	key    wire.Key
	name   string // the peer's, for messages
	dialer bool
	ctx    context.Context // ends with the link; its cause is the sticky error
	cancel context.CancelCauseFunc

	mu        sync.Mutex
	then      fifo.Queue[func()] // of the requests that have completed under it
	conns     connections
	paths     pathSet
	channels  channelTable
	frames    frames
	striper   striper
	trials    trials
	cache     cache // with its own lock
	poller    poller
	liveness  liveness
	reconnect reconnector // the dialer's only
}

func (n *presence) newLink(ln lane.Dialable, g handshake.Greeting) *link {
	l := &link{node: n, name: g.PeerName, lane: ln, info: ln.Info(), key: g.LinkKey()}
	if n.fabric != nil && g.Features&wire.FeatureRDMA != 0 && !l.info.Local {
		l.fabric = n.fabric.NewPeer()
	}
	l.conns = connections{link: l, byID: map[uint32]*connection{}}
	l.channels = channelTable{link: l, byID: map[uint32]*Channel{}}
	l.reconnect = reconnector{link: l, short: lane.NewBell(), railTried: make(chan struct{})}
	// Beat for the less patient side, but not as fast as it may ask.
	l.liveness = liveness{link: l, beat: max(min(n.host.Timeout, g.PeerTimeout)/beatsPerTimeout, 10*time.Millisecond)}
	l.paths.link, l.striper.link, l.poller.link, l.trials.wish = l, l, l, n.pack
	return l
}

func (l *link) start(first lane.Conn, origin netip.Addr) {
	l.mu.Lock()
	l.ctx, l.cancel = context.WithCancelCause(l.node.host.Context)
	l.conns.lastConnection = 1
	l.poller.reminder = time.AfterFunc(pollerGrace, l.poller.remind)
	l.liveness.checker, l.liveness.checking = time.AfterFunc(l.liveness.checkEvery(), l.liveness.check), true
	l.conns.install(1, 0, first, origin)
	l.paths.plain[0].addrs, l.paths.plain[0].next, l.paths.plain[0].proven = []unix.Sockaddr{l.reconnect.addr}, l.reconnect.addr, l.reconnect.addr
	if l.reconnect.dialsRails() {
		l.paths.at(wire.SpareRail) // and those before it
	}
	l.frames.control(wire.Header{Kind: wire.Greet}, l.node.host.Card(), nil)
	l.unlock()
	l.node.host.Running.Go(l.liveness.watch)
	if l.dialer {
		l.node.host.Running.Go(l.reconnect.run)
	}
}

// unlock releases mu and sends what was queued under it, on this thread if it can.
func (l *link) unlock() {
	l.runThens()
	pending := l.frames.urgent.Len() > 0
	l.mu.Unlock()
	if primary := l.conns.primary.Load(); pending && primary != nil {
		primary.push()
	}
}

// runThens is for a caller that is about to release mu, and gives it up meanwhile.
func (l *link) runThens() {
	for l.then.Len() > 0 {
		then := l.then.Pop()
		l.mu.Unlock()
		then()
		l.mu.Lock()
	}
}

// lost ends the link because of something that the peer did or failed to do.
func (l *link) lost(cause error) {
	name := l.info.Name
	if l.conns.railed.Load() {
		name = l.node.fabric.Info().Name
	}
	l.cancel(fault.Remote.Errorf("%w on lane %s: %w", ErrLost, name, cause))
}

func (l *link) dismantle() {
	l.node.forget(l)
	l.cache.close()
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.liveness.checker.Stop(); len(l.channels.byID) > 0 && errors.Is(context.Cause(l.ctx), ErrLost) {
		metrics.Lost.Add(1)
	}
	for _, c := range l.channels.byID {
		c.end(context.Cause(l.ctx), nil)
	}
	l.frames.urgent = fifo.Queue[*frame]{} // or a last write would close them as if all were well
	for _, s := range l.conns.live {
		s.lose(context.Cause(l.ctx))
	}
}
