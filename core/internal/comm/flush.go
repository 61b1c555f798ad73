package comm

import (
	"context"
	"errors"
	"time"

	"github.com/hetlink/hetlink/core/internal/spin"
	"github.com/hetlink/hetlink/internal/awake"
	"github.com/hetlink/hetlink/internal/fault"
)

// Flush waits until every call has ended, for as long as the ranks that those need are alive.
// With final this rank makes no further call, so ranks that wait for one stop waiting.
func (c *Communicator) Flush(final bool) error {
	c.calling.Lock()
	defer c.calling.Unlock()
	return c.flush(final)
}

func (c *Communicator) flush(final bool) error {
	h := c.health
	if h.isForgiven() {
		return nil
	}
	if h.hasLeft() {
		return h.failure()
	}
	if final {
		c.journal.final.Store(true)
	}
	if c.executor.Pending() || !c.executor.Idle() {
		if err := c.awaitCalls(); err != nil {
			return err
		}
	}
	if final {
		c.receipts().await()
	}
	// A root does not wait to hear that the others disagree with it.
	if err := h.diagnose(); errors.Is(err, fault.Usage) && h.failure() != nil {
		return err
	}
	return h.cutShort()
}

func (c *Communicator) awaitCalls() error {
	h, timeout := c.health, c.peers.Node.Timeout()
	ctx, cancel := context.WithCancel(c.peers.Alive)
	defer cancel()
	defer awake.Remind(timeout, func(waited time.Duration) { c.lookForStragglers(ctx, waited) })()
	var backoff spin.Backoff
	defer backoff.Reset()
	for ; c.executor.Pending() || !c.executor.Idle(); backoff.Pause() {
		if h.needsEveryRank || c.topology.HasLibraries() || backoff.Waited() > timeout {
			_ = h.poll() // the ranks between this one and a lost one may be idle
		}
		if err := h.diagnose(); err != nil {
			return err
		}
	}
	return nil
}
