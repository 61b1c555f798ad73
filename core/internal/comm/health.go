package comm

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hetlink/hetlink/core/internal/bootstrap"
	"github.com/hetlink/hetlink/core/internal/connector"
	"github.com/hetlink/hetlink/core/internal/exec"
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/sched"
	"github.com/hetlink/hetlink/core/internal/spin"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/core/vendorccl"
	"github.com/hetlink/hetlink/internal/fault"
	"github.com/hetlink/hetlink/internal/logging"
)

// lossGrace lets calls finish that a lost rank had already done its part in.
// A process that calls _exit after its last collective looks like a killed one.
const lossGrace = 500 * time.Millisecond

var errRevoked = fault.Usage.Errorf("the communicator has been revoked")

// health is what a rank knows of the others. A rank that is gone harms only
// the calls that need it:
//
//	a peer says goodbye --------------> cut --a call needs it--> failed
//	a peer vanishes or fails ---------> cut and lost
//	the next rank reports a loss -----> lost --passed on to the previous rank
//	lost --a new call needs every rank, or poll after lossGrace--> failed
//
// Failing ends every channel with the reason, so it goes round the ring. Where
// libraries take part, a peer's failure is this rank's without any grace.
type health struct {
	peers      *bootstrap.Peers
	topology   *sched.Topology
	connectors *connector.Set
	status     *exec.Status
	island     *vendorccl.Handle
	ownCalls   func() []wire.Made

	needsEveryRank bool // the last call does; only its thread uses this
	revoked        atomic.Bool

	mu         sync.Mutex
	lost       error
	lostAt     time.Time
	troubledAt time.Time // when the island's library was first seen to have an error
	failed     error
	left       bool // the status and the FIFOs may be gone
	forgiven   bool // a shrink or a revocation has dealt with the failure
}

// watch waits until a connector's channel has ended, and then tells the launches.
func (h *health) watch(c *connector.Connector) {
	<-c.Channel().Done()
	cause := c.Channel().Err()
	if errors.Is(cause, link.ErrClosed) { // by this rank, which is leaving
		return
	}
	err := h.peers.Blame(c.Peer, cause)
	switch c.SetGone(err); {
	case errors.As(cause, new(*wire.Reason)) && h.topology.HasLibraries() && !h.hasLeft():
		_ = h.fail(err) // at once, because the library may be stuck where no FIFO shows it
	case !errors.Is(cause, link.ErrPeerClosed):
		h.noteLoss(err)
	}
	h.unlessLeft(func() {
		if !c.Asks() {
			c.FIFO.Cut(c.Sends)
		} else if errors.Is(cause, link.ErrPeerClosed) { // only a goodbye stands for the receipts
			c.FIFO.FreeForGood()
		}
	})
}

// unlessLeft calls f with the lock, which keeps the status and the FIFOs in place.
func (h *health) unlessLeft(f func()) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	if !h.left {
		f()
	}
	return !h.left
}

func (h *health) hasLeft() bool { return !h.unlessLeft(func() {}) }

func (h *health) markLeft() { h.unlessLeft(func() { h.left = true }) }

func (h *health) noteLoss(err error) {
	h.unlessLeft(func() {
		if errors.Is(err, fault.Usage) { // the ranks disagree, so even a call among the others may wait for ever
			_ = h.failLocked(err)
		} else if h.lost == nil && h.failed == nil {
			h.lost, h.lostAt = err, time.Now()
			// If this fails, the previous rank is gone too and its own neighbour will say so.
			_ = h.connectors.Prev.Channel().Send(new(link.Request), wire.AppendReason(nil, err), wire.TagLost)
		}
	})
}

// fail makes an error sticky, and returns the one that came first. It leaves
// streams waiting, so that the job never computes on half a result.
func (h *health) fail(err error) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.failLocked(err)
}

func (h *health) failOwn(err error) error { return h.fail(h.peers.Ours(err)) }

func (h *health) failLocked(err error) error {
	if h.failed == nil {
		h.failed = err
		logging.Report(err)
		if h.peers.Die(err); h.topology.HasLibraries() {
			time.AfterFunc(vendorccl.Straggler, h.rescue)
		}
		for _, channel := range h.connectors.Channels() {
			go channel.Abort(err)
		}
	}
	return h.failed
}

func (h *health) failure() error {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.failed
}

