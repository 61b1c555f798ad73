// Package connector owns the way from one rank to another: a FIFO that a kernel writes or reads, and what makes
// its chunks reach the peer. It knows nothing of collectives, and calls bootstrap, link, lane, gpu, codec, mem and sched.
//
// Ranks take the best of three ways that passes its probe:
//
//	ipc      the slots lie in the reader's GPU, and only their headers in shared memory
//	shared   the whole FIFO lies in shared memory
//	proxied  each rank has a FIFO, and their proxies carry the chunks over a channel; direct.go has it with GPUDirect
package connector

import (
	"sync/atomic"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/sched"
	"github.com/hetlink/hetlink/internal/config"
)

// Connector is one rank's end of the FIFO to or from a peer.
type Connector struct {
	sched.Path
	FIFO gpu.FIFO // complete once Stands

	Due      atomic.Uint64 // chunks that have been launched, outside graphs
	Notices  atomic.Uint64 // among those, each of which stands for a transfer through the island's library
	Receipts atomic.Uint64 // that this rank has given on it

	channel atomic.Pointer[link.Channel]
	gone    atomic.Pointer[error]
	stands  atomic.Bool
	shared  bool   // the peer has the same FIFO mapped
	short   bool   // see sched.Topology.IsShort
	opening uint32 // transfers that are launched as soon as it stands
	direct  bool   // see Set.IsDirect
	held    []func()

	onGPU    *onGPU // with GPUDirect
	obstacle atomic.Pointer[Obstacle]

	pack      config.Switch
	onGPUs    bool // kernels work on both ends
	accounted uint64
	seen      [2]uint64 // see Progress
}

// Channel returns the channel to the peer, or nil if there is none yet.
func (c *Connector) Channel() *link.Channel { return c.channel.Load() }

// Stands reports whether the FIFO is ready.
func (c *Connector) Stands() bool { return c.stands.Load() }

// Carries reports whether the FIFO is ready, and for bytes rather than notices alone.
func (c *Connector) Carries() bool { return c.Stands() && (!c.short || c.direct) }

// Asks reports whether a slot is free only once the peer has answered its chunk. Such a FIFO is always proxied.
func (c *Connector) Asks() bool { return c.Plane == sched.ReceiptPlane }

// Gone returns why the peer is, or nil.
func (c *Connector) Gone() error {
	if err := c.gone.Load(); err != nil {
		return *err
	}
	return nil
}

// SetGone is for whoever watches the channel.
func (c *Connector) SetGone(err error) { c.gone.Store(&err) }

// Traffic returns the metrics of the lane that the chunks take.
func (c *Connector) Traffic() *metrics.Traffic {
	if c.FIFO.OnGPU {
		return metrics.IPC
	}
	return c.Channel().Lane().Traffic
}

// Via says how the FIFO reaches the peer, as a launch has it.
func (c *Connector) Via() uint8 {
	switch {
	case c.FIFO.OnGPU:
		return work.OnGPU
	case c.shared:
		return work.Shared
	}
	return work.Proxied
}

func (c *Connector) String() string {
	switch {
	case !c.Stands():
		return "nobody"
	case c.Via() == work.Proxied:
		return c.Traffic().Lane + " (proxied)"
	}
	return c.Traffic().Lane
}

// HasPassed reports whether this rank is done with so many chunks.
func (c *Connector) HasPassed(chunks uint64) bool {
	if c.Sends && c.shared {
		return c.FIFO.Filled(chunks - 1)
	}
	return c.FIFO.Freed(chunks - 1)
}

// Progress returns how many chunks this rank's launches are done with, and how many the other end is. One thread at a time may call it.
func (c *Connector) Progress() (own, others uint64) {
	if c.Stands() && !c.Asks() {
		c.seen = c.FIFO.Reached(c.seen)
	}
	if c.Sends {
		return c.seen[0], c.seen[1]
	}
	return c.seen[1], c.seen[0]
}
