// Package comm owns a communicator's life and health: joining, calls, splitting, failing and ending.
// It calls bootstrap, connector, exec, experts, gpu, link, sched and vendorccl.
//
// For each call, sched makes the steps and exec launches them. The rest of this package watches:
//
//	health     which ranks are gone, and the sticky error
//	audit      whether the ranks have made the same calls
//	journal    which calls have not ended
//	receipts   whether an island has got what this rank sent it
//	Inspector  all of that, for `hetlink status` and the warnings
package comm

import (
	"sync"

	"github.com/hetlink/hetlink/core/internal/bootstrap"
	"github.com/hetlink/hetlink/core/internal/connector"
	"github.com/hetlink/hetlink/core/internal/exec"
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/sched"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// Communicator is one rank's end.
type Communicator struct {
	*Inspector
	self       Self
	peers      *bootstrap.Peers
	topology   *sched.Topology
	connectors *connector.Set
	executor   *exec.Executor // nil if joining fails early
	seat       *connector.Seat
	health     *health
	audit      *audit
	journal    *journal

	calling       sync.Mutex // one call at a time; a host rank holds it throughout
	schedule      sched.Schedule
	group         sched.Group
	scratch       exec.Scratch
	islandScratch uint64        // what the algorithms have asked for
	streamless    *streamless   // nil unless a GPU rank has no streams
	experts       *expertRunner // nil until its first call

	leaving, freeing sync.Once
}

// Collective enqueues a call on a stream. On the host it returns when the call is done.
func (c *Communicator) Collective(call sched.Call, stream uintptr) error {
	collective, err := c.topology.Check(call)
	if err != nil {
		return err
	}
	c.beginCall(collective.Signature)
	defer c.endCall()
	collective.Signature = c.audit.propose(collective.Signature)
	if c.streamless != nil && stream == 0 {
		return c.streamless.collective(collective)
	}
	return c.run(collective, gpu.Stream{Handle: stream})
}

// run is for a caller that holds calling.
func (c *Communicator) run(collective sched.Collective, stream gpu.Stream) error {
	collective.Scratch = c.islandScratch
	if err := c.schedule.Collective(c.topology, collective, c.topology.Choose(collective)); err != nil {
		return err
	}
	return c.execute(stream, nil)
}

func (c *Communicator) execute(stream gpu.Stream, others []uintptr) error {
	c.health.needsEveryRank = c.schedule.NeedsEveryRank
	return c.executor.Execute(&c.schedule, stream, others)
}

// beginCall takes the lock, which endCall gives up. A call that is made of transfers has no signature.
func (c *Communicator) beginCall(signature wire.Signature) {
	c.calling.Lock()
	c.journal.begin(signature, c.executor.Serial())
}

func (c *Communicator) endCall() {
	defer c.calling.Unlock()
	c.audit.withdraw()
	c.journal.end(c.executor.Serial(), c.status)
}

// Err returns the communicator's sticky error, or nil while it is healthy.
func (c *Communicator) Err() error { return c.health.poll() }

// Fail makes an error that names this rank sticky, and tells the others. It releases the calls of a host rank, but no stream.
func (c *Communicator) Fail(err error) {
	if !c.health.hasLeft() {
		_ = c.health.fail(err)
	}
}

// Peers returns the way to the other ranks.
func (c *Communicator) Peers() *bootstrap.Peers { return c.peers }

// Serial returns that of the last launch outside a graph.
func (c *Communicator) Serial() uint64 { return c.executor.Serial() }

// HasEnded reports whether the launch with a serial has, or else why it will not.
func (c *Communicator) HasEnded(serial uint64) (ended bool, err error) {
	h := c.health
	if !h.unlessLeft(func() { ended = c.status.Done.Load() >= serial }) {
		return false, h.diagnose()
	}
	if ended {
		return true, h.cutShort()
	}
	return false, h.poll()
}

// IsBusy reports whether a launch has yet to end, or a graph may start one.
func (c *Communicator) IsBusy() (busy bool) {
	c.health.unlessLeft(func() { _, busy = c.executor.Activity() })
	return busy
}