// failWith fails the communicator and releases its calls if ctx ends before stop is called.
func (h *health) failWith(ctx context.Context) (stop func() bool) {
	return context.AfterFunc(ctx, func() {
		_ = h.failOwn(context.Cause(ctx))
		h.release()
	})
}

// diagnose fails the communicator if a launch is stuck, and returns why it takes no more.
func (h *health) diagnose() error { return h.admit(nil) }

func (h *health) diagnoseLocked() error {
	switch {
	case h.failed != nil:
		return h.failed
	case h.revoked.Load() && !h.left:
		return errRevoked
	case h.left || h.status.Aborted():
		return bootstrap.ErrClosed
	}
	if stall := h.status.Stall(); stall.With != nil {
		return h.failOnLocked(stall)
	}
	return nil
}

// admit refuses a launch that cannot succeed. A rank that is gone may have played
// its part already in a broadcast or a reduce, and a receive may find what it sent.
func (h *health) admit(step *sched.Step) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if err := h.diagnoseLocked(); err != nil || step == nil {
		return err
	}
	r, next := &step.Ring, h.connectors.Next.Gone()
	if gone := cmp.Or(h.lost, next, h.connectors.Prev.Gone()); gone != nil && (step.NeedsEveryRank || (r.Gives > 0 && next != nil)) {
		return h.failLocked(gone)
	}
	for _, t := range step.Transfers {
		if c := h.connectors.On(t.Way); r.Rounds == 0 && c != nil && c.Sends && !c.Asks() && c.Gone() != nil {
			return h.failLocked(c.Gone())
		}
	}
	return nil
}

// poll returns the sticky error. A loss or the library's error becomes that once its grace has passed.
func (h *health) poll() error {
	inside := h.island.Err()
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.forgiven {
		return nil
	}
	if h.left || h.status.Aborted() {
		return h.failed // a watchdog may ask while the process exits
	}
	err := h.diagnoseLocked()
	if err == nil && h.lost != nil && time.Since(h.lostAt) >= lossGrace {
		return h.failLocked(h.lost)
	}
	if inside != nil && h.troubledAt.IsZero() {
		h.troubledAt = time.Now()
	}
	if err == nil && inside != nil && time.Since(h.troubledAt) >= lossGrace { // time for news that names a rank
		return h.failLocked(cmp.Or(h.lost, h.peers.Ours(inside)))
	}
	return err
}

// trouble is diagnose for one who waits. The library may be stuck where no FIFO shows it.
func (h *health) trouble() error {
	if h.topology.HasLibraries() && h.needsEveryRank {
		_ = h.poll() // which makes it sticky
	}
	return h.diagnose()
}

// troubleAfter is trouble for one who may have waited long. The ranks between us and a lost one may be idle.
func (h *health) troubleAfter(backoff *spin.Backoff) error {
	if h.needsEveryRank && backoff.Waited() > lossGrace {
		return h.poll()
	}
	return h.trouble()
}

// cutShort is for one who has seen the calls end: those that an abort releases count as done too.
func (h *health) cutShort() error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.left || h.status.Aborted() {
		return h.failed
	}
	return nil
}

// forgive keeps a failure that a shrink has dealt with out of Err and Close, since PyTorch asks the parent next. New calls still get it.
func (h *health) forgive(aborted bool) {
	h.unlessLeft(func() {
		if h.lost != nil {
			_ = h.failLocked(h.lost)
		}
		h.forgiven = aborted || h.failed != nil
	})
}

func (h *health) isForgiven() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.forgiven
}

// release ends the waiting of every call in flight. The library comes last; sched/barrier.go says why.
func (h *health) release() {
	h.status.Signal(gpu.Abort)
	h.abortLibrary()
}

// rescue follows a failure. It ends a call that waits inside the library for a rank which will never come, and leaves the streams waiting.
func (h *health) rescue() {
	if h.island.IsRunning() {
		h.status.Signal(gpu.Hold)
		h.abortLibrary()
	}
}

func (h *health) abortLibrary() {
	if !h.island.IsOpen() {
		return
	}
	if failure := h.failure(); failure != nil { // or nothing is in flight
		for _, channel := range h.connectors.Channels() {
			channel.Abort(failure)
		}
	}
	gpu.Release(func() { h.island.End(true) })
}
