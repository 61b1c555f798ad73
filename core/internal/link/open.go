package link

import (
	"context"
	"crypto/hmac"
	"errors"
	"fmt"

	"github.com/hetlink/hetlink/core/internal/handshake"
	"github.com/hetlink/hetlink/core/internal/sys"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// channelTable holds a link's open channels.
type channelTable struct {
	link        *link
	byID        map[uint32]*Channel
	lastChannel uint32
	closing     int // Close frames that the peer has yet to acknowledge
}

func (t *channelTable) add(id uint32) *Channel {
	c := &Channel{
		link: t.link, id: id, opened: make(chan struct{}), done: make(chan struct{}), told: make(chan struct{}),
		drained: make(chan struct{}, 1), sides: make(chan *sys.Socket),
	}
	t.byID[id] = c
	return c
}

// parity is that of the ids of the channels that this side opens.
func (t *channelTable) parity() uint32 {
	if t.link.dialer {
		return 0
	}
	return 1
}

// open starts a channel. Both sides prove the listener's secret again, because
// the link may have been made with another's.
func (t *channelTable) open(ctx context.Context, secret wire.Key) (*Channel, error) {
	l := t.link
	l.mu.Lock()
	if l.ctx.Err() != nil {
		l.mu.Unlock()
		return nil, context.Cause(l.ctx)
	}
	t.lastChannel++
	c := t.add(t.lastChannel<<1 | t.parity())
	transcript := wire.ChannelTranscript(l.key, c.id)
	c.proof = secret.Prove(wire.LabelAccept, transcript)
	l.frames.control(wire.Header{Kind: wire.Open, Channel: c.id, Tag: secret.ID()}, secret.Prove(wire.LabelOpen, transcript), nil)
	l.unlock()
	select {
	case <-c.opened:
		return c, nil
	case <-c.done:
		return c.ifEverOpened()
	case <-ctx.Done():
		c.Abort(context.Cause(ctx))
		return nil, context.Cause(ctx)
	}
}

// ifEverOpened tells a refusal from a channel that opened and has ended since.
func (c *Channel) ifEverOpened() (*Channel, error) {
	var refusal *wire.Reason
	switch err := c.Err(); {
	case c.proof == nil:
		return c, nil
	case errors.As(err, &refusal):
		return nil, ErrNotListening
	default:
		return nil, err
	}
}

// onOpen handles an Open. The caller holds mu.
func (t *channelTable) onOpen(id uint32, keyID uint64, proof []byte) error {
	l := t.link
	if id%2 == t.parity() || t.byID[id] != nil {
		return fmt.Errorf("channel %d cannot be opened", id)
	}
	if err := l.ctx.Err(); err != nil {
		return err
	}
	c, ls, transcript := t.add(id), l.node.listener(keyID), wire.ChannelTranscript(l.key, id)
	if ls == nil || !hmac.Equal(proof, ls.secret.Prove(wire.LabelOpen, transcript)) || !ls.offer(c) {
		c.end(ErrNotListening, ErrNotListening)
		return nil
	}
	l.frames.control(wire.Header{Kind: wire.Accept, Channel: id}, ls.secret.Prove(wire.LabelAccept, transcript), nil)
	return nil
}

func (c *Channel) onAccept(proof []byte) error {
	if c.proof == nil || !hmac.Equal(proof, c.proof) {
		return handshake.ErrNoProof
	}
	c.proof = nil
	close(c.opened)
	return nil
}
