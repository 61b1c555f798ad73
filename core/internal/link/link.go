package link

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/core/internal/fault"
	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/lane/rdma"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/fifo"
)

// beatsPerTimeout heartbeats must go missing before a peer counts as lost.
const beatsPerTimeout = 16

// ErrLost is in the error of every channel whose peer vanished without a goodbye.
var ErrLost = errors.New("lost")

var errUnused = errors.New("the link has no channels left")

type link struct {
	node   *Node
	lane   lane.Lane
	info   lane.Info
	rdma   *rdma.Peer // nil unless the link may have rails
	key    wire.Key
	beat   time.Duration
	dialer bool
	name   string        // the peer's, for messages
	peer   target        // the dialer's only
	route  unix.Sockaddr // the dialer's first

	caller    atomic.Uint64 // the peer's node, once its card has come
	anonymous bool          // it dialed a port of ListenAt's, which will not last

	ctx    context.Context // ends with the link; its cause is the sticky error
	cancel context.CancelCauseFunc

	lead      atomic.Pointer[stream]
	polled    atomic.Bool               // a caller is reading the lead itself
	due       atomic.Bool               // and would find something to send
	others    atomic.Pointer[[]*stream] // the streams that such a caller may read too
	short     chan struct{}             // the dialer has fewer streams than it wants
	railTried chan struct{}
	railed    atomic.Bool // it has had a rail

	mu           sync.Mutex
	streams      map[uint32]*stream // the live ones, and lost ones not yet replayed
	live         []*stream          // by path and id, rails first; the first is the lead
	fast         int                // how many of them are on rails
	bulky        []*stream          // those for large chunks
	lastStream   uint32
	reserved     []uint32 // ids of streams that are being dialed
	wide         bool     // large messages have flowed
	card         wire.Card
	paths, rails []*path
	carriers     []*path     // those with streams for large chunks
	hungUp       time.Time   // when the peer last closed a stream
	origin       netip.Addr  // the peer's end of the stream that best shows where it is
	orphan       *orphan     // while there is no stream
	checker      *time.Timer // runs check
	checking     bool
	heard        bool        // on a stream that has stopped since the last heartbeat
	wrote        bool        // since the last check
	turn         int         // where the search for an idle stream starts
	assisted     int         // the stream that a poller last wrote to
	reminder     *time.Timer // runs remind
	reminding    bool
	channels     map[uint32]*Channel
	lastChannel  uint32
	closing      int                  // Close frames that the peer has yet to acknowledge
	urgent       fifo.Queue[*frame]   // for the lead
	bulk         fifo.Queue[*Channel] // channels with a large message to cut, in turn
	spare        fifo.Queue[*frame]
	pace
}

func (n *Node) newLink(ln lane.Lane, g greeting) *link {
	var fast *rdma.Peer
	if n.rdma != nil && g.features&wire.FeatureRDMA != 0 && !ln.Info().Local {
		fast = n.rdma.NewPeer()
	}
	return &link{
		rdma: fast, railTried: make(chan struct{}),
		node: n, name: g.peerName, lane: ln, info: ln.Info(), key: g.key.LinkKey(g.transcript),
		// Beat for the less patient side, but not as fast as it may ask.
		beat:    max(min(n.timeout, g.peerTimeout)/beatsPerTimeout, 10*time.Millisecond),
		short:   make(chan struct{}, 1),
		streams: map[uint32]*stream{}, channels: map[uint32]*Channel{},
	}
}

func (l *link) start(first connection) {
	l.mu.Lock()
	l.ctx, l.cancel = context.WithCancelCause(l.node.ctx)
	l.lastStream = 1
	l.reminder = time.AfterFunc(pollerGrace, l.remind)
	l.checker, l.checking = time.AfterFunc(l.checkEvery(), l.check), true
	l.install(1, 0, first)
	l.paths[0].routes, l.paths[0].next, l.paths[0].proven = []unix.Sockaddr{l.route}, l.route, l.route
	if l.dialsRails() {
		l.path(wire.SpareRail) // and those before it
	}
	l.control(wire.Header{Kind: wire.Greet}, l.node.self.Load().card, nil)
	l.unlock()
	l.node.running.Go(l.watch)
	if l.dialer {
		l.node.running.Go(l.mend)
	}
}

// unlock releases mu and sends what was queued under it, on this thread if it can.
func (l *link) unlock() {
	pending := l.urgent.Len() > 0
	l.mu.Unlock()
	if lead := l.lead.Load(); pending && lead != nil {
		lead.push()
	}
}

// lost ends the link because of something that the peer did or failed to do.
func (l *link) lost(cause error) {
	name := l.info.Name
	if l.railed.Load() {
		name = rdma.Info.Name
	}
	l.cancel(fault.Remote.Errorf("%w on lane %s: %w", ErrLost, name, cause))
}

// watch beats the heart until the link ends, and then takes it apart. Silence
// is counted in beats, so a process that was itself stopped accuses nobody.
func (l *link) watch() {
	ticker := time.NewTicker(l.beat)
	defer ticker.Stop()
	for silence := time.Duration(0); ; {
		select {
		case <-l.ctx.Done():
			l.dismantle()
			return
		case <-ticker.C:
		}
		if silence += l.beat; l.heartbeat(silence) {
			silence = 0
		}
		if silence > l.node.timeout+l.beat { // an outage may begin a beat after the last word, and its end take a beat to notice
			l.lost(l.silence())
		}
	}
}

func (l *link) silence() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	err := fmt.Errorf("silent for %v (HETLINK_TIMEOUT)", l.node.timeout)
	if o := l.orphan; o != nil && o.trouble != nil {
		return fmt.Errorf("%w; reconnecting: %s", err, o.trouble.Error())
	}
	return err
}

func (l *link) beatAll() {
	for _, s := range l.live {
		s.owesBeat = true
		signal(s.work)
	}
}

// heartbeat sends one on every stream, and reports whether anything has come
// since the last. A stream that alone is silent for half the time-out has lost
// its path. If all are, the peer may be stopped, but new ones are tried anyway:
// it may still hear this side, and so see no fault.
func (l *link) heartbeat(silence time.Duration) (heard bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.beatAll()
	half := l.node.timeout / 2
	heard, l.heard = l.heard, false
	for _, s := range l.live {
		if s.silence += l.beat; s.heard.Swap(false) {
			s.silence, heard = 0, true
		}
	}
	afresh := !heard && !l.info.Local && silence >= half && silence < half+l.beat
	for _, s := range l.live {
		if !heard {
			s.silence = 0 // its streams will wake one by one
			l.expectAnswer()
		}
		if afresh || s.silence >= half {
			s.lose(errSilent)
		}
	}
	return heard
}

func (l *link) dismantle() {
	l.node.forget(l)
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.checker.Stop(); len(l.channels) > 0 && errors.Is(context.Cause(l.ctx), ErrLost) {
		metrics.Lost.Add(1)
	}
	for _, c := range slices.Collect(maps.Values(l.channels)) {
		c.end(context.Cause(l.ctx), nil)
	}
	l.urgent = fifo.Queue[*frame]{} // or a last write would close them as if all were well
	for _, s := range l.live {
		s.lose(context.Cause(l.ctx))
	}
}
