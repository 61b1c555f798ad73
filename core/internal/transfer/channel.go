// Package transfer owns channels whose buffers may lie in any vendor's memory.
// It calls link, ipc, gpu and wire.
//
// Each stands on three link channels. One carries the head of every message,
// which for a short message is all of it. The other two carry the bodies of long
// ones, one each way. A short message in host memory stays on the caller's
// thread; all else goes to a worker for its direction, on which no collective depends.
package transfer

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"github.com/hetlink/hetlink/core/internal/fault"
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// lastCopy is how long an exiting process waits for the workers to leave the driver.
const lastCopy = 500 * time.Millisecond

// Buffer is memory whose owner is known.
type Buffer struct {
	GPU           gpu.GPU // nil for the host
	Address, Size uint64
}

// Channel carries ordered messages both ways. Any goroutine may call its methods.
type Channel struct {
	node  *link.Node
	heads *link.Channel
	out   sender
	in    receiver

	ctx      context.Context // ends when all three link channels have
	running  sync.WaitGroup
	stopping sync.Once
}

func newChannel(node *link.Node, heads, out, in *link.Channel) *Channel {
	ctx, cancel := context.WithCancelCause(context.Background())
	c := &Channel{node: node, heads: heads, ctx: ctx}
	c.out.init(c, out)
	c.in.init(c, in)
	c.running.Go(c.out.work)
	c.running.Go(c.in.work)
	var watching sync.WaitGroup
	for _, part := range c.parts() {
		watching.Go(func() {
			<-part.Done()
			if err := part.Err(); !errors.Is(err, link.ErrClosed) && !errors.Is(err, link.ErrPeerClosed) {
				_ = c.fail(err)
			}
		})
	}
	c.running.Go(func() {
		watching.Wait()
		cancel(heads.Err())
	})
	return c
}

// parts lists the heads first. They end first, so theirs is the channel's error.
func (c *Channel) parts() *parts { return &parts{c.heads, c.out.body, c.in.body} }

// fail ends the channel, and returns its first error once the link holds no buffer.
func (c *Channel) fail(err error) error {
	c.parts().abort(err)
	return c.heads.Err()
}

// giveUp is fail for a worker that must go on waiting for its GPU.
func (c *Channel) giveUp(err error) { _ = c.fail(err) }

// blame words an error for this side: the peer's own trouble is a remote one here.
func (c *Channel) blame(err error) error {
	if err == nil { // before reason is allocated
		return nil
	}
	var reason *wire.Reason
	switch {
	case errors.As(err, &reason) && reason.Kind != fault.Usage:
		return fault.Remote.Errorf("%s ended the channel: %s", c.heads.Peer(), reason.Text)
	case errors.Is(err, link.ErrLost):
		return fault.Remote.Errorf("%s was %w", c.heads.Peer(), err)
	}
	return err
}

// Send starts to send a buffer, which belongs to the channel until r is done.
func (c *Channel) Send(r *Request, b Buffer) error { return c.blame(c.out.post(r, b)) }

// Receive posts a buffer for the next message, which may be shorter.
func (c *Channel) Receive(r *Request, b Buffer) error { return c.blame(c.in.post(r, b)) }

// Close delivers what was sent, says goodbye and frees everything. It waits for
// a live peer until ctx ends, and returns an error if a send was not delivered.
func (c *Channel) Close(ctx context.Context) (err error) {
	c.out.shut()
	done := c.heads.BeginClose()
	select {
	case <-c.out.idle:
	case <-ctx.Done():
		_ = c.fail(fault.Remote.Errorf("closed before every message was received: %w", context.Cause(ctx)))
	}
	done()
	for _, part := range c.parts() {
		err = cmp.Or(err, part.Close(ctx))
	}
	c.stop()
	return c.blame(cmp.Or(c.out.undelivered, err))
}

// Abort ends the channel now, with an error for both sides, and frees
// everything. It needs no peer, and returns once the channel holds no buffer.
func (c *Channel) Abort(reason error) {
	_ = c.fail(reason)
	c.stop()
}

// Leave is Close for a process that is exiting. It gives up at once on sends
// that their owner did not wait for.
func (c *Channel) Leave(failing bool) {
	if c.out.posted.Load() > 0 {
		_ = c.fail(fault.Remote.Errorf("it exited with sends in flight"))
	}
	for _, part := range c.parts() {
		part.Leave(failing)
	}
	stopped := make(chan struct{})
	go func() { c.stop(); close(stopped) }()
	select {
	case <-stopped:
	case <-time.After(lastCopy):
	}
}

// stop ends the workers, once the link channels have ended.
func (c *Channel) stop() {
	c.stopping.Do(func() {
		c.out.shut()
		c.in.shut()
		c.running.Wait()
		gpu.Release(func() {
			c.out.stages.free()
			c.in.stages.free()
		})
	})
}
