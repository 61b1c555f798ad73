package link

import (
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/wire"
)

const (
	// readAhead lets a header and a tiny message share one system call. All
	// other payload is read straight into its destination.
	readAhead = 1024
	// lazyAcks frames that nobody waits for may go unacknowledged.
	lazyAcks = 32
	// pollerGrace is how long the reader leaves the primary to a polling caller.
	pollerGrace = time.Millisecond
)

// inbound is the frame being read.
type inbound struct {
	wire.Header
	ended   bool // nothing more may be read
	hungUp  bool // because the peer closed its end
	begun   bool // the peer has written something
	watched bool // dest is, or lies on a GPU, so it is written through spill
	onGPU   *region
	failed  error // to write to the GPU
	early   bool  // dest is spill, for want of a receive
	spill   []byte
	room    *room  // dest is in it, for a packed chunk
	open    bool   // the header has been read
	left    int    // bytes of payload to come
	dest    []byte // where they go; nil discards them
	channel *Channel
	request *Request
	stash   []byte // read ahead, within buffer
	buffer  [readAhead]byte
	control [wire.MaxControl]byte
}

// unclaim lets go of the destination. The caller holds reading and the link's mu.
func (in *inbound) unclaim() {
	if in.request != nil {
		in.request.claimed -= uint64(in.Length)
		in.channel, in.request, in.dest = nil, nil, nil
	}
}

func (s *connection) reader() {
	timer := time.NewTimer(pollerGrace)
	defer timer.Stop()
	muted := false
	s.lose(s.conn.UntilRead(func(uintptr) bool {
		for {
			s.reading.Lock()
			more := s.read(batch)
			s.reading.Unlock()
			switch {
			case s.dead.Load():
				return true
			case more:
			case s.wasPolled():
				if !muted {
					muted = true
					s.conn.Mute(true)
				}
				timer.Reset(pollerGrace)
				select {
				case <-timer.C:
				case <-s.handback:
				}
			case muted:
				muted = false
				s.conn.Mute(false)
			default:
				return false
			}
		}
	}))
}

func (in *inbound) spillRoom(size int) []byte {
	if in.spill == nil {
		in.spill = make([]byte, wire.MaxEager)
	}
	return in.spill[:min(size, len(in.spill))]
}

// read handles what has arrived, in at most so many reads, and reports whether
// there may be more. The caller holds reading.
func (s *connection) read(reads int) (more bool) {
	for in := &s.in; !in.ended; reads-- {
		if reads == 0 {
			return true
		}
		kept, into := copy(in.buffer[:], in.stash), in.dest
		if in.watched {
			into = in.spillRoom(len(in.dest))
		}
		n, err := s.conn.TryRead(into, in.buffer[kept:])
		if n > 0 && in.request != nil && isOverdue(&in.Header) {
			n, err = 0, errOverdue
		}
		direct := min(n, len(into))
		// The sender may reuse what it lent as soon as it knows that the channel has ended here.
		if in.watched && (!in.Lent || in.channel == nil || !in.channel.isTold()) {
			store(in.onGPU, in.dest, into[:direct], true, &in.failed)
		}
		in.dest, in.left, in.stash = in.dest[direct:], in.left-direct, in.buffer[:kept+n-direct]
		if n > 0 {
			in.begun = true
			s.heard.Store(true)
			if err = s.digest(); err != nil && !errors.As(err, new(connectionFault)) {
				s.link.lost(fmt.Errorf("it broke the protocol: %w", err))
			}
		}
		if err != nil {
			in.ended, in.hungUp = true, errors.Is(err, io.EOF) && s.remote != nil && s.remote.Connected()
			s.lose(err)
		} else if n == 0 {
			break
		}
	}
	return false
}

// digest handles the stash, and then sends what that made due.
func (s *connection) digest() error {
	in, l := &s.in, s.link
	if in.open && in.left > 0 && len(in.stash) == 0 {
		return nil // the middle of a large chunk needs no lock
	}
	l.mu.Lock()
	err := s.parse()
	owesAck := s.owesAck
	l.unlock()
	// On the primary a polling sender sees it, and no thread has to wake.
	if primary := l.conns.primary.Load(); owesAck && primary != nil {
		primary.push()
	}
	return err
}

func (s *connection) parse() error {
	for in := &s.in; ; {
		if !in.open {
			if len(in.stash) < wire.HeaderSize {
				return nil
			}
			if err := s.begin((*[wire.HeaderSize]byte)(in.stash)); err != nil {
				return err
			}
			in.stash = in.stash[wire.HeaderSize:]
		}
		n := min(len(in.stash), in.left)
		stored := s.link.store(in.onGPU, in.dest, in.stash[:n], in.watched, &in.failed)
		in.dest, in.left, in.stash = in.dest[stored:], in.left-n, in.stash[n:]
		if in.left > 0 {
			return nil
		}
		if err := s.finish(); err != nil {
			return err
		}
	}
}

