package link

import (
	"bytes"
	"context"
	"slices"
	"time"

	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/awake"
	"github.com/hetlink/hetlink/internal/fault"
	"github.com/hetlink/hetlink/internal/logging"
)

// How a channel ends when nothing went wrong. A peer's abort is a *wire.Reason.
var (
	ErrClosed     = fault.Usage.Errorf("the channel is closed")
	ErrPeerClosed = fault.Remote.Errorf("the peer closed the channel")
)

func (c *Channel) onClose(peerHas uint64, reason []byte) {
	c.peerHas = peerHas
	c.peerKnows()
	if len(reason) == 0 {
		c.end(ErrPeerClosed, nil)
	} else {
		cause := wire.ParseReason(reason)
		for _, member := range c.family {
			member.end(cause, nil)
		}
	}
}

func (c *Channel) isTold() bool {
	select {
	case <-c.told:
		return true
	default:
		return false
	}
}

func (c *Channel) peerKnows() {
	if !c.isTold() {
		close(c.told)
	}
}

// end gives the channel its sticky error and tells the peer. The caller holds mu.
func (c *Channel) end(err, reason error) {
	if c.err != nil {
		return
	}
	l := c.link
	c.err = err
	delete(l.channels.byID, c.id)
	if c.recvs.Len() > 0 {
		c.parked = nil // they would follow a gap
	}
	var payload []byte
	if reason != nil {
		payload = wire.AppendReason(nil, reason)
	}
	l.channels.closing++
	l.frames.control(wire.Header{Kind: wire.Close, Channel: c.id, Seq: c.recvsDone}, payload, c)
	connections := slices.Clone(l.conns.live)
	l.node.host.Running.Go(func() { c.release(connections) })
	for i := 0; i < len(c.family) && reason != nil; i++ {
		c.family[i].end(err, reason)
	}
}

// release takes the channel's buffers from the connections, and only then
// completes their requests.
func (c *Channel) release(connections []*connection) {
	l := c.link
	for _, s := range connections {
		s.reading.Lock()
		s.writing.Lock()
		l.mu.Lock()
		if s.in.channel == c {
			s.in.unclaim()
		}
		if !c.isTold() { // or the peer discards the channel's chunks anyway
			s.revoke(c)
		}
		switch {
		case s.current == nil || s.current.channel != c:
		case s.out.placing || s.out.source != nil:
			s.lose(errRevoked)
		default:
			// The frame must be finished, and with its real bytes.
			s.out.payload, s.out.lent = bytes.Clone(s.out.payload), false
		}
		l.mu.Unlock()
		s.writing.Unlock()
		s.reading.Unlock()
	}
	c.outlastLoans()
	l.mu.Lock()
	defer l.unlock()
	// The Close may have overtaken acknowledgements on other connections.
	for c.sends.Len() > 0 && c.sends.At(0).seq < c.peerHas {
		r := c.sends.Pop()
		l.conns.current().Traffic.Sent.Add(r.size - r.moved)
		r.complete(nil)
	}
	for _, region := range c.regions {
		region.withdraw(c)
	}
	c.undelivered = c.sends.Len() > 0 || (c.eagerOut > 0 && c.peerHas < c.nextSeq)
	for c.sends.Len() > 0 {
		c.sends.Pop().complete(c.err)
	}
	for c.recvs.Len() > 0 {
		c.recvs.Pop().complete(c.err)
	}
	close(c.done)
}

// Done is closed when the channel has ended and holds no buffer.
func (c *Channel) Done() <-chan struct{} { return c.done }

// Err returns why the channel ended, or nil.
func (c *Channel) Err() error {
	c.link.mu.Lock()
	defer c.link.mu.Unlock()
	return c.err
}

// Abort ends the channel now, with an error for both sides. It needs no peer,
// and returns once the channel holds no buffer.
func (c *Channel) Abort(reason error) {
	c.Fail(reason)
	<-c.done
}

