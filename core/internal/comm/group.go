package comm

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/hetlink/hetlink/core/internal/bootstrap"
	"github.com/hetlink/hetlink/core/internal/connector"
	"github.com/hetlink/hetlink/core/internal/exec"
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/sched"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/fault"
)

// Connect makes the connectors that the transfers lack. That waits for each such
// peer to make its matching call, as it does in NCCL.
func (c *Communicator) Connect(transfers []sched.Transfer) error {
	c.beginCall(0)
	defer c.endCall()
	if err := c.group.Sort(c.topology, transfers, c.connectors.IsDirect); err != nil {
		return err
	}
	lacking, fromPrev := c.group.Lacking(c.topology, c.connectors.Has)
	return c.connectGroup(lacking, nil, wire.TransferSignature(fromPrev))
}

// Exchange runs transfers together, ordered with every one of the streams. The pattern is the collective that they make up, if any.
func (c *Communicator) Exchange(pattern wire.Signature, transfers []sched.Transfer, streams []uintptr) error {
	c.beginCall(0)
	defer c.endCall()
	if c.streamless != nil && slices.Contains(streams, 0) {
		return c.streamless.exchange(pattern, transfers, streams)
	}
	return c.exchangeOn(gpu.Stream{Handle: streams[0]}, streams[1:], pattern, transfers)
}

func (c *Communicator) exchangeOn(stream gpu.Stream, others []uintptr, pattern wire.Signature, transfers []sched.Transfer) error {
	if err := c.group.Sort(c.topology, transfers, c.connectors.IsDirect); err != nil {
		return err
	}
	aside, err := c.scratch.Reserve(c.self.Device, c.group.Untangle(pattern.Kind() == wire.AllToAll))
	if err != nil {
		return fault.KindOf(err).Errorf("a receive overlaps a send, which must then go from a copy: %w", err)
	}
	signature, err := c.enterPattern(pattern, transfers, stream)
	if err != nil {
		return err
	}
	lacking, fromPrev := c.group.Lacking(c.topology, c.connectors.Has)
	c.schedule.Group(c.topology, &c.group, signature, aside)
	opening := &c.group
	// A bad buffer must neither wait for a peer nor reach the library, where it would end the job.
	for i := 0; i < len(transfers) && (len(lacking) > 0 || c.schedule.UsesLibrary()); i++ {
		if capturing, err := c.executor.Check(sched.WorkOf(transfers[i]), stream); err != nil {
			return err
		} else if capturing {
			opening = nil
		}
	}
	if err := c.connectGroup(lacking, opening, signature|wire.TransferSignature(fromPrev)); err != nil || len(c.schedule.Steps) == 0 {
		return err
	}
	return c.execute(stream, others)
}

// enterPattern tells the audit of a call before it waits for any peer, and returns the signature of its transfers.
func (c *Communicator) enterPattern(pattern wire.Signature, transfers []sched.Transfer, stream gpu.Stream) (wire.Signature, error) {
	if (pattern.IsTransfer() || pattern == wire.Uneven) && (len(transfers) == 0 || slices.ContainsFunc(transfers, func(t sched.Transfer) bool { return t.Bytes == 0 })) {
		defer c.audit.loseCountOfEmpties()
	}
	if pattern.IsTransfer() {
		c.audit.loseTrack(false)
		return 0, nil
	}
	// A call that is refused has no position, so its buffers are checked first.
	for _, sends := range [2]bool{true, false} {
		if capturing, err := c.checkBuffers(transfers, sends, stream); err != nil {
			return 0, err
		} else if capturing {
			c.audit.loseTrack(true)
		}
	}
	return c.audit.enterPattern(pattern).Uncounted(), nil
}

// checkBuffers asks the driver once for all the sends, or all the receives, that follow each other in memory.
func (c *Communicator) checkBuffers(transfers []sched.Transfer, sends bool, stream gpu.Stream) (capturing bool, err error) {
	joined := sched.Transfer{Sends: sends}
	for _, t := range transfers {
		switch {
		case t.Sends != sends || t.Bytes == 0:
		case joined.Bytes == 0:
			joined.Address, joined.Bytes = t.Address, t.Bytes
		case t.Address == joined.Address+joined.Bytes:
			joined.Bytes += t.Bytes
		default:
			if _, err := c.executor.Check(sched.WorkOf(joined), stream); err != nil {
				return false, err
			}
			joined.Address, joined.Bytes = t.Address, t.Bytes
		}
	}
	return c.executor.Check(sched.WorkOf(joined), stream)
}

// connectGroup looks out for a previous rank that has made a collective in place of its first send, as the queue does for later ones.
func (c *Communicator) connectGroup(paths []sched.Path, opening *sched.Group, awaited wire.Signature) error {
	if !slices.Contains(paths, sched.Path{Peer: c.topology.Prev()}) {
		return c.connect(paths, opening)
	}
	var looking sync.WaitGroup
	ctx, stop := context.WithCancel(c.peers.Alive)
	defer looking.Wait()
	defer stop()
	looking.Go(func() {
		for ticks, e := time.Tick(bootstrap.Punctual), c.executor; ; {
			select {
			case <-ctx.Done():
				return
			case <-ticks:
			}
			if e.Pending() || e.Replayable() || !e.Idle() {
				continue
			}
			// In this order, because a rank that has come may go on to a collective.
			theirs, from := c.status.Unanswered(), c.connectors.On(work.WayOf(c.topology.Prev(), false))
			if theirs != 0 && from != nil && from.Channel() == nil {
				c.health.failOn(exec.Stall{With: c.connectors.Prev, Ours: awaited, Theirs: theirs})
			}
		}
	})
	return c.connect(paths, opening)
}

func (c *Communicator) connect(paths []sched.Path, opening *sched.Group) error {
	h := c.health
	if err := h.diagnose(); err != nil || len(paths) == 0 {
		return err
	}
	c.connectors.Connect(paths, opening, func(made *connector.Connector, err error) {
		switch {
		case err != nil:
			_ = h.failOwn(c.peers.Blame(made.Peer, err))
		case made.Asks() && !made.Sends:
			go c.receipts().give(made)
		default:
			go h.watch(made)
		}
	})
	return h.diagnose()
}
