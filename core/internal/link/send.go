package link

import (
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/wire"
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
