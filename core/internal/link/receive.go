package link

import (
	"fmt"

	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/fault"
)

// Receive posts buf for the next message, which may be shorter. Eager messages
// that have arrived can be received even after the channel has ended. If r has
// a Choose, buf is nil or the only buffer that it will give.
func (c *Channel) Receive(r *Request, buf []byte) error { return c.ReceiveOrAside(r, buf, nil) }

// ReceiveOrAside is Receive for one chunk on a GPU. Aside is host memory that takes the message unless that is written in place.
func (c *Channel) ReceiveOrAside(r *Request, buf, aside []byte) error {
	c.link.mu.Lock()
	defer c.link.poller.unlockForPoller()
	if err := c.admit(r, buf, true); err != nil {
		return err
	}
	r.aside = aside
	early := c.parked[c.posted()]
	if early != nil {
		if err := r.begin(&early.Header); err != nil {
			c.parked = nil
			c.end(err, err)
			r.giveBack()
			return err
		}
	}
	c.recvs.Push(r)
	if early != nil {
		delete(c.parked, early.Seq)
		_ = c.fill(&early.Header, early.payload, early.cameOn) // a fresh receive cannot be at odds with a whole message
		c.link.frames.recycle(early)
	} else if r.region != nil {
		c.advertise(r, c.posted()-1)
	}
	c.grant()
	return nil
}

// posted returns the first message that has no receive.
func (c *Channel) posted() uint64 { return c.recvsDone + uint64(c.recvs.Len()) }

// creditMemory eager messages may pass before credit stops coming unasked.
// NCCL follows many a large message with an empty one.
const creditMemory = 3

// grant sends credit when it is due. While the peer's messages use credit, that
// is once it would double what they have left, so a deep queue of receives
// costs few frames and a shallow one no delay. While they are eager, it is when
// the peer asks or has used half its window.
func (c *Channel) grant() {
	posted := c.posted()
	doubles := c.credited+creditMemory >= c.recvsDone && posted+c.recvsDone >= 2*c.granted
	if c.err == nil && posted > c.granted && (doubles || c.wanted > c.granted || c.recvsDone >= c.granted+wire.EagerWindow/2) {
		c.granted = posted
		c.link.frames.control(wire.Header{Kind: wire.Credit, Channel: c.id, Seq: posted}, nil, nil)
	}
}

// allows checks that the peer was entitled to send a chunk.
func (c *Channel) allows(h *wire.Header) error {
	limit := c.granted
	if h.Eager {
		limit += wire.EagerWindow
	}
	if h.Seq < c.recvsDone || h.Seq >= limit {
		return fmt.Errorf("message %d has no credit", h.Seq)
	}
	return nil
}

// claim returns the posted receive that a chunk belongs in, or nil to discard it.
func (c *Channel) claim(h *wire.Header) (*Request, error) {
	r := c.recvs.At(int(h.Seq - c.recvsDone))
	if !r.begun {
		if err := r.begin(h); err != nil {
			c.end(err, err)
			return nil, nil //nolint:nilerr // only this channel is at fault, not the link
		}
	}
	if r.whole || h.Size != r.size || r.claimed+uint64(h.Length) > r.size || (h.Length == 0 && r.size > 0) || (r.aside != nil && uint64(h.Length) != r.size) {
		return nil, fmt.Errorf("the chunks of message %d do not add up", h.Seq)
	}
	if r.aside != nil && !h.Placed {
		r.buf, r.region, r.advertised, r.wentAside = r.aside, nil, false, true
	}
	if r.claimed += uint64(h.Length); h.Size > smallMessage && !h.Eager {
		c.link.reconnect.widen()
	}
	if !h.Eager {
		c.credited = max(c.credited, h.Seq+1)
	}
	return r, nil
}

func (r *Request) begin(h *wire.Header) (err error) {
	if r.Choose != nil {
		if r.buf, err = r.Choose(h.Tag); err == nil && !r.advertised {
			err = r.locate()
		}
		if err != nil {
			return err
		}
	}
	if h.Size > uint64(len(r.buf)) {
		return fault.Usage.Errorf("a message of %d bytes was sent to a receive of %d", h.Size, len(r.buf))
	}
	r.begun, r.size, r.tag = true, h.Size, h.Tag
	return nil
}

// fill takes a whole eager message that had no receive when it began to arrive.
func (c *Channel) fill(h *wire.Header, message []byte, on *metrics.Traffic) error {
	if err := c.allows(h); err != nil {
		return err
	}
	if h.Seq >= c.posted() {
		if c.parked == nil {
			c.parked = map[uint64]*frame{}
		}
		c.parked[h.Seq] = c.link.frames.copyFrame(*h, message, nil)
		c.parked[h.Seq].cameOn = on
		return nil
	}
	r, err := c.claim(h)
	if r == nil {
		return err
	}
	var failed error
	if c.link.store(r.onGPU(), r.buf, message, r.Watched, &failed); r.Done() {
		return nil // the channel has ended meanwhile
	}
	if r.err = failed; failed != nil {
		c.end(failed, failed)
	}
	on.Received.Add(h.Size)
	c.arrived(r, h.Size)
	return nil
}

// arrived counts a chunk that is in place. Messages complete in order, so a
// small one never overtakes a large one on another connection.
func (c *Channel) arrived(r *Request, n uint64) {
	r.advance(n)
	for c.recvs.Len() > 0 && c.recvs.At(0).whole {
		c.recvsDone++
		next := c.recvs.Pop()
		next.complete(next.err)
	}
	c.grant()
}
