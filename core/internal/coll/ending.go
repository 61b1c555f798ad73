package coll

import (
	"cmp"
	"context"
	"sync"
	"time"

	"github.com/hetlink/hetlink/core/internal/fault"
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/spin"
)

// abortGoodbye is how long Abort gives its neighbours to hear of it.
const abortGoodbye = 250 * time.Millisecond

// Flush waits until every call has ended. It fails the communicator if they
// make no progress for the time-out.
func (c *Communicator) Flush() error {
	c.calling.Lock()
	defer c.calling.Unlock()
	return c.flush()
}

func (c *Communicator) flush() error {
	if c.isForgiven() {
		return nil
	}
	if c.hasLeft() {
		return c.failure()
	}
	var backoff spin.Backoff
	defer backoff.Reset()
	neighbours := c.neighbours() // routes are added only under calling
	for seen := c.progress(neighbours); c.pending() || !c.queue.Idle(); backoff.Pause() {
		if err := c.trouble(); err != nil {
			return err
		}
		if now := c.progress(neighbours); now != seen {
			seen = now
			backoff.Reset()
		}
		if backoff.Waited() > c.timeout {
			return c.fail(fault.Remote.Errorf("%s gave up on a collective that made no progress for %v while the communicator was closing",
				c.name(c.rank), c.timeout))
		}
	}
	return c.cutShort()
}

// cutShort is for one who has seen the calls end: those that an abort releases count as done too.
func (c *Communicator) cutShort() error {
	if c.status.Control.Load()&gpu.Abort == 0 {
		return nil
	}
	return c.failure()
}

// trouble is diagnose for one who waits. A script may be stuck where no ring shows it.
func (c *Communicator) trouble() error {
	if c.script.archipelago != nil && c.needsEveryRank {
		_ = c.Err() // which makes it sticky
	}
	return c.diagnose()
}

// progress returns a number that changes whenever a chunk moves.
func (c *Communicator) progress(neighbours []*neighbour) uint64 {
	sum := c.status.Done.Load()
	for _, n := range neighbours {
		if n.ring.Segment != nil {
			sum += n.ring.Progress()
		}
	}
	return sum
}

// Close waits for the calls in flight, says goodbye and frees everything.
func (c *Communicator) Close() error {
	err := c.Flush()
	if c.failure() != nil {
		c.release()
	}
	c.leave(c.timeout)
	c.free()
	return err
}

// Abort releases the calls in flight, whose results are then undefined, and
// frees everything. It needs no peer, and any thread may call it at any time.
func (c *Communicator) Abort() {
	c.interrupt("aborted the communicator")
	c.release()
	c.leave(abortGoodbye)
	c.free()
}

// Exit is Close, or Abort if the process is failing, for a process that is
// about to exit and whose GPU driver may be half gone.
func (c *Communicator) Exit(failing bool) {
	if !failing && c.calling.TryLock() {
		_ = c.flush() // it has been logged
		c.calling.Unlock()
	}
	c.interrupt("exited")
	if _, stuck := c.island.shut(); !stuck { // or its call would never let us leave
		c.leave(abortGoodbye)
	}
}

// interrupt fails the communicator only if it cuts a call short. Otherwise
// this rank simply leaves, and those that are still finishing are undisturbed.
func (c *Communicator) interrupt(what string) {
	busy := !c.calling.TryLock()
	if !busy {
		busy = !c.hasLeft() && (c.pending() || (c.queue != nil && c.queue.Replayable() && !c.queue.Idle()))
		c.calling.Unlock()
	}
	if busy {
		_ = c.fail(fault.Remote.Errorf("%s %s during a collective", c.name(c.rank), what))
	}
}

// stopQueue lets what the island's library has queued run on half a result. So
// after a failure it first gives the other ranks time to hear, and hold their streams.
func (c *Communicator) stopQueue() {
	c.mu.Lock()
	since := time.Since(c.failedAt)
	c.mu.Unlock()
	if c.script.hasLibraries() && !c.script.alone() && since < abortGoodbye {
		time.Sleep(abortGoodbye - since)
	}
	c.control(gpu.Abort)
}

// release ends the waiting of every call in flight.
func (c *Communicator) release() {
	if c.stopQueue(); c.island.joined.Load() != nil {
		gpu.Release(func() { c.endIsland(true) })
	}
}

// leave stops the queue and the engine, and ends the channels.
func (c *Communicator) leave(patience time.Duration) {
	c.stopQueue()
	c.leaving.Do(func() {
		c.depart(cmp.Or(c.failure(), blame(c.name(c.rank), link.ErrPeerClosed)))
		c.listener.Close()
		c.calling.Lock()
		c.markLeft()
		c.calling.Unlock()
		close(c.stopping)
		c.engine.Wait()

		ctx, cancel := context.WithTimeout(context.Background(), patience)
		defer cancel()
		var closing sync.WaitGroup
		for _, channel := range c.channels() {
			closing.Go(func() {
				if failure := c.failure(); failure != nil {
					channel.Abort(failure)
				}
				_ = channel.Close(ctx) // a neighbour that is gone needs no goodbye
			})
		}
		closing.Wait()
	})
}

// neighbours lists those whose rings this rank writes first, and so imports before what it lends.
func (c *Communicator) neighbours() []*neighbour {
	written, read := []*neighbour{&c.to}, []*neighbour{&c.from}
	for way, r := range c.routes {
		if way.Sends() {
			written = append(written, &r.neighbour)
		} else {
			read = append(read, &r.neighbour)
		}
	}
	return append(written, read...)
}

func (c *Communicator) channels() (channels []*link.Channel) {
	for _, n := range c.neighbours() {
		if n.channel != nil {
			channels = append(channels, n.channel)
		}
	}
	return channels
}

func (c *Communicator) free() {
	c.freeing.Do(func() {
		c.Account()
		unused := func() {
			c.scratch()
			if c.streamless != nil {
				c.streamless.free()
			}
			for _, n := range c.neighbours() {
				n.free()
			}
			c.retireStatus().Close()
			c.endIsland(false) // last, because a library waits for its graphs and its other ranks
		}
		gpu.Release(func() {
			if c.queue == nil {
				unused()
			} else {
				c.queue.Close(unused)
			}
		})
	})
}
