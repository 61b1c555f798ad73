package link

import (
	"context"
	"crypto/hmac"
	"errors"
	"fmt"

	"github.com/hetlink/hetlink/core/internal/handshake"
	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/sys"
)

// channelTable holds a link's open channels.
type channelTable struct {
	link        *link
	byID        map[uint32]*Channel
	lastChannel uint32
	closing     int // Close frames that the peer has yet to acknowledge
}

// maxSiblings may be opened with one channel.
const maxSiblings = 7

// add returns a new channel, whose siblings have the next ids of its side.
func (t *channelTable) add(id uint32, siblings int) *Channel {
	family := make([]*Channel, 1+siblings)
	for i := range family {
		family[i] = &Channel{
			link: t.link, id: id + 2*uint32(i), family: family, opened: make(chan struct{}), done: make(chan struct{}), told: make(chan struct{}),
			drained: lane.NewBell(), sides: make(chan *sys.Socket),
		}
		t.byID[family[i].id] = family[i]
	}
	return family[0]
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
func (t *channelTable) open(ctx context.Context, secret wire.Key, siblings int) (*Channel, error) {
	l := t.link
	l.mu.Lock()
	if l.ctx.Err() != nil {
		l.mu.Unlock()
		return nil, context.Cause(l.ctx)
	}
	c := t.add((t.lastChannel+1)<<1|t.parity(), siblings)
	t.lastChannel += 1 + uint32(siblings)
	transcript := wire.ChannelTranscript(l.key, c.id)
	c.proof = secret.Prove(wire.LabelAccept, transcript)
	l.frames.control(wire.Header{Kind: wire.Open, Channel: c.id, Size: uint64(siblings), Tag: secret.ID()}, secret.Prove(wire.LabelOpen, transcript), nil)
	l.unlock()
	select {
	case <-c.opened:
		return c, nil
	case <-ctx.Done():
		c.Abort(context.Cause(ctx))
		return nil, context.Cause(ctx)
	case <-c.done:
	}
	switch err := c.Err(); {
	case c.proof == nil: // it opened, and has ended since
		return c, nil
	case errors.As(err, new(*wire.Reason)):
		return nil, ErrNotListening
	default:
		return nil, err
	}
}

// onOpen handles an Open. The caller holds mu.
func (t *channelTable) onOpen(h *wire.Header, proof []byte) error {
	l, id, keyID := t.link, h.Channel, h.Tag
	for i := range uint32(min(h.Size, maxSiblings)) + 1 {
		if id%2 == t.parity() || h.Size > maxSiblings || t.byID[id+2*i] != nil {
			return fmt.Errorf("channel %d cannot be opened", id+2*i)
		}
	}
	if err := l.ctx.Err(); err != nil {
		return err
	}
	c, ls, transcript := t.add(id, int(h.Size)), l.node.listener(keyID), wire.ChannelTranscript(l.key, id)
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
