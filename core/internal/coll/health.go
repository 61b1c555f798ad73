package coll

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/logging"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// lossGrace lets calls finish that a lost rank had already done its part in.
// A process that calls _exit after its last collective looks like a killed one.
const lossGrace = 500 * time.Millisecond

// health is what a rank knows of the others. A rank that is gone harms only
// the calls that need it:
//
//	a neighbour says goodbye ---------> cut --a call needs it--> failed
//	a neighbour vanishes or fails ----> cut and lost
//	the next rank reports a loss -----> lost --passed on to the previous rank
//	lost --a new call needs every rank, or Err after lossGrace--> failed
//
// Failing ends both channels with the reason, so it goes round the ring. Where
// libraries take part, a neighbour's failure is this rank's without any grace.
type health struct {
	mu         sync.Mutex
	prevGone   error
	nextGone   error
	lost       error
	lostAt     time.Time
	troubledAt time.Time // when the island's library was first seen to have an error
	failed     error
	left       bool
	forgiven   bool                  // a shrink or a revocation has dealt with the failure
	unmapped   bool                  // the status must not be touched
	accounted  [gpu.Routes][2]uint64 // bytes sent and received that are in the metrics
}

// watch returns once a rank's channel has ended, with the cause in *gone.
func (c *Communicator) watch(channel *link.Channel, rank int, gone *error) {
	<-channel.Done()
	cause := channel.Err()
	err := blame(c.name(rank), cause)
	c.mu.Lock()
	*gone = err
	c.mu.Unlock()
	switch {
	case errors.As(cause, new(*wire.Reason)) && c.script.hasLibraries() && !c.hasLeft():
		_ = c.fail(err) // at once, because a script may be stuck where no ring shows it
	case !errors.Is(cause, link.ErrPeerClosed):
		c.noteLoss(err)
	}
}

// watchNeighbours runs until the channels end.
func (c *Communicator) watchNeighbours() {
	go func() {
		c.watch(c.from.channel, c.prev(), &c.prevGone)
		c.control(gpu.PrevCut)
	}()
	go func() {
		c.watch(c.to.channel, c.next(), &c.nextGone)
		c.control(gpu.NextCut)
	}()
	go func() {
		var request link.Request
		for room := make([]byte, wire.MaxCalls); ; {
			switch tag, message, err := c.to.channel.HearInto(context.Background(), &request, room); {
			case err != nil:
				return
			case tag == wire.TagLost:
				c.noteLoss(wire.ParseReason(message))
			case tag == wire.TagCalls:
				c.hearCalls(message)
			case tag == wire.TagDialMe:
				c.hearDialMe(message)
			}
		}
	}()
}

func (c *Communicator) noteLoss(err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.lost == nil && c.failed == nil && !c.left {
		c.lost, c.lostAt = err, time.Now()
		// If this fails, the previous rank is gone too and its own neighbour will say so.
		_ = c.from.channel.Send(new(link.Request), wire.AppendReason(nil, err), wire.TagLost)
	}
}

func (c *Communicator) control(bit uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.unmapped {
		c.status.Control.Or(bit)
	}
}

// fail makes an error sticky, and returns the one that came first. It leaves
// streams waiting, so that the job never computes on half a result.
func (c *Communicator) fail(err error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.failLocked(err)
}

func (c *Communicator) failLocked(err error) error {
	if c.failed == nil {
		c.failed = err
		logging.Report(err)
		if c.die(err); c.script.hasLibraries() {
			time.AfterFunc(straggler, c.rescue)
		}
		for _, channel := range c.channels() {
			go channel.Abort(err)
		}
	}
	return c.failed
}

func (c *Communicator) failure() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.failed
}

// diagnose fails the communicator if a plan is stuck, and returns its failure.
func (c *Communicator) diagnose() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.diagnoseLocked()
}

func (c *Communicator) diagnoseLocked() error {
	switch s := c.status; {
	case c.failed != nil:
		return c.failed
	case c.revoked.Load() && !c.left:
		return errRevoked
	case c.left || s.Control.Load()&gpu.Abort != 0:
		return errClosed
	case s.Mismatch.Load() != 0:
		return c.failOnMismatch(c.prev(), wire.Signature(s.Ours.Load()), wire.Signature(s.Theirs.Load()))
	case s.MismatchedWay.Load() != 0:
		return c.failOnMismatch(gpu.Way(s.MismatchedWay.Load()-1).Peer()%c.size, wire.Signature(s.Ours.Load()), wire.Signature(s.Theirs.Load()))
	case c.isDeadlocked():
		return c.failOnMismatch(c.prev(), wire.Signature(s.Awaited.Load()), wire.Signature(s.Instead.Load()))
	case s.StarvedWay.Load() != 0:
		return c.failLocked(cmp.Or(c.lost, c.routes[gpu.Way(s.StarvedWay.Load()-1)].gone))
	case s.StarvedByPrev.Load() != 0:
		return c.failLocked(cmp.Or(c.lost, c.prevGone))
	case s.StarvedByNext.Load() != 0:
		return c.failLocked(cmp.Or(c.lost, c.nextGone))
	case c.owes.Load():
		if ours, theirs, found := s.Unsettled(c.from.ring.Ring); found {
			return c.failOnMismatch(c.prev(), ours, theirs)
		}
	}
	return nil
}

// isDeadlocked reports whether a receive waits for a rank that waits for this one in a collective.
func (c *Communicator) isDeadlocked() bool {
	return wire.Signature(c.status.Instead.Load()).Needs(c.prev(), c.rank)
}

// admit refuses the next plan if it cannot succeed. Only a broadcast can do
// without a rank that is gone, which may have played its part already.
func (c *Communicator) admit() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.diagnoseLocked(); err != nil {
		return err
	}
	gone := cmp.Or(c.lost, c.nextGone, c.prevGone)
	c.needsEveryRank = c.plan.Segments > 1
	if gone != nil && (c.needsEveryRank || (c.plan.Gives > 0 && c.nextGone != nil)) {
		return c.failLocked(gone)
	}
	return nil
}

// Err returns the communicator's sticky error, or nil while it is healthy.
func (c *Communicator) Err() error {
	_, inside := c.island.use(Island.Err)
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.forgiven {
		return nil
	}
	if c.left || c.status.Control.Load()&gpu.Abort != 0 {
		return c.failed // a watchdog may ask while the process exits
	}
	err := c.diagnoseLocked()
	if err == nil && c.lost != nil && time.Since(c.lostAt) >= lossGrace {
		return c.failLocked(c.lost)
	}
	if inside != nil && c.troubledAt.IsZero() {
		c.troubledAt = time.Now()
	}
	if err == nil && inside != nil && time.Since(c.troubledAt) >= lossGrace { // time for news that names a rank
		return c.failLocked(cmp.Or(c.lost, c.own(inside)))
	}
	return err
}

// forgive keeps a failure that a shrink has dealt with out of Err and Close,
// since PyTorch asks the parent next. New calls still get it, and no stream is left waiting.
func (c *Communicator) forgive(aborted bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.left || (!aborted && (c.pending() || c.queue.Replayable())) {
		return
	}
	if c.lost != nil {
		_ = c.failLocked(c.lost)
	}
	c.forgiven = aborted || c.failed != nil
}

func (c *Communicator) isForgiven() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.forgiven
}

func (c *Communicator) hasLeft() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.left
}

func (c *Communicator) markLeft() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.left = true
}

// retireStatus returns the status's memory, which nothing will touch again.
func (c *Communicator) retireStatus() gpu.Pinned {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.unmapped = true
	return c.status.Pinned
}
