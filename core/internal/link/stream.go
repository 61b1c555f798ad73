package link

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/logging"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/wire"
)

const (
	// resumeWithin is how long a link may have no stream at all. Streams end
	// when the peer's kernel closes them, so a living dialer is back at once.
	resumeWithin = time.Second
	retryEvery   = 50 * time.Millisecond
	lastBatches  = 1024 // read from a dead stream, which is more than any socket holds
	maxStreams   = 64   // live on one link
	maxSkipped   = 1024 // stream ids in a row that never came to be
)

var (
	errRetired = errors.New("the peer retired the stream")
	errRevoked = errors.New("the stream was reset with a chunk in flight")
)

// stream is one of a link's streams.
//
//	live --lose--> dead --reader and writer let go--> stopped, Retire sent
//	stopped + the peer's Retire --> the frames it lacks go again; forgotten
//
// Each side's Retire says how many frames it got before its reader stopped, so
// no frame is lost, repeated, or written into a buffer by two readers.
type stream struct {
	link     *link
	id       uint32
	conn     lane.Stream
	lender   lane.Lender   // conn, if it is one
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
	unacked           queue[*frame]
	current           *frame // being written; changing it takes writing too
	idle              bool   // the writer would take a large chunk
	missed            int    // heartbeats
	stopped, retired  bool
}

// install puts a stream to work. The caller holds mu.
func (l *link) install(id uint32, conn lane.Stream) {
	s := &stream{link: l, id: id, conn: conn, work: make(chan struct{}, 1), handback: make(chan struct{}, 1), idle: true}
	s.lender, _ = conn.(lane.Lender)
	l.streams[id], l.live = s, append(l.live, s)
	l.regroup()
	l.node.running.Go(s.reader)
	l.node.running.Go(s.writer)
}

// regroup lets every writer find its role after the live streams changed.
func (l *link) regroup() {
	var lead *stream
	for _, s := range slices.Backward(l.live) {
		lead, s.owesAck = s, true // the last one may have gone down with the old lead
		signal(s.work)
	}
	l.lead.Store(lead)
	if l.node.crowded {
		others := slices.Clone(l.live[min(1, len(l.live)):])
		l.others.Store(&others)
	}
}

// addStream installs a further stream, unless its id has been given up.
func (l *link) addStream(id uint32, conn lane.Stream) error {
	l.mu.Lock()
	defer l.unlock()
	if l.ctx == nil || l.ctx.Err() != nil || id <= l.lastStream || len(l.live) >= maxStreams {
		return errRetired
	}
	if err := l.skipStreams(id - 1); err != nil {
		return err
	}
	l.lastStream = id
	l.install(id, conn)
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
	s.writing.Lock()
	l.mu.Lock()
	s.in.unclaim()
	s.revoke(nil)
	s.current, s.out = nil, outbound{}
	s.stopped = true
	l.live = slices.DeleteFunc(l.live, func(other *stream) bool { return other == s })
	l.regroup()
	l.control(wire.Header{Kind: wire.Retire, Channel: s.id, Seq: s.received}, nil, nil)
	// These cannot wait for the replay: two streams may each hold the other's.
	for i := range s.unacked.len() {
		if f := s.unacked.at(i); f.Kind == wire.Retire {
			l.control(f.Header, nil, nil)
		}
	}
	s.replay()
	if len(l.live) == 0 && l.ctx.Err() == nil {
		l.awaitResume(cause)
	}
	s.writing.Unlock()
	s.reading.Unlock()
	l.unlock()

	s.conn.Close()
	signal(s.work)
	signal(l.short)
}

// revoke breaks the stream if the kernel may still read a buffer of the channel's,
// or with nil of any. The caller holds all three locks.
func (s *stream) revoke(c *Channel) {
	for i := 0; i < s.unacked.len() && !s.stopped; i++ {
		if f := s.unacked.at(i); f.lent && (c == nil || f.channel == c) {
			s.lender.Revoke()
			s.lose(errRevoked)
			return
		}
	}
}

func (l *link) awaitResume(cause error) {
	l.orphaned = time.Now()
	time.AfterFunc(resumeWithin, func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		if len(l.live) == 0 && time.Since(l.orphaned) >= resumeWithin {
			l.lost(fmt.Errorf("connection closed (%w), and the process did not come back", cause))
		}
	})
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
	for s.unacked.len() > 0 {
		if f := s.unacked.pop(); f.Kind != wire.Retire {
			s.link.urgent.push(f)
		}
	}
	delete(s.link.streams, s.id)
}

// widen asks for the streams that large messages need. The caller holds mu.
func (l *link) widen() {
	if want := 1 + l.node.bulkStreams; l.dialer && l.wantStreams < want {
		l.wantStreams = want
		signal(l.short)
	}
}

// mend keeps the dialer's streams at their number.
func (l *link) mend() {
	for {
		select {
		case <-l.ctx.Done():
			return
		case <-l.short:
		}
		if l.redial() {
			signal(l.short)
		}
	}
}

// redial adds a stream if one is missing, and reports whether to go on.
func (l *link) redial() bool {
	if live, want := l.streamCount(); live >= want {
		return false
	}
	ctx, cancel := l.node.bounded(l.ctx)
	defer cancel()
	var id uint32
	a := l.node.connect(ctx, l.lane, l.route, l.peer.class, l.key, func() wire.Hello {
		l.mu.Lock()
		defer l.mu.Unlock()
		id = l.lastStream + 1
		return wire.Hello{Purpose: wire.NewStream, Node: l.peer.node, Number: id}
	})
	if a.err == nil {
		if l.addStream(id, a.conn) != nil {
			a.conn.Close()
		}
		return true
	}
	l.mu.Lock()
	_ = l.skipStreams(id) // at most one
	l.unlock()
	gone := errors.Is(a.err, unix.ECONNREFUSED) || errors.Is(a.err, unix.ENOENT) || errors.Is(a.err, errWrongNode)
	switch live, _ := l.streamCount(); {
	case live > 0:
		if !gone && l.ctx.Err() == nil {
			metrics.Fallbacks.Add(1)
			logging.Log.Info("going on with fewer streams", "lane", l.info.Name, "streams", live, "cause", a.err)
		}
		return false
	case gone:
		l.lost(errors.New("connection closed, and the process no longer listens"))
	case errors.Is(a.err, ErrNotListening):
		l.lost(errors.New("the peer has given up the link"))
	default:
		time.Sleep(retryEvery)
	}
	return true
}

func (l *link) streamCount() (live, want int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.live), l.wantStreams
}
