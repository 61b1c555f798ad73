// Package coll owns communicators: how ranks meet, which plan each runs, and
// what happens when one fails. It calls link, ipc, gpu, mem and wire.
//
// The ranks form a ring. Each reads chunks from one staging ring and writes
// them to another. On one host two neighbours share the ring between them;
// otherwise each has its own, and a relay carries the chunks over a channel.
// Sends and receives have a further ring for each pair of ranks, made on first use.
// Where ranks form islands, a script has their libraries work inside and such rings between.
package coll

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/hetlink/hetlink/core/internal/fault"
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/wire"
)

var (
	errClosed  = fault.Usage.Errorf("the communicator is closed")
	errRevoked = fault.Usage.Errorf("the communicator has been revoked")
)

// Communicator is one rank's end of a ring.
type Communicator struct {
	place
	self    Self
	members []wire.Member
	timeout time.Duration
	onHost  bool

	from, to neighbour
	status   gpu.Status
	queue    gpu.Queue
	relay    relay
	routes   map[gpu.Way]*route // written under both calling and health's mu
	island   island
	scratch  scratch
	audit    audit
	journal  journal
	health
	door

	calling        sync.Mutex // one call at a time; a host rank holds it throughout
	plan, marker   gpu.Plan
	exchange       gpu.Exchange
	script         script // without an archipelago if the ring carries everything
	sorter         sorter
	awaited        wire.Signature // of the first receive from the previous rank
	performance    performance
	streamless     *streamless   // nil unless a GPU rank has no streams
	needsEveryRank bool          // the call does
	launched       atomic.Uint64 // serial of the last plan
	launching      atomic.Bool
	owes, revoked  atomic.Bool    // it has left a notice to a later plan; Revoke has been called
	unentered      wire.Signature // of the collective on the ring that the audit has yet to hear of

	wake     chan struct{} // for the engine
	stopping chan struct{}
	engine   sync.WaitGroup

	leaving, freeing sync.Once
}

func (c *Communicator) run(p gpu.Plan, sh shape, call Call) error {
	if err := checkBuffers(&p, sh.needsDst(c.rank) && p.Total > 0); err != nil {
		return err
	}
	c.calling.Lock()
	defer c.calling.Unlock()
	c.begin(sh.kind(), p.Signature)
	defer c.end()
	if p.Notices&gpu.OweNotice != 0 {
		c.owes.Store(true)
	}
	c.unentered, p.Signature = p.Signature, c.audit.number(p.Signature)
	if c.plan = p; c.streamless != nil {
		return c.runStreamless(sh, call.Type)
	}
	return c.play(sh, call.Type, gpu.Stream{Handle: call.Stream})
}

// play launches the plan, or a script in its place. The caller holds calling.
func (c *Communicator) play(sh shape, t wire.Type, stream gpu.Stream) error {
	if c.script.archipelago != nil && c.script.cast(sh, &c.plan) {
		return c.playScript(t, stream)
	}
	return c.launchPlan(stream)
}

func (c *Communicator) launchPlan(stream gpu.Stream) error {
	if err := c.admit(); err != nil {
		return err
	}
	return c.launch(&c.plan.Serial, func() error { return c.queue.Run(&c.plan, stream) })
}

// launch gives work to the queue, which clears its serial if it is captured. The caller holds calling.
func (c *Communicator) launch(serial *uint64, submit func() error) error {
	*serial = c.launched.Load() + 1
	// The engine starts first, because under CUDA_LAUNCH_BLOCKING or a profiler
	// the launch returns only when the plan has ended.
	c.launching.Store(true)
	defer c.launching.Store(false)
	select {
	case c.wake <- struct{}{}:
	default:
	}
	if err := submit(); err != nil {
		if fault.KindOf(err) == fault.Device {
			return c.fail(c.own(err)) // we cannot know how much of it the GPU got
		}
		return err
	}
	if *serial != 0 {
		c.launched.Store(*serial)
	} else {
		c.journal.captured.Store(true)
		c.audit.loseTrack(true)
	}
	c.enterCollective()
	if c.onHost && c.pending() {
		return c.diagnose()
	}
	return nil
}

// enterCollective tells the audit once the queue can no longer refuse the call. The caller holds calling.
func (c *Communicator) enterCollective() {
	if s := c.unentered; s != 0 {
		c.unentered = 0
		c.enterCall(s, true)
	}
}

// Key is the same on every rank.
func (c *Communicator) Key() uint64 { return c.token(0) }

// pending reports whether a plan has yet to end. Replayed graphs do not count.
func (c *Communicator) pending() bool { return c.status.Done.Load() < c.launched.Load() }
