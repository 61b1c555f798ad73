// Package coll owns communicators: how ranks meet, which plan each runs, and
// what happens when one fails. It calls link, ipc, gpu, mem and wire.
//
// The ranks form a ring. Each reads chunks from one staging ring and writes
// them to another. On one host two neighbours share the ring between them;
// otherwise each has its own, and a relay carries the chunks over a channel.
package coll

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hetlink/hetlink/core/internal/fault"
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/spin"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// abortGoodbye is how long Abort gives its neighbours to hear of it.
const abortGoodbye = 250 * time.Millisecond

var errClosed = fault.Usage.Errorf("the communicator is closed")

// Communicator is one rank's end of a ring.
type Communicator struct {
	place
	members []wire.Member
	timeout time.Duration
	onHost  bool

	from, to neighbour
	status   gpu.Status
	queue    gpu.Queue
	relay    relay
	health

	calling   sync.Mutex // one call at a time; a host rank holds it throughout
	plan      gpu.Plan
	launched  atomic.Uint64 // serial of the last plan
	launching atomic.Bool

	wake     chan struct{} // for the engine
	stopping chan struct{}
	engine   sync.WaitGroup

	leaving, freeing sync.Once
}

func (c *Communicator) run(p gpu.Plan, stream uintptr, needsDst bool) error {
	if err := checkBuffers(&p, needsDst); err != nil {
		return err
	}
	return c.start(p, gpu.Stream{Handle: stream})
}

func (c *Communicator) start(p gpu.Plan, stream gpu.Stream) error {
	c.calling.Lock()
	defer c.calling.Unlock()
	c.plan = p
	if err := c.admit(); err != nil {
		return err
	}
	c.plan.Serial = c.launched.Load() + 1
	// The engine starts first, because under CUDA_LAUNCH_BLOCKING or a profiler
	// the launch returns only when the plan has ended.
	c.launching.Store(true)
	defer c.launching.Store(false)
	select {
	case c.wake <- struct{}{}:
	default:
	}
	if err := c.queue.Run(&c.plan, stream); err != nil {
		if fault.KindOf(err) == fault.Device {
			return c.fail(c.own(err)) // we cannot know how much of it the GPU got
		}
		return err
	}
	if c.plan.Serial != 0 {
		c.launched.Store(c.plan.Serial)
	}
	if c.onHost && c.pending() {
		return c.diagnose()
	}
	return nil
}

// pending reports whether a plan has yet to end. Replayed graphs do not count.
func (c *Communicator) pending() bool { return c.status.Done.Load() < c.launched.Load() }

// Flush waits until every call has ended. It fails the communicator if they
// make no progress for the time-out.
func (c *Communicator) Flush() error {
	c.calling.Lock()
	defer c.calling.Unlock()
	return c.flush()
}

func (c *Communicator) flush() error {
	if c.hasLeft() {
		return c.failure()
	}
	var backoff spin.Backoff
	defer backoff.Reset()
	for seen := c.progress(); c.pending() || !c.queue.Idle(); backoff.Pause() {
		if err := c.diagnose(); err != nil {
			return err
		}
		if now := c.progress(); now != seen {
			seen = now
			backoff.Reset()
		}
		if backoff.Waited() > c.timeout {
			return c.fail(fault.Remote.Errorf("%s gave up on a collective that made no progress for %v while the communicator was closing",
				c.name(c.rank), c.timeout))
		}
	}
	return nil
}

// progress returns a number that changes whenever a chunk moves.
func (c *Communicator) progress() uint64 {
	if c.size == 1 {
		return c.status.Done.Load()
	}
	return c.from.ring.Progress() + c.to.ring.Progress()
}

// Close waits for the calls in flight, says goodbye and frees everything.
func (c *Communicator) Close() error {
	err := c.Flush()
	c.leave(c.timeout)
	c.free()
	return err
}

// Abort releases the calls in flight, whose results are then undefined, and
// frees everything. It needs no peer, and any thread may call it at any time.
func (c *Communicator) Abort() {
	c.interrupt("aborted the communicator")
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
	c.leave(abortGoodbye)
}

// interrupt fails the communicator only if it cuts a call short. Otherwise
// this rank simply leaves, and those that are still finishing are undisturbed.
func (c *Communicator) interrupt(what string) {
	busy := !c.calling.TryLock()
	if !busy {
		busy = !c.hasLeft() && c.pending()
		c.calling.Unlock()
	}
	if busy {
		_ = c.fail(fault.Remote.Errorf("%s %s during a collective", c.name(c.rank), what))
	}
}

// leave stops the queue and the engine, and ends the channels.
func (c *Communicator) leave(patience time.Duration) {
	c.control(gpu.Abort)
	c.leaving.Do(func() {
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

func (c *Communicator) channels() (channels []*link.Channel) {
	for _, n := range []*neighbour{&c.from, &c.to} {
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
			c.to.free() // imports first
			c.from.free()
			c.retireStatus().Close()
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
