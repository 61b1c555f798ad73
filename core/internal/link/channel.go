package link

import (
	"context"
	"fmt"

	"github.com/hetlink/hetlink/core/internal/fault"
	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/sys"
	"github.com/hetlink/hetlink/core/internal/wire"
)

var errWindow = fault.Usage.Errorf("more than %d requests in flight on a channel", wire.Window)

// Channel carries ordered messages both ways. The nth send fills the nth
// receive, and nothing is sent before that receive is posted, so a channel
// whose reader is slow holds up no other. Any goroutine may call its methods.
type Channel struct {
	link     *link
	id       uint32
	opened   chan struct{}    // the acceptor has proved the secret
	done     chan struct{}    // it has ended and all requests are complete
	told     chan struct{}    // the peer knows that it has ended
	drained  chan struct{}    // the last send completed
	segments chan *sys.Socket // each is about to pass a segment

	// Guarded by the link's mu.
	err         error
	proof       []byte // expected in the Accept
	sends       queue[*Request]
	sendsDone   uint64 // messages before sends
	cutting     uint64 // the first message that is not wholly queued
	credit      uint64 // the first message that may not be sent
	inTurn      bool   // in the link's bulk queue
	peerHas     uint64 // messages that the peer had when it closed
	undelivered bool   // it ended before a send arrived
	recvs       queue[*Request]
	recvsDone   uint64
	granted     uint64 // the credit that the peer has been given
}

// Lane describes the lane that the channel runs on.
func (c *Channel) Lane() lane.Info { return c.link.info }

// Send starts to send buf, which belongs to the channel until r is done. That
// is when the peer has acknowledged every byte, so the sender may then exit.
func (c *Channel) Send(r *Request, buf []byte, tag uint64) error {
	c.link.mu.Lock()
	defer c.link.unlock()
	if err := c.post(&c.sends, r, buf); err != nil {
		return err
	}
	r.size, r.tag = uint64(len(buf)), tag
	c.schedule()
	return nil
}

// Receive posts buf for the next message, which may be shorter.
func (c *Channel) Receive(r *Request, buf []byte) error {
	c.link.mu.Lock()
	defer c.link.unlock()
	if err := c.post(&c.recvs, r, buf); err != nil {
		return err
	}
	c.grant()
	return nil
}

func (c *Channel) post(q *queue[*Request], r *Request, buf []byte) error {
	if c.err != nil {
		return c.err
	}
	if q.len() == wire.Window {
		return errWindow
	}
	r.reset(c, buf)
	q.push(r)
	return nil
}

// grant sends credit once that would at least double what the peer has left.
// A deep queue of receives thus costs few frames, and a shallow one no delay.
func (c *Channel) grant() {
	posted := c.recvsDone + uint64(c.recvs.len())
	if posted > c.granted && posted-c.granted >= c.granted-c.recvsDone {
		c.granted = posted
		c.link.control(wire.Header{Kind: wire.Credit, Channel: c.id, Seq: posted}, nil, nil)
	}
}

// claim returns the receive that a chunk belongs in, or nil to discard it.
func (c *Channel) claim(h *wire.Header) (*Request, error) {
	if h.Seq < c.recvsDone || h.Seq >= c.granted {
		return nil, fmt.Errorf("message %d has no credit", h.Seq)
	}
	r := c.recvs.at(int(h.Seq - c.recvsDone))
	if h.Size > uint64(len(r.buf)) {
		err := fault.Usage.Errorf("a message of %d bytes was sent to a receive of %d", h.Size, len(r.buf))
		c.end(err, err)
		return nil, nil
	}
	if !r.begun {
		r.begun, r.size, r.tag = true, h.Size, h.Tag
	}
	if r.whole || h.Size != r.size || r.claimed+uint64(h.Length) > r.size || (h.Length == 0 && r.size > 0) {
		return nil, fmt.Errorf("the chunks of message %d do not add up", h.Seq)
	}
	if r.claimed += uint64(h.Length); h.Size > smallMessage {
		c.link.widen()
	}
	return r, nil
}

// arrived counts a chunk that is in place. Messages complete in order, so a
// small one never overtakes a large one on another stream.
func (c *Channel) arrived(r *Request, n uint64) {
	c.link.info.Traffic.Received.Add(n)
	r.advance(n)
	for c.recvs.len() > 0 && c.recvs.at(0).whole {
		c.recvsDone++
		c.recvs.pop().complete(nil)
	}
	c.grant()
}

// delivered counts a chunk that the peer has acknowledged.
func (c *Channel) delivered(r *Request, n uint64) {
	c.link.info.Traffic.Sent.Add(n)
	r.advance(n)
	for c.sends.len() > 0 && c.sends.at(0).whole {
		c.sendsDone++
		c.sends.pop().complete(nil)
	}
	if c.sends.len() == 0 {
		signal(c.drained)
	}
}

// Poll makes progress on the caller's thread. While somebody polls, the link's
// own reader stands back; Rest says that the polling has stopped.
func (c *Channel) Poll() { c.link.poll() }

// Rest ends a run of calls to Poll.
func (c *Channel) Rest() { c.link.rest() }

// Tell sends one message and waits until it has arrived.
func (c *Channel) Tell(ctx context.Context, tag uint64, message []byte) error {
	r := new(Request)
	if err := c.Send(r, message, tag); err != nil {
		return err
	}
	return r.sleep(ctx)
}

// Hear waits for one message of at most limit bytes.
func (c *Channel) Hear(ctx context.Context, limit int) (tag uint64, message []byte, err error) {
	r, message := new(Request), make([]byte, limit)
	if err = c.Receive(r, message); err == nil {
		err = r.sleep(ctx)
	}
	if err != nil {
		return 0, nil, err
	}
	return r.Tag(), message[:r.Size()], nil
}