// Fail is Abort without the wait.
func (c *Channel) Fail(reason error) {
	c.link.mu.Lock()
	defer c.link.unlock()
	c.end(reason, reason)
}

// Cut is Fail with a goodbye in place of an error, and so leaves the channel's siblings alone.
func (c *Channel) Cut() {
	c.link.mu.Lock()
	defer c.link.unlock()
	c.end(ErrClosed, nil)
}

// Close delivers what was sent, says goodbye, and waits until the peer has heard it, or an
// earlier Abort. It waits for a live peer until ctx ends, and returns an error if a send was not delivered.
func (c *Channel) Close(ctx context.Context) error {
	defer c.BeginClose()()
	c.drain(ctx)
	select {
	case <-c.told:
	case <-c.link.ctx.Done():
	case <-ctx.Done():
	}
	if c.undelivered {
		return c.err
	}
	return nil
}

// BeginClose tells the peer that no more receives will be posted, so that two sides that
// close do not wait for each other. Until done is called it warns of a peer that is late.
func (c *Channel) BeginClose() (done func()) {
	c.link.mu.Lock()
	defer c.link.unlock()
	if c.err == nil && !c.final {
		c.final, c.granted = true, c.posted()
		c.link.frames.control(wire.Header{Kind: wire.Credit, Channel: c.id, Seq: c.granted, Tag: wire.FinalCredit}, nil, nil)
		c.endIfDeserted()
	}
	return awake.Remind(c.link.node.host.Timeout, func(waited time.Duration) {
		if c.Err() == nil {
			logging.Log.Warn("still waiting for a peer to receive what was sent, before closing", "peer", c.Peer(), "after", waited)
		}
	})
}

// BoundIfOwn limits a wait to the time-out if the peer is this process, whose only thread may be the one that waits.
func (c *Channel) BoundIfOwn(ctx context.Context) (context.Context, context.CancelFunc) {
	if c.link.paths.caller.Load() == c.link.node.host.ID {
		return c.link.node.host.Bounded(ctx, 0)
	}
	return ctx, func() {}
}

var errDeserted = fault.Remote.Errorf("both sides closed before every message was received")

// endIfDeserted is for a caller that holds mu.
func (c *Channel) endIfDeserted() {
	if c.final && c.finalCredit && c.eagerOut == 0 && c.sends.Len() > 0 && c.sends.At(0).seq >= c.credit {
		c.end(errDeserted, errDeserted)
	}
}

// lastWords is how long an exiting process waits for a peer that is owed no data.
const lastWords = 100 * time.Millisecond

// Leave is Close for a process that is exiting. It gives up at once on sends
// that their owner should have waited for, and soon on the rest if it is failing.
func (c *Channel) Leave(failing bool) {
	c.link.mu.Lock()
	if slices.ContainsFunc(c.sends.Items(), func(r *Request) bool { return !r.Detached }) {
		err := fault.Remote.Errorf("the peer exited with sends in flight")
		c.end(err, err)
	}
	c.link.unlock()
	defer c.BeginClose()()
	if !failing {
		c.drain(context.Background())
	}
	ctx, cancel := awake.WithTimeout(context.Background(), lastWords, context.DeadlineExceeded)
	defer cancel()
	_ = c.Close(ctx) // nobody is left to tell
}

// drain ends the channel once its sends have arrived, or when ctx ends.
func (c *Channel) drain(ctx context.Context) {
	for !c.endIfDrained() {
		select {
		case <-c.drained:
		case <-c.done:
		case <-ctx.Done():
			c.Abort(fault.Remote.Errorf("closed before every message was received: %w", context.Cause(ctx)))
		}
	}
	<-c.done
}

func (c *Channel) endIfDrained() (ended bool) {
	c.link.mu.Lock()
	defer c.link.unlock()
	if c.sends.Len()+c.eagerOut == 0 {
		c.end(ErrClosed, nil)
	} else if c.err == nil {
		c.link.frames.control(wire.Header{Kind: wire.Want, Channel: c.id}, nil, nil) // eager messages are acknowledged late
	}
	return c.err != nil
}
