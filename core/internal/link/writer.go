package link

import (
	"slices"
	"time"

	"github.com/hetlink/hetlink/core/internal/lane/rdma"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// batch system calls are made for each hold of a stream's lock, so that a busy
// stream keeps nobody waiting for it.
const batch = 16

// frame is a numbered frame, from when it is queued until it is acknowledged.
type frame struct {
	wire.Header
	payload  []byte
	channel  *Channel      // for Data and Close
	request  *Request      // for Data that is not eager
	lent     bool          // the kernel may still read the payload
	sentAt   time.Duration // if it could have been lent
	replayed bool
	cameOn   *metrics.Traffic // for a message that is parked
	gauged   bool             // it counts as in flight on its path
	own      []byte           // room for a copy of the payload, kept when the frame is recycled
}

// gather headers fit one write.
const gather = 16

// outbound is what is left to write of the current frame, and of frames
// without a payload that go before it.
type outbound struct {
	raw        [gather * wire.HeaderSize]byte
	head, body []byte
	lent       bool // body is
	placing    bool // target is yet to be written, and comes first
	target     rdma.Target
	source     *rdma.Region // body is yet to be fetched from this GPU
	bounce     []byte
}

func (out *outbound) empty() bool { return len(out.head)+len(out.body) == 0 }

func (l *link) newFrame(h wire.Header, payload []byte, c *Channel, r *Request) (f *frame) {
	if l.spare.Len() > 0 {
		f = l.spare.Pop()
	} else {
		f = new(frame)
	}
	h.Length = uint32(len(payload))
	*f = frame{Header: h, payload: payload, channel: c, request: r, own: f.own}
	return f
}

// copyFrame returns a frame with its own copy of the payload.
func (l *link) copyFrame(h wire.Header, payload []byte, c *Channel) *frame {
	f := l.newFrame(h, nil, c, nil) // without the payload, which may then lie on the stack
	f.own = append(f.own[:0], payload...)
	f.payload, f.Length = f.own, uint32(len(payload))
	return f
}

func (l *link) recycle(f *frame) {
	*f = frame{own: f.own}
	l.spare.Push(f)
}

// control queues a frame for the lead. The caller holds mu and ends with unlock.
func (l *link) control(h wire.Header, payload []byte, c *Channel) {
	l.urgent.Push(l.newFrame(h, payload, c, nil))
}

func (l *link) wakeBulk() {
	streams := l.bulky
	for range streams {
		l.turn = (l.turn + 1) % len(streams)
		if s := streams[l.turn]; s.idle && s.mayCut() {
			s.idle = false
			signal(s.work)
			return
		}
	}
}

// next returns the frame that this stream should send, if any.
func (s *stream) next(takeBulk bool) *frame {
	l := s.link
	isLead := l.lead.Load() == s
	for isLead && l.urgent.Len() > 0 {
		f := l.urgent.Pop()
		if f.Kind != wire.Data || f.channel.err == nil {
			return f
		}
		l.recycle(f) // its buffer is the owner's again
	}
	if !takeBulk {
		return nil
	}
	var f *frame
	switch s.idle = false; { // or cutting would call this writer again
	case l.bulk.Len() == 0 || !s.bulky:
	case s.mayCut():
		f = s.nextChunk()
	default:
		l.wakeBulk()
	}
	s.idle = f == nil
	return f
}

// nextChunk cuts a large message of the channel whose turn it is, if any.
func (s *stream) nextChunk() *frame {
	l := s.link
	for l.bulk.Len() > 0 {
		c := l.bulk.Pop()
		if c.inTurn = false; c.err == nil {
			f := c.cut()
			if f.gauged = len(l.carriers) > 1; f.gauged {
				s.path.depart(f.Length, time.Now())
			}
			c.schedule()
			return f
		}
	}
	return nil
}

// pick takes the next frames to write, and reports whether there were any.
func (s *stream) pick(takeBulk bool) bool {
	l, out := s.link, &s.out
	l.mu.Lock()
	if l.lead.Load() == s {
		defer l.mu.Unlock() // our caller goes on to send what is queued
	} else {
		defer l.unlock()
	}
	s.current = nil
	s.settle()
	for out.head = out.raw[:0]; len(out.body) == 0 && !out.placing && len(out.head) < len(out.raw); {
		if f := s.next(takeBulk); f != nil {
			s.queueFrame(f)
		} else if other := s.owedAck(); other != nil {
			s.queueHeader(wire.Header{Kind: wire.Ack, Channel: other.id, Seq: other.acknowledge()})
			l.expectAnswer()
		} else if s.owesBeat {
			s.queueHeader(wire.Header{Kind: wire.Ack})
		} else {
			break
		}
	}
	return !out.empty()
}

// queueFrame makes a frame current. The caller holds writing and the link's mu.
func (s *stream) queueFrame(f *frame) {
	h := f.Header
	h.Number = uint16(s.sent)
	s.sent++
	s.unacked.Push(f)
	s.current, s.out.body = f, f.payload
	if f.request != nil && f.request.region != nil {
		s.aim(f)
		h.Placed = s.out.placing
	}
	// Not on the lead, which must outlive a revocation to tell the peer why.
	f.lent = s.lender != nil && f.Length > smallMessage && s.link.lead.Load() != s && s.out.source == nil && s.lend(f, &h)
	s.out.lent = f.lent
	s.queueHeader(h)
	s.link.expectAnswer()
}

func (s *stream) queueHeader(h wire.Header) {
	h.Ack, s.owesBeat = uint32(s.acknowledge()), false
	if h.Kind == wire.Ack {
		h.Stamp = stampNow()
	}
	at := len(s.out.head)
	s.out.head = s.out.raw[:at+wire.HeaderSize]
	h.Put((*[wire.HeaderSize]byte)(s.out.head[at:]))
}

// owedAck returns a stream whose acknowledgement this one should send, if any.
func (s *stream) owedAck() *stream {
	if live := s.link.live; s.link.lead.Load() == s {
		if i := slices.IndexFunc(live, func(other *stream) bool { return other.owesAck }); i >= 0 {
			return live[i]
		}
	}
	return nil
}

func (s *stream) acknowledge() uint64 {
	s.ackSent, s.owesAck = s.received, false
	return s.received
}

// write sends one batch, and reports whether there may be more to send and
// whether there was no room for it. The caller holds writing.
func (s *stream) write(takeBulk bool) (more, full bool) {
	out := &s.out
	for range batch {
		if s.dead.Load() || (out.empty() && !s.pick(takeBulk)) {
			return false, false
		}
		n, err := s.tryWrite()
		if err != nil {
			s.lose(err)
		} else if n == 0 {
			return true, true
		}
		fromHead := min(n, len(out.head))
		out.head, out.body = out.head[fromHead:], out.body[n-fromHead:]
	}
	return true, false
}

func (s *stream) tryWrite() (int, error) {
	if s.out.placing {
		if placed, err := s.rail.TryPlace(s.out.target); !placed {
			return 0, err
		}
		s.out.placing = false
	} else if s.out.source != nil {
		if err := s.fetch(); err != nil {
			return 0, err
		}
	}
	if s.out.lent {
		return s.lender.TryLend(s.out.head, s.out.body)
	}
	return s.conn.TryWrite(s.out.head, s.out.body)
}

// push sends small frames on the caller's thread, and leaves the rest to the writer.
func (s *stream) push() {
	more := true
	if s.writing.TryLock() {
		if len(s.out.body) <= wire.MaxEager {
			more, _ = s.write(false)
		}
		s.writing.Unlock()
	}
	if more {
		signal(s.work)
	}
}

func (s *stream) writer() {
	try := func(uintptr) bool {
		for {
			s.writing.Lock()
			more, full := s.write(true)
			if s.writing.Unlock(); !more || full {
				return !more
			}
		}
	}
	for !s.dead.Load() {
		<-s.work
		if err := s.conn.UntilWritten(try); err != nil {
			s.lose(err)
		}
	}
}

// settle finishes the frames that the peer has acknowledged. The current one
// waits for its writer, who may still be reading the buffer.
func (s *stream) settle() {
	l := s.link
	for s.sent-uint64(s.unacked.Len()) < s.peerHas && s.unacked.At(0) != s.current {
		f := s.unacked.Pop()
		if f.sentAt != 0 {
			l.onChunkAcknowledged(f.sentAt)
		}
		if f.gauged {
			if s.path.arrive(f.Length, time.Now()); l.bulk.Len() > 0 {
				l.offerBulk()
			}
		}
		switch {
		case f.Kind == wire.Data && f.channel.err == nil:
			f.channel.delivered(f, s.info.Traffic)
		case f.Kind == wire.Close && f.channel != nil:
			f.channel.peerKnows()
			if l.closing--; l.dialer && l.closing == 0 && len(l.channels) == 0 {
				l.cancel(errUnused)
			}
		}
		l.recycle(f)
	}
}
