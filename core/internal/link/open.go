package link

import (
	"context"
	"crypto/hmac"
	"errors"
	"fmt"

	"github.com/hetlink/hetlink/core/internal/sys"
	"github.com/hetlink/hetlink/core/internal/wire"
)

func (l *link) newChannel(id uint32) *Channel {
	c := &Channel{
		link: l, id: id, opened: make(chan struct{}), done: make(chan struct{}), told: make(chan struct{}),
		drained: make(chan struct{}, 1), sides: make(chan *sys.Socket),
	}
	l.channels[id] = c
	return c
}

// parity is that of the ids of the channels that this side opens.
func (l *link) parity() uint32 {
	if l.dialer {
		return 0
	}
	return 1
}

// open starts a channel. Both sides prove the listener's secret again, because
// the link may have been made with another's.
func (l *link) open(ctx context.Context, secret wire.Key) (*Channel, error) {
	l.mu.Lock()
	if l.ctx.Err() != nil {
		l.mu.Unlock()
		return nil, context.Cause(l.ctx)
	}
	l.lastChannel++
	c := l.newChannel(l.lastChannel<<1 | l.parity())
	transcript := wire.ChannelTranscript(l.key, c.id)
	c.proof = secret.Prove(wire.LabelAccept, transcript)
	l.control(wire.Header{Kind: wire.Open, Channel: c.id, Tag: secret.ID()}, secret.Prove(wire.LabelOpen, transcript), nil)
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
func (l *link) onOpen(id uint32, keyID uint64, proof []byte) error {
	if id%2 == l.parity() || l.channels[id] != nil {
		return fmt.Errorf("channel %d cannot be opened", id)
	}
	if err := l.ctx.Err(); err != nil {
		return err
	}
	c, ls, transcript := l.newChannel(id), l.node.listener(keyID), wire.ChannelTranscript(l.key, id)
	if ls == nil || !hmac.Equal(proof, ls.secret.Prove(wire.LabelOpen, transcript)) || !ls.offer(c) {
		c.end(ErrNotListening, ErrNotListening)
		return nil
	}
	l.control(wire.Header{Kind: wire.Accept, Channel: id}, ls.secret.Prove(wire.LabelAccept, transcript), nil)
	return nil
}

func (c *Channel) onAccept(proof []byte) error {
	if c.proof == nil || !hmac.Equal(proof, c.proof) {
		return errNoProof
	}
	c.proof = nil
	close(c.opened)
	return nil
}
