package link

import (
	"errors"
	"time"

	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// A chunk that is sent by reference is read from its buffer at any time until the peer has it, and neither a
// reset nor anything else recalls the packets that are on their way. So such a loan has a term, which
// both sides can keep without comparing their clocks:
//
//	the receiver  puts its clock in each acknowledgement
//	the sender    repeats the latest of those stamps in the chunk, and after an abort keeps the buffer for the term
//	the receiver  takes no byte that it reads more than the term after the stamp; it drops the connection, and gets a copy
//
// A checksum would need no term, but costs the net plugin a fifth of its rate.

// slowFor is how long a link copies after a chunk has come close to the term.
const slowFor = time.Minute

var errOverdue = errors.New("a chunk that was sent by reference came too late")

// pace says whether a link's chunks are likely to arrive within the term. The link's mu guards it.
type pace struct {
	stamp                uint32
	stampedAt, slowUntil time.Duration
	lastChunkWasQuick    bool
}

func stampNow() uint32 { return uint32(metrics.Now() / time.Millisecond) }

func isOverdue(h *wire.Header) bool {
	return h.Lent && time.Duration(stampNow()-h.Stamp)*time.Millisecond >= wire.LoanTerm-time.Millisecond
}

// lend decides whether a large chunk goes by reference.
func (s *connection) lend(f *frame, h *wire.Header) bool {
	if f.request.Steady {
		return true
	}
	c, now := &s.link.striper.pace, metrics.Now()
	if f.sentAt = now; c.lastChunkWasQuick && now >= c.slowUntil && now-c.stampedAt < wire.LoanTerm/4 {
		h.Lent, h.Stamp, f.channel.lentUntil = true, c.stamp, now+wire.LoanTerm
	}
	return h.Lent
}

func (c *pace) onChunkAcknowledged(sentAt time.Duration) {
	now := metrics.Now()
	if c.lastChunkWasQuick = now-sentAt < wire.LoanTerm/16; now-sentAt > wire.LoanTerm/2 {
		c.slowUntil = now + slowFor
	}
}

// outlastLoans returns once the peer will take no more of an ended channel's bytes.
func (c *Channel) outlastLoans() {
	c.link.mu.Lock()
	left, lends := c.lentUntil-metrics.Now(), c.sends.Len() > 0
	if c.link.mu.Unlock(); lends && left > 0 {
		select {
		case <-c.told:
		case <-time.After(left):
		}
	}
}
