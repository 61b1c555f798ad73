package link

import (
	"time"

	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/fifo"
)

const (
	// smallMessage bytes take about as long to send as another thread takes to wake.
	smallMessage = wire.MaxCopied
	chunkSize    = wire.MaxPacked
)

// Send starts to send buf, which belongs to the channel until r is done. Unless
// r is Eager, that is when the peer has acknowledged every byte, so the sender
// may then exit.
func (c *Channel) Send(r *Request, buf []byte, tag uint64) error {
	c.link.mu.Lock()
	defer c.link.unlock()
	if err := c.admit(r, buf, false); err != nil {
		return err
	}
	r.seq, r.size, r.tag, r.mustAsk = c.nextSeq, uint64(len(buf)), tag, c.lastEager
	c.nextSeq++
	c.lastEager = r.Eager && r.size <= smallMessage && r.seq < c.credit+wire.EagerWindow && c.cutting == c.sends.Len() &&
		r.onGPU() == nil && c.landingOf(r) == nil
	if c.lastEager {
		c.sendEager(r)
	} else {
		c.sends.Push(r)
		c.schedule()
		c.endIfDeserted()
	}
	return nil
}

// sendEager spares a small message the wait for credit and for an acknowledgement.
func (c *Channel) sendEager(r *Request) {
	f := c.link.frames.copyFrame(wire.Header{Kind: wire.Data, Eager: true, Channel: c.id, Seq: r.seq, Size: r.size, Tag: r.tag}, r.buf, c)
	c.link.frames.urgent.Push(f)
	c.eagerOut++
	c.link.conns.current().Traffic.Sent.Add(r.size)
	r.complete(nil)
}

// schedule queues the channel's messages that have credit. Large ones are cut
// only when a connection has room, so channels take turns chunk by chunk.
func (c *Channel) schedule() {
	for !c.inTurn && c.cutting < c.sends.Len() {
		r := c.sends.At(c.cutting)
		if r.seq >= c.credit {
			if r.mustAsk {
				r.mustAsk = false
				c.link.frames.control(wire.Header{Kind: wire.Want, Channel: c.id, Seq: r.seq + 1}, nil, nil)
			}
			break
		}
		if r.size <= smallMessage {
			c.link.frames.urgent.Push(c.cut())
			continue
		}
		c.inTurn = true
		c.link.striper.bulk.Push(c)
		c.link.reconnect.widen()
	}
	if c.link.striper.bulk.Len() > 0 {
		c.link.striper.offerBulk()
	}
}

// cut takes the channel's next chunk.
func (c *Channel) cut() *frame {
	r := c.sends.At(c.cutting)
	h := wire.Header{Kind: wire.Data, Channel: c.id, Seq: r.seq, Offset: r.claimed, Size: r.size, Tag: r.tag}
	if r.claimed == 0 {
		r.started = metrics.Start()
	}
	if r.claimed = min(r.size, r.claimed+chunkSize); r.claimed == r.size {
		c.cutting++
	}
	return c.link.frames.newFrame(h, r.buf[h.Offset:r.claimed], c, r)
}

// delivered counts a chunk that the peer has acknowledged.
func (c *Channel) delivered(f *frame, on *metrics.Traffic) {
	if f.Eager {
		c.eagerOut--
	} else {
		on.Sent.AddPacked(uint64(f.Length), uint64(f.saved))
		if f.fromGPU {
			metrics.SentFromGPU.Add(uint64(f.Length))
		}
		f.request.advance(uint64(f.Length))
	}
	for c.sends.Len() > 0 && c.sends.At(0).whole {
		c.cutting--
		r := c.sends.Pop()
		metrics.Observe(on.Messages, r.started)
		r.complete(nil)
	}
	if c.endIfDeserted(); c.sends.Len()+c.eagerOut == 0 {
		c.drained.Ring()
	}
}

// frame is a numbered frame, from when it is queued until it is acknowledged.
type frame struct {
	wire.Header
	payload   []byte
	channel   *Channel      // for Data and Close
	request   *Request      // for Data that is not eager
	lent      bool          // the kernel may still read the payload
	sentAt    time.Duration // if it could have been lent
	cutAt     time.Duration // if it is large
	couldPack bool
	saved     uint32 // by packing, when it was last written
	replayed  bool
	fromGPU   bool             // it was placed from there
	cameOn    *metrics.Traffic // for a message that is parked
	gauged    bool             // it counts as in flight on its path
	own       []byte           // room for a copy of the payload, kept when the frame is recycled
}

// frames holds those that wait for the primary, and those that can be used again.
type frames struct{ urgent, spare fifo.Queue[*frame] }

func (fs *frames) newFrame(h wire.Header, payload []byte, c *Channel, r *Request) (f *frame) {
	if fs.spare.Len() > 0 {
		f = fs.spare.Pop()
	} else {
		f = new(frame)
	}
	h.Length = uint32(len(payload))
	*f = frame{Header: h, payload: payload, channel: c, request: r, own: f.own}
	return f
}

// copyFrame returns a frame with its own copy of the payload.
func (fs *frames) copyFrame(h wire.Header, payload []byte, c *Channel) *frame {
	f := fs.newFrame(h, nil, c, nil) // without the payload, which may then lie on the stack
	f.own = append(f.own[:0], payload...)
	f.payload, f.Length = f.own, uint32(len(payload))
	return f
}

func (fs *frames) recycle(f *frame) {
	*f = frame{own: f.own}
	fs.spare.Push(f)
}

// control queues a frame for the primary. The caller holds mu and ends with unlock.
func (fs *frames) control(h wire.Header, payload []byte, c *Channel) {
	fs.urgent.Push(fs.newFrame(h, payload, c, nil))
}
