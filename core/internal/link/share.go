package link

import (
	"context"

	"github.com/hetlink/hetlink/core/internal/mem"
	"github.com/hetlink/hetlink/core/internal/sys"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// Share passes a segment from the dialer of a channel on a local lane to its
// acceptor, who takes it with Shared.
func (c *Channel) Share(ctx context.Context, segment *mem.Segment) error {
	l := c.link
	ctx, cancel := l.node.bounded(ctx)
	defer cancel()
	socket, err := sys.Dial(ctx, l.route)
	if err != nil {
		return err
	}
	defer socket.Close()
	return socket.Within(ctx, func() error {
		if _, err := l.node.greet(socket, l.key, wire.Hello{Purpose: wire.ShareSegment, Node: l.peer.node, Number: c.id}); err != nil {
			return err
		}
		return segment.Send(socket)
	})
}

// Shared maps the segment of the given size that the dialer passed to Share.
func (c *Channel) Shared(ctx context.Context, size int) (segment *mem.Segment, err error) {
	ctx, cancel := c.link.node.bounded(ctx)
	defer cancel()
	select {
	case socket := <-c.segments:
		defer socket.Close()
		if err = socket.Within(ctx, func() (err error) {
			segment, err = mem.Receive(socket, size)
			return err
		}); err != nil && segment != nil {
			segment.Close()
			segment = nil
		}
		return segment, err
	case <-c.done:
		return nil, c.Err()
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

// offerSegment hands a socket to the Shared call of its channel.
func (l *link) offerSegment(ctx context.Context, id uint32, socket *sys.Socket) error {
	l.mu.Lock()
	c := l.channels[id]
	l.mu.Unlock()
	if c == nil {
		return ErrClosed
	}
	select {
	case c.segments <- socket:
		return nil
	case <-c.done:
		return ErrClosed
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
