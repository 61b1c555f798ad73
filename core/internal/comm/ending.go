package comm

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/spin"
	"github.com/hetlink/hetlink/internal/awake"
	"github.com/hetlink/hetlink/internal/fault"
)

// abortGoodbye is how long Abort stays for its peers to hear why. No result depends on it.
const abortGoodbye = 250 * time.Millisecond

// Close waits for the calls in flight, says goodbye and frees everything.
func (c *Communicator) Close() error {
	err := c.Flush(true)
	if c.health.failure() != nil {
		c.health.release()
	}
	c.leave(c.peers.Node.Timeout())
	c.free()
	return err
}

// Abort releases the calls in flight, whose results are then undefined, and
// frees everything. It needs no peer, and any thread may call it at any time.
func (c *Communicator) Abort() {
	c.interrupt("aborted the communicator")
	c.health.release()
	c.leave(abortGoodbye)
	c.free()
}

// Exit is Close, or Abort if the process is failing, for a process that is
// about to exit and whose GPU driver may be half gone.
func (c *Communicator) Exit(failing bool) {
	if !failing && c.calling.TryLock() {
		_ = c.flush(true) // it has been logged
		c.calling.Unlock()
	}
	c.interrupt("exited")
	if _, stuck := c.health.island.Shut(); !stuck { // or its call would never let us leave
		c.leave(abortGoodbye)
	}
}

// Revoke releases the calls in flight and refuses new ones. The communicator can still be split, shrunk or closed.
func (c *Communicator) Revoke() error {
	if c.journal.final.Load() || c.health.revoked.Swap(true) {
		return fault.Argument.Errorf("the communicator has been revoked or finalized already")
	}
	c.interrupt("revoked the communicator")
	c.health.release()
	c.health.forgive(true)
	return nil
}

// interrupt fails the communicator only if it cuts a call short. Otherwise
// this rank simply leaves, and those that are still finishing are undisturbed.
func (c *Communicator) interrupt(what string) {
	busy := !c.calling.TryLock()
	if e := c.executor; !busy {
		busy = e != nil && !c.health.hasLeft() && (e.Pending() || (e.Replayable() && !e.Idle()))
		c.calling.Unlock()
	}
	if busy {
		_ = c.health.fail(fault.Remote.Errorf("%s %s during a collective", c.peers.Name(c.topology.Rank), what))
	}
}

// leave stops the queue and the proxy, and ends the channels.
func (c *Communicator) leave(patience time.Duration) {
	h := c.health
	c.status.Signal(gpu.Abort)
	c.leaving.Do(func() {
		c.peers.Leave(cmp.Or(h.failure(), c.peers.Blame(c.topology.Rank, link.ErrPeerClosed)))
		c.calling.Lock()
		h.markLeft()
		c.leaveTiming()
		if c.calling.Unlock(); c.seat != nil {
			c.seat.Leave()
		}
		c.connectors.Proxy.Step() // for a notice that the pool has not seen
		c.audit.report()

		ctx, cancel := awake.WithTimeout(context.Background(), patience, context.DeadlineExceeded)
		defer cancel()
		var closing sync.WaitGroup
		for _, channel := range c.connectors.Channels() {
			closing.Go(func() {
				if failure := h.failure(); failure != nil {
					channel.Abort(failure)
				}
				_ = channel.Close(ctx) // a peer that is gone needs no goodbye
			})
		}
		closing.Wait()
	})
}

func (c *Communicator) free() {
	c.freeing.Do(func() {
		c.Account()
		unused := func() {
			if c.scratch.Free(); c.streamless != nil {
				c.streamless.staging.Free()
			}
			if c.experts != nil {
				c.experts.free()
			}
			c.status.Close() // first, since it reads the FIFOs
			c.connectors.Free()
			c.health.island.End(false) // last, because a library waits for its graphs and its other ranks
		}
		gpu.Release(func() {
			if c.executor == nil {
				unused()
			} else {
				c.executor.Close(unused)
			}
		})
	})
}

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
