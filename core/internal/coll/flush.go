package coll

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/hetlink/hetlink/core/internal/fault"
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/logging"
	"github.com/hetlink/hetlink/core/internal/spin"
	"github.com/hetlink/hetlink/internal/awake"
	"github.com/hetlink/hetlink/internal/report"
)

// Flush waits until every call has ended, for as long as the ranks that those need are alive.
// With final this rank makes no further call, so ranks that wait for one stop waiting.
func (c *Communicator) Flush(final bool) error {
	c.calling.Lock()
	defer c.calling.Unlock()
	return c.flush(final)
}

func (c *Communicator) flush(final bool) error {
	if c.isForgiven() {
		return nil
	}
	if c.hasLeft() {
		return c.failure()
	}
	if final {
		c.journal.final.Store(true)
	}
	if c.pending() || !c.queue.Idle() {
		if err := c.awaitCalls(); err != nil {
			return err
		}
	}
	if final {
		c.awaitReceipts()
	}
	// A root does not wait to hear that the others disagree with it.
	if err := c.diagnose(); errors.Is(err, fault.Usage) && c.failure() != nil {
		return err
	}
	return c.cutShort()
}

func (c *Communicator) awaitCalls() error {
	ctx, cancel := context.WithCancel(c.alive)
	defer cancel()
	defer awake.Remind(c.timeout, func(waited time.Duration) { c.lookForStragglers(ctx, waited) })()
	var backoff spin.Backoff
	defer backoff.Reset()
	for ; c.pending() || !c.queue.Idle(); backoff.Pause() {
		if c.needsEveryRank || c.script.hasLibraries() || backoff.Waited() > c.timeout {
			_ = c.Err() // the ranks between this one and a lost one may be idle
		}
		if err := c.diagnose(); err != nil {
			return err
		}
	}
	return nil
}

// lookForStragglers names the ranks that the oldest call waits for. It fails the communicator if one will never come.
func (c *Communicator) lookForStragglers(ctx context.Context, waited time.Duration) {
	r, open := c.describe()
	if !open {
		return
	}
	call := cmp.Or(r.Call, &report.Call{What: "a graph's calls"})
	var late []int
	if call.Number > 0 || r.Call == nil {
		behind, answers := c.findBehind(ctx, call.Number)
		for _, b := range behind {
			if late = append(late, b.Rank); answers[b.Rank].Final && !b.Unsure {
				c.abandonedBy(ctx, b.Rank, call.What)
			}
		}
	}
	for _, m := range call.Awaited {
		if late = append(late, m.Rank); c.hasDeserted(ctx, m.Rank) {
			c.abandonedBy(ctx, m.Rank, call.What)
		}
	}
	var names []string
	for _, rank := range late[:min(len(late), namedAtMost)] {
		names = append(names, c.name(rank))
	}
	if ctx.Err() == nil {
		logging.Log.Warn("still waiting for a call to end before closing", "rank", c.rank, "call", call.What,
			"late", cmp.Or(strings.Join(names, ", "), "no rank's program, so some GPU is busy"), "after", waited)
	}
}

func (c *Communicator) abandonedBy(ctx context.Context, rank int, call string) {
	if ctx.Err() == nil {
		_ = c.fail(fault.Usage.Errorf("the ranks made different calls: %s waits in %s, but %s is closing the communicator without a call to match",
			c.name(c.rank), call, c.name(rank)))
	}
}

// hasDeserted reports whether a peer is closing with fewer transfers than the oldest call needs of it.
func (c *Communicator) hasDeserted(ctx context.Context, peer int) bool {
	theirs, err := c.askProgress(ctx, peer)
	if err != nil || !theirs.Final || theirs.Captured || c.journal.captured.Load() {
		return false
	}
	dues, _ := c.journal.oldestDues()
	return slices.ContainsFunc(dues, func(d due) bool {
		return (d.way == gpu.WayOf(peer, true) && theirs.Received < d.chunks) || (d.way == gpu.WayOf(peer, false) && theirs.Sent < d.chunks)
	})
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
