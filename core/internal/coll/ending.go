package coll

import (
	"cmp"
	"context"
	"sync"
	"time"

	"github.com/hetlink/hetlink/core/internal/fault"
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/internal/awake"
)

// abortGoodbye is how long Abort stays for its neighbours to hear why. No result depends on it.
const abortGoodbye = 250 * time.Millisecond

// Close waits for the calls in flight, says goodbye and frees everything.
func (c *Communicator) Close() error {
	err := c.Flush(true)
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
		_ = c.flush(true) // it has been logged
		c.calling.Unlock()
	}
	c.interrupt("exited")
	if _, stuck := c.island.shut(); !stuck { // or its call would never let us leave
		c.leave(abortGoodbye)
	}
}

// Revoke releases the calls in flight and refuses new ones. The communicator can still be split, shrunk or closed.
func (c *Communicator) Revoke() error {
	if c.journal.final.Load() || c.revoked.Swap(true) {
		return fault.Argument.Errorf("the communicator has been revoked or finalized already")
	}
	c.interrupt("revoked the communicator")
	c.release()
	c.forgive(true)
	return nil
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

// release ends the waiting of every call in flight. The library comes last; vouch.go says why.
func (c *Communicator) release() {
	c.control(gpu.Abort)
	c.abortLibrary()
}

// rescue follows a failure. It ends a call that waits inside the library for a rank which will never come, and leaves the streams waiting.
func (c *Communicator) rescue() {
	if c.island.running.Load() {
		c.control(gpu.Hold)
		c.abortLibrary()
	}
}

func (c *Communicator) abortLibrary() {
	if c.island.joined.Load() == nil {
		return
	}
	c.mu.Lock()
	failure, channels := c.failed, c.channels()
	c.mu.Unlock()
	for _, channel := range channels {
		if failure != nil { // or nothing is in flight
			channel.Abort(failure)
		}
	}
	gpu.Release(func() { c.endIsland(true) })
}

// leave stops the queue and the engine, and ends the channels.
func (c *Communicator) leave(patience time.Duration) {
	c.control(gpu.Abort)
	c.leaving.Do(func() {
		c.depart(cmp.Or(c.failure(), blame(c.name(c.rank), link.ErrPeerClosed)))
		c.listener.Close()
		c.calling.Lock()
		c.markLeft()
		c.calling.Unlock()
		close(c.stopping)
		c.engine.Wait()
		c.relay.step() // for a notice that the engine has not seen
		c.reportCalls()

		ctx, cancel := awake.WithTimeout(context.Background(), patience, context.DeadlineExceeded)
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
			c.scratch.free()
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
