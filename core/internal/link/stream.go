package link

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/lane/rdma"
	"github.com/hetlink/hetlink/core/internal/logging"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/fifo"
)

const (
	lastBatches = 1024 // read from a dead stream, which is more than any socket holds
	maxStreams  = 64   // live on one link
	maxSkipped  = 1024 // stream ids in a row that never came to be
)

var (
	errRetired = errors.New("the peer retired the stream")
	errSilent  = errors.New("the stream went silent")
	errRevoked = errors.New("the stream was reset with a chunk in flight")
)

// connection is what a handshake yields.
type connection struct {
	conn   lane.Stream
	origin netip.Addr // the peer's end
}

// drop closes a connection of a link that goes on.
func (c connection) drop() {
	if remote, ok := c.conn.(lane.Remote); ok {
		remote.Reset()
	}
	c.conn.Close()
}

// stream is one of a link's streams.
//
//	live --lose--> dead --reader and writer let go--> stopped, Retire sent
//	stopped + the peer's Retire --> the frames it lacks go again; forgotten
//
// Each side's Retire says how many frames it got before its reader stopped, so
// no frame is lost, repeated, or written into a buffer by two readers.
type stream struct {
	link *link
	id   uint32
	path *path
	connection
	lender   lane.Lender  // conn, if it is one
	remote   lane.Remote  // likewise
	rail     *rdma.Stream // likewise
	info     *lane.Info
	work     chan struct{} // wakes the writer
	handback chan struct{} // wakes the reader: a poller has stopped
	polled   atomic.Bool   // as the link's, if this is not the lead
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
	silence           time.Duration
	delivered         uint64 // bytes, at the last check
	still, unanswered int    // checks since that changed; of those, with an answer due
	stopped, retired  bool
}

// install puts a stream to work. The caller holds mu.
func (l *link) install(id uint32, number uint8, c connection) {
	p := l.path(number)
	s := &stream{link: l, id: id, path: p, connection: c, info: &l.info, work: make(chan struct{}, 1), handback: make(chan struct{}, 1), idle: true, owesBeat: true}
	s.lender, _ = c.conn.(lane.Lender)
	s.remote, _ = c.conn.(lane.Remote)
	if s.rail, _ = c.conn.(*rdma.Stream); s.rail != nil {
		s.info = &rdma.Info
		l.railed.Store(true)
	}
	if p.streams, p.stalled = p.streams+1, false; p.broken > 0 {
		p.broken--
		metrics.Reconnects.Add(1)
	}
	l.streams[id], l.live, l.orphan = s, append(l.live, s), nil
	// Both sides thus choose the same lead, and give it back to the best path.
	slices.SortStableFunc(l.live, func(a, b *stream) int { return cmp.Compare(a.path.rank(), b.path.rank()) })
	l.regroup()
	l.node.running.Go(s.reader)
	l.node.running.Go(s.writer)
}

// regroup lets every writer find its role after the live streams changed.
func (l *link) regroup() {
	var lead *stream
	l.fast = 0
	for _, s := range slices.Backward(l.live) {
		lead, s.owesAck, s.bulky = s, true, false // the last one may have gone down with the old lead
		if signal(s.work); s.rail != nil {
			l.fast++
		}
	}
	l.lead.Store(lead)
	// Large chunks keep to the best lane, and off the lead unless it is alone there.
	best := l.live[:cmp.Or(l.fast, len(l.live))]
	others := slices.Clone(best[min(1, len(best)):])
	if l.bulky = others; len(others) == 0 {
		l.bulky = slices.Clone(best)
	}
	l.carriers = l.carriers[:0]
	for _, s := range l.bulky {
		s.bulky, l.carriers = true, append(l.carriers, s.path)
	}
	l.carriers = slices.Compact(l.carriers)
	l.others.Store(&others)
}

// addStream installs a further stream, or drops it if its id has been given up.
func (l *link) addStream(id uint32, number uint8, c connection) (err error) {
	l.mu.Lock()
	defer l.unlock()
	if l.ctx == nil || l.ctx.Err() != nil || id <= l.lastStream || len(l.live) >= maxStreams || !l.hasPath(number) {
		err = errRetired
	} else {
		err = l.skipStreams(id - 1)
	}
	if err != nil {
		c.drop()
		return err
	}
	l.lastStream = id
	l.install(id, number, c)
	return nil
}

