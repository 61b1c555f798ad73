package link

import (
	"errors"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/fifo"
	"github.com/hetlink/hetlink/internal/logging"
)

const (
	lastBatches    = 1024 // read from a dead connection, which is more than any socket holds
	maxConnections = 64   // live on one link
	maxSkipped     = 1024 // connection ids in a row that never came to be
)

var (
	errRetired = errors.New("the peer retired the connection")
	errSilent  = errors.New("the connection went silent")
	errRevoked = errors.New("the connection was reset with a chunk in flight")
)

// drop closes a connection of a link that goes on.
func drop(conn lane.Conn) {
	if remote, ok := conn.(lane.Remote); ok {
		remote.Reset()
	}
	conn.Close()
}

// connection is one of a link's connections.
//
//	live --lose--> dead --reader and writer let go--> stopped, Retire sent
//	stopped + the peer's Retire --> the frames it lacks go again; forgotten
//
// Each side's Retire says how many frames it got before its reader stopped, so
// no frame is lost, repeated, or written into a buffer by two readers.
type connection struct {
	link     *link
	id       uint32
	path     *path
	conn     lane.Conn
	origin   netip.Addr  // the peer's end
	lender   lane.Lender // conn, if it is one
	remote   lane.Remote // likewise
	rail     lane.Placer // likewise
	info     *lane.Info
	work     lane.Bell   // wakes the writer
	handback lane.Bell   // wakes the reader: a poller has stopped
	polled   atomic.Bool // as the link's, if this is not the primary
	dead     atomic.Bool
	heard    atomic.Bool // bytes came since the last heartbeat

	reading sync.Mutex
	in      inbound

	writing sync.Mutex
	out     outbound

	// Guarded by the link's mu.
	received, ackSent uint64 // frames from the peer; of those, acknowledged
	owesAck, owesBeat bool
	sent, peerHas     uint64 // frames to the peer; of those, acknowledged
	unacked           fifo.Queue[*frame]
	current           *frame // being written; changing it takes writing too
	bulky             bool   // it is for large chunks
	idle              bool   // the writer would take a large chunk
	full              bool   // a rail has no room for the current one
	silence           time.Duration
	delivered         uint64 // bytes, at the last check
	still, unanswered int    // checks since that changed; of those, with an answer due
	stopped, retired  bool
}

// lose stops using the connection. It takes no lock, so anybody may call it.
func (s *connection) lose(cause error) {
	if !s.dead.Swap(true) {
		s.link.node.host.Running.Go(func() { s.stop(cause) })
	}
}

func (s *connection) stop(cause error) {
	l := s.link
	s.stepAside()
	s.reading.Lock()
	// A write fails as soon as the peer has exited, with its last messages unread.
	for i := 0; i < lastBatches && l.ctx.Err() == nil && s.read(batch); {
		i++
	}
	s.in.ended = true
	if s.writing.Lock(); s.rail != nil {
		s.rail.Halt(l.ctx.Err() != nil) // so no write of this connection's lands after its replay
	}
	l.mu.Lock()
	s.in.unclaim()
	s.revoke(nil)
	s.current, s.out = nil, outbound{}
	s.stopped = true
	s.leavePath(cause)
	l.conns.live = slices.DeleteFunc(l.conns.live, func(other *connection) bool { return other == s })
	l.conns.regroup()
	l.frames.control(wire.Header{Kind: wire.Retire, Channel: s.id, Seq: s.received}, nil, nil)
	// These cannot wait for the replay: two connections may each hold the other's.
	for _, f := range s.unacked.Items() {
		if f.Kind == wire.Retire {
			l.frames.control(f.Header, nil, nil)
		}
	}
	s.replay()
	if len(l.conns.live) == 0 && l.ctx.Err() == nil {
		l.liveness.becomeOrphan(cause)
	}
	s.writing.Unlock()
	s.reading.Unlock()
	l.unlock()

	if l.ctx.Err() == nil {
		drop(s.conn)
		logging.Log.Debug("a connection has ended", "lane", s.info.Name, "peer", l.name, "cause", cause)
	} else {
		s.conn.Close()
	}
	s.work.Ring()
	l.reconnect.short.Ring()
}

// leavePath hands what a stopped connection has learnt to its path and its link. The caller holds all three locks.
func (s *connection) leavePath(cause error) {
	l, p := s.link, s.path
	p.connections, l.liveness.heard = p.connections-1, l.liveness.heard || s.heard.Load()
	if s.in.begun { // or else it is a dial that failed, as when the acceptor met the next connection first
		p.broken++
	}
	for _, f := range s.unacked.Items() {
		if f.gauged {
			f.gauged, p.flight = false, p.flight-float64(f.Length)
		}
	}
	if s.in.hungUp || s.remote == nil {
		l.liveness.hungUp = time.Now()
	}
	if s.rail != nil {
		s.leaveRail(cause)
	}
	if s.rail != nil && s.in.hungUp { // it may outlast the others by long, while the kernel unpins the peer's memory
		for _, other := range l.paths.plain {
			other.refusing = time.Time{}
		}
	}
	if !l.liveness.origin.IsValid() || (!errors.Is(cause, errStalled) && !errors.Is(cause, errSilent)) {
		l.liveness.origin = s.origin
	}
}

// revoke breaks the connection if the kernel may still read a buffer of the channel's,
// or with nil of any. The caller holds all three locks.
func (s *connection) revoke(c *Channel) {
	isOnLoan := func(f *frame) bool { return f.lent && (c == nil || f.channel == c) }
	if !s.stopped && slices.ContainsFunc(s.unacked.Items(), isOnLoan) {
		s.lender.Revoke()
		s.lose(errRevoked)
	}
}

func (s *connection) replay() {
	if !s.stopped || !s.retired {
		return
	}
	s.settle()
	for s.unacked.Len() > 0 {
		if f := s.unacked.Pop(); f.Kind != wire.Retire {
			f.replayed = true
			metrics.Retries.Add(1)
			s.link.frames.urgent.Push(f)
		}
	}
	delete(s.link.conns.byID, s.id)
}
