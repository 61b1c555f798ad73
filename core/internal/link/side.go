package link

import (
	"context"
	"errors"

	"github.com/hetlink/hetlink/core/internal/mem"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/awake"
	"github.com/hetlink/hetlink/internal/sys"
)

// SideSocket returns an authenticated Unix socket to the peer, which can carry
// descriptors. Both ends of a channel on a local lane call it at the same point
// among their messages. A failure leaves the channel as it was.
func (c *Channel) SideSocket(ctx context.Context) (*sys.Socket, error) {
	if !c.link.dialer {
		return c.takeSide(ctx)
	}
	socket, err := c.dialSide(ctx)
	if err != nil {
		return nil, errors.Join(err, c.Tell(ctx, wire.TagSide, wire.AppendReason(nil, err)))
	}
	if err := c.Tell(ctx, wire.TagSide, nil); err != nil {
		socket.Close()
		return nil, err
	}
	return socket, nil
}

func (c *Channel) dialSide(ctx context.Context) (*sys.Socket, error) {
	l := c.link
	ctx, cancel := l.node.host.Bounded(ctx, 0)
	defer cancel()
	socket, err := sys.Dial(ctx, l.reconnect.addr)
	if err != nil {
		return nil, err
	}
	if err := socket.Within(ctx, func() error {
		_, err := l.node.host.Greet(socket, l.key, wire.Hello{Purpose: wire.SideSocket, Node: l.reconnect.peer.node, Number: c.id})
		return err
	}); err != nil {
		socket.Close()
		return nil, err
	}
	return socket, nil
}

func (c *Channel) takeSide(ctx context.Context) (*sys.Socket, error) {
	switch tag, reason, err := c.Hear(ctx, wire.MaxReason); {
	case err != nil:
		return nil, err
	case tag != wire.TagSide:
		return nil, wire.ErrMalformed
	case len(reason) > 0:
		return nil, errors.New("in the peer: " + wire.ParseReason(reason).Error())
	}
	ctx, cancel := c.link.node.host.Bounded(ctx, 0)
	defer cancel()
	select {
	case socket := <-c.sides:
		return socket, nil
	case <-c.done:
		return nil, c.Err()
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

// offerSide hands a socket to the SideSocket call of its channel.
func (t *channelTable) offerSide(ctx context.Context, id uint32, socket *sys.Socket) error {
	t.link.mu.Lock()
	c := t.byID[id]
	t.link.mu.Unlock()
	if c == nil {
		return ErrClosed
	}
	select {
	case c.sides <- socket:
		return nil
	case <-c.done:
		return ErrClosed
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// ShareSegment passes a new segment on a side socket, from the end that makes it to the other.
func (c *Channel) ShareSegment(ctx context.Context, size int, makes bool) (segment *mem.Segment, err error) {
	socket, err := c.SideSocket(ctx)
	if err != nil {
		return nil, err
	}
	defer socket.Close()
	ctx, cancel := awake.WithTimeout(ctx, c.link.node.host.Timeout, context.DeadlineExceeded)
	defer cancel()
	if err = socket.Within(ctx, func() (err error) {
		if !makes {
			segment, err = mem.Receive(socket, size)
		} else if segment, err = mem.NewShared(size); err == nil {
			err = segment.Send(socket)
		}
		return err
	}); err != nil && segment != nil {
		segment.Close()
		segment = nil
	}
	return segment, err
}