// skipStreams gives up the ids through last. The peer may have used them.
func (l *link) skipStreams(last uint32) error {
	if last > l.lastStream && last-l.lastStream > maxSkipped {
		return fmt.Errorf("stream %d cannot follow stream %d", last, l.lastStream)
	}
	for l.lastStream < last {
		l.lastStream++
		l.control(wire.Header{Kind: wire.Retire, Channel: l.lastStream}, nil, nil)
	}
	return nil
}

// lose stops using the stream. It takes no lock, so anybody may call it.
func (s *stream) lose(cause error) {
	if !s.dead.Swap(true) {
		s.link.node.running.Go(func() { s.stop(cause) })
	}
}

func (s *stream) stop(cause error) {
	l := s.link
	s.reading.Lock()
	// A write fails as soon as the peer has exited, with its last messages unread.
	for i := 0; i < lastBatches && l.ctx.Err() == nil && s.read(batch); {
		i++
	}
	s.in.ended = true
	if s.writing.Lock(); s.rail != nil {
		s.rail.Halt(l.ctx.Err() != nil) // so no write of this stream's lands after its replay
	}
	l.mu.Lock()
	s.in.unclaim()
	s.revoke(nil)
	s.current, s.out = nil, outbound{}
	s.stopped = true
	s.leavePath(cause)
	l.live = slices.DeleteFunc(l.live, func(other *stream) bool { return other == s })
	l.regroup()
	l.control(wire.Header{Kind: wire.Retire, Channel: s.id, Seq: s.received}, nil, nil)
	// These cannot wait for the replay: two streams may each hold the other's.
	for i := range s.unacked.Len() {
		if f := s.unacked.At(i); f.Kind == wire.Retire {
			l.control(f.Header, nil, nil)
		}
	}
	s.replay()
	if len(l.live) == 0 && l.ctx.Err() == nil {
		l.becomeOrphan(cause)
	}
	s.writing.Unlock()
	s.reading.Unlock()
	l.unlock()

	if l.ctx.Err() == nil {
		s.drop()
		logging.Log.Debug("a stream has ended", "lane", s.info.Name, "peer", l.name, "cause", cause)
	} else {
		s.conn.Close()
	}
	signal(s.work)
	signal(l.short)
}

// leavePath hands what a stopped stream has learnt to its path and its link. The caller holds all three locks.
func (s *stream) leavePath(cause error) {
	l, p := s.link, s.path
	p.streams, p.broken, l.heard = p.streams-1, p.broken+1, l.heard || s.heard.Load()
	for i := range s.unacked.Len() {
		if f := s.unacked.At(i); f.gauged {
			f.gauged, p.flight = false, p.flight-float64(f.Length)
		}
	}
	if s.in.hungUp || s.remote == nil {
		l.hungUp = time.Now()
	}
	if s.rail != nil {
		s.leaveRail(cause)
	}
	if s.rail != nil && s.in.hungUp { // it may outlast the others by long, while the kernel unpins the peer's memory
		for _, other := range l.paths {
			other.refusing = time.Time{}
		}
	}
	if !l.origin.IsValid() || (!errors.Is(cause, errStalled) && !errors.Is(cause, errSilent)) {
		l.origin = s.origin
	}
}

// revoke breaks the stream if the kernel may still read a buffer of the channel's,
// or with nil of any. The caller holds all three locks.
func (s *stream) revoke(c *Channel) {
	for i := 0; i < s.unacked.Len() && !s.stopped; i++ {
		if f := s.unacked.At(i); f.lent && (c == nil || f.channel == c) {
			s.lender.Revoke()
			s.lose(errRevoked)
			return
		}
	}
}

// onRetire handles the peer's Retire. The caller holds mu.
func (l *link) onRetire(id uint32, peerHas uint64) error {
	s := l.streams[id]
	if s == nil {
		return l.skipStreams(id)
	}
	if peerHas < s.peerHas || peerHas > s.sent {
		return fmt.Errorf("stream %d retired after %d of %d frames", id, peerHas, s.sent)
	}
	s.peerHas, s.retired = peerHas, true
	s.lose(errRetired)
	s.replay()
	return nil
}

func (s *stream) replay() {
	if !s.stopped || !s.retired {
		return
	}
	s.settle()
	for s.unacked.Len() > 0 {
		if f := s.unacked.Pop(); f.Kind != wire.Retire {
			f.replayed = true
			metrics.Retries.Add(1)
			s.link.urgent.Push(f)
		}
	}
	delete(s.link.streams, s.id)
}
