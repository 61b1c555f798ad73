package link

import (
	"slices"
	"time"

	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// batch system calls are made for each hold of a connection's lock, so that a busy
// connection keeps nobody waiting for it.
const batch = 16

// gather headers fit one write.
const gather = 16

// outbound is what is left to write of the current frame, and of frames
// without a payload that go before it.
type outbound struct {
	raw             [gather * wire.HeaderSize]byte
	header, payload []byte
	lent            bool    // payload is
	placing         bool    // the aimed write is yet to be written, and comes first
	source          *region // payload is yet to be fetched from this GPU
	bounce          []byte

	last    wire.Header // of those in header
	packs   bool        // payload is yet to be packed
	room    *room       // that it then lies in
	resting int
}

func (out *outbound) putLast() {
	out.last.Put((*[wire.HeaderSize]byte)(out.header[len(out.header)-wire.HeaderSize:]))
}

func (out *outbound) empty() bool { return len(out.header)+len(out.payload) == 0 }

// next returns the frame that this connection should send, if any.
func (s *connection) next(takeBulk bool) *frame {
	l := s.link
	isPrimary := l.conns.primary.Load() == s
	for isPrimary && l.frames.urgent.Len() > 0 {
		f := l.frames.urgent.Pop()
		if f.Kind != wire.Data || f.channel.err == nil {
			return f
		}
		l.frames.recycle(f) // its buffer is the owner's again
	}
	if !takeBulk {
		return nil
	}
	var f *frame
	switch s.idle = false; { // or cutting would call this writer again
	case l.striper.bulk.Len() == 0 || !s.bulky:
	case s.mayCut():
		f = s.nextChunk()
	default:
		l.striper.wakeBulk()
	}
	s.idle = f == nil
	return f
}

// nextChunk cuts a large message of the channel whose turn it is, if any.
func (s *connection) nextChunk() *frame {
	l := s.link
	for l.striper.bulk.Len() > 0 {
		c := l.striper.bulk.Pop()
		if c.inTurn = false; c.err == nil {
			f := c.cut()
			if !s.suits(f) {
				l.frames.urgent.Push(f)
				c.schedule()
				continue
			}
			f.cutAt = metrics.Now()
			if f.gauged = len(l.striper.carriers) > 1; f.gauged {
				l.striper.depart(s.path, f.Length)
			}
			c.schedule()
			return f
		}
	}
	return nil
}

// pick takes the next frames to write, and reports whether there were any.
func (s *connection) pick(takeBulk bool) bool {
	l, out := s.link, &s.out
	l.mu.Lock()
	if l.conns.primary.Load() == s {
		defer l.mu.Unlock() // our caller goes on to send what is queued
		defer l.runThens()
	} else {
		defer l.unlock()
	}
	s.current, s.full = nil, false
	s.settle()
	for out.header = out.raw[:0]; len(out.payload) == 0 && !out.placing && len(out.header) < len(out.raw); {
		if f := s.next(takeBulk); f != nil {
			s.queueFrame(f)
		} else if other := s.owedAck(); other != nil {
			s.queueHeader(wire.Header{Kind: wire.Ack, Channel: other.id, Seq: other.acknowledge()})
			l.liveness.expectAnswer()
		} else if s.owesBeat {
			s.queueHeader(wire.Header{Kind: wire.Ack})
		} else {
			break
		}
	}
	return !out.empty()
}

// queueFrame makes a frame current. The caller holds writing and the link's mu.
func (s *connection) queueFrame(f *frame) {
	h := f.Header
	h.Number = uint16(s.sent)
	s.sent++
	s.unacked.Push(f)
	s.current, s.out.payload = f, f.payload
	if f.request != nil && f.request.region != nil {
		s.aim(f)
		h.Placed = s.out.placing
	}
	// Not on the primary, which must outlive a revocation to tell the peer why.
	f.lent = s.lender != nil && f.Length > smallMessage && s.link.conns.primary.Load() != s && s.out.source == nil && s.lend(f, &h)
	f.couldPack, f.saved = s.couldPack(f), 0
	s.out.lent, s.out.packs = f.lent, f.couldPack && s.link.trials.packs()
	s.queueHeader(h)
	s.link.liveness.expectAnswer()
}

func (s *connection) queueHeader(h wire.Header) {
	h.Ack, s.owesBeat = uint32(s.acknowledge()), false
	if h.Kind == wire.Ack {
		h.Stamp = stampNow()
	}
	s.out.header, s.out.last = s.out.raw[:len(s.out.header)+wire.HeaderSize], h
	s.out.putLast()
}

// owedAck returns a connection whose acknowledgement this one should send, if any.
func (s *connection) owedAck() *connection {
	if live := s.link.conns.live; s.link.conns.primary.Load() == s {
		if i := slices.IndexFunc(live, func(other *connection) bool { return other.owesAck }); i >= 0 {
			return live[i]
		}
	}
	return nil
}

func (s *connection) acknowledge() uint64 {
	s.ackSent, s.owesAck = s.received, false
	return s.received
}

// write sends one batch, and reports whether there may be more to send and
// whether there was no room for it. The caller holds writing.
func (s *connection) write(takeBulk bool) (more, full bool) {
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
		fromHeader := min(n, len(out.header))
		if out.header, out.payload = out.header[fromHeader:], out.payload[n-fromHeader:]; out.empty() {
			giveBack(&out.room)
		}
	}
	return true, false
}

func (s *connection) tryWrite() (int, error) {
	if s.out.placing {
		if placed, err := s.rail.TryPlace(); !placed {
			return 0, err
		}
		s.out.placing = false
	} else if s.out.source != nil {
		if err := s.fetch(); err != nil {
			return 0, err
		}
	}
	if s.out.packs {
		s.pack()
	}
	if s.out.lent {
		return s.lender.TryLend(s.out.header, s.out.payload)
	}
	return s.conn.TryWrite(s.out.header, s.out.payload)
}

// push sends small frames on the caller's thread, and leaves the rest to the writer.
func (s *connection) push() {
	more := true
	if s.writing.TryLock() {
		if len(s.out.payload) <= wire.MaxEager {
			more, _ = s.write(false)
		}
		s.writing.Unlock()
	}
	if more {
		s.work.Ring()
	}
}

func (s *connection) writer() {
	try := func(uintptr) bool {
		for {
			s.writing.Lock()
			more, full := s.write(true)
			if full {
				s.stepAside()
			}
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
func (s *connection) settle() {
	l := s.link
	for s.sent-uint64(s.unacked.Len()) < s.peerHas && s.unacked.At(0) != s.current {
		f := s.unacked.Pop()
		if f.sentAt != 0 {
			l.striper.onChunkAcknowledged(f.sentAt)
		}
		if f.cutAt != 0 {
			l.trials.arrive(f, metrics.Now())
		}
		if f.gauged {
			if s.path.arrive(f.Length, time.Now()); l.striper.bulk.Len() > 0 {
				l.striper.offerBulk()
			}
		}
		switch {
		case f.Kind == wire.Data && f.channel.err == nil:
			f.channel.delivered(f, s.info.Traffic)
		case f.Kind == wire.Close && f.channel != nil:
			f.channel.peerKnows()
			if l.channels.closing--; l.dialer && l.channels.closing == 0 && len(l.channels.byID) == 0 {
				l.cancel(errUnused)
			}
		}
		l.frames.recycle(f)
	}
}