// onAck handles an acknowledgement, which a later one may have overtaken.
func (s *connection) onAck(frames uint64) error {
	if frames > s.sent {
		return fmt.Errorf("%d of %d frames acknowledged", frames, s.sent)
	}
	if !s.retired && frames > s.peerHas {
		s.peerHas = frames
		s.settle()
	}
	return nil
}

// begin handles a header and finds its payload's destination.
func (s *connection) begin(raw *[wire.HeaderSize]byte) error {
	in := &s.in
	if err := in.Parse(raw); err != nil {
		return err
	}
	if in.Kind != wire.Ack && in.Number != uint16(s.received) {
		return fmt.Errorf("frame %d came in place of frame %d", in.Number, uint16(s.received))
	}
	if err := s.onAck(s.peerHas + uint64(max(int32(in.Ack-uint32(s.peerHas)), 0))); err != nil {
		return err
	}
	if other := s.link.conns.byID[in.Channel]; in.Kind == wire.Ack && other != nil {
		if err := other.onAck(in.Seq); err != nil {
			return err
		}
	}
	if in.Kind == wire.Ack {
		s.link.striper.stamp, s.link.striper.stampedAt = in.Stamp, metrics.Now()
	}
	in.open, in.left, in.dest = true, int(in.Length-in.Saved), nil
	if in.Kind != wire.Data {
		in.dest = in.control[:in.Length]
		return nil
	}
	if in.Placed {
		in.left = 0
	}
	c := s.link.channels.byID[in.Channel]
	if c == nil {
		return nil // it ended while this was on its way
	}
	if err := c.allows(&in.Header); err != nil {
		return err
	}
	if isOverdue(&in.Header) {
		return connectionFault{errOverdue}
	}
	if in.early = in.Seq >= c.posted(); in.early {
		in.dest = in.spillRoom(in.left)
		return nil
	}
	r, err := c.claim(&in.Header)
	if r != nil {
		if in.channel, in.request = c, r; in.Placed {
			return s.onPlaced(r)
		}
		if in.Saved > 0 {
			in.room = takeRoom()
			in.dest = in.room[:in.left]
		} else {
			in.onGPU = r.onGPU()
			in.dest, in.watched = r.buf[in.Offset:][:in.Length], r.Watched || in.onGPU != nil
		}
	}
	return err
}

// finish handles a whole frame.
func (s *connection) finish() error {
	in, l := &s.in, s.link
	if in.room != nil {
		if err := s.unpack(); err != nil {
			return err
		}
	}
	early := in.early
	in.open, in.dest, in.watched, in.early = false, nil, false, false
	if in.Kind == wire.Ack {
		return nil
	}
	s.received++
	awaited := (in.Kind == wire.Data && !in.Eager) || in.Kind == wire.Close || in.Kind == wire.Want
	s.owesAck = s.owesAck || awaited || s.received-s.ackSent >= lazyAcks
	if in.Kind == wire.Data && !early {
		s.finishChunk()
		return nil
	}
	payload := in.control[:min(in.Length, wire.MaxControl)]
	switch c := l.channels.byID[in.Channel]; {
	case in.Kind == wire.Retire:
		return l.conns.onRetire(in.Channel, in.Seq)
	case in.Kind == wire.Open:
		return l.channels.onOpen(&in.Header, payload)
	case in.Kind == wire.Greet:
		return l.paths.onGreet(payload)
	case c == nil && in.Kind == wire.Accept: // our Close may have overtaken our Open
		l.frames.control(wire.Header{Kind: wire.Close, Channel: in.Channel}, wire.AppendReason(nil, ErrClosed), nil)
	case c == nil:
	case early:
		return c.fill(&in.Header, in.spillRoom(int(in.Length)), s.info.Traffic)
	case in.Kind == wire.Want:
		c.wanted = max(c.wanted, in.Seq)
		c.grant()
	case in.Kind == wire.Accept:
		return c.onAccept(payload)
	case in.Kind == wire.Place:
		c.onPlace(&in.Header, payload)
	case in.Kind == wire.Credit:
		c.credit, c.finalCredit = max(c.credit, in.Seq), c.finalCredit || in.Tag == wire.FinalCredit
		c.schedule()
		c.endIfDeserted()
	case in.Kind == wire.Close:
		c.onClose(in.Seq, payload)
	}
	return nil
}

func (s *connection) finishChunk() {
	in := &s.in
	switch {
	case in.request == nil || in.channel.err != nil:
	case in.failed != nil:
		in.channel.end(in.failed, in.failed)
	default:
		s.info.Traffic.Received.AddPacked(uint64(in.Length), uint64(in.Saved))
		in.channel.arrived(in.request, uint64(in.Length))
	}
	in.channel, in.request, in.onGPU, in.failed = nil, nil, nil, nil
}
