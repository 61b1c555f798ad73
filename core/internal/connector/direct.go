package connector

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/spin"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/fault"
	"github.com/hetlink/hetlink/internal/logging"
	"github.com/hetlink/hetlink/internal/report"
)

// With GPUDirect a proxied FIFO has a second set of slots, in the GPU's memory. Its headers and its pinned slots stay, and
// each header says where its chunk lies. So the proxy can change over at any chunk, under a running kernel or a replayed graph:
//
//	receiving  a chunk that the NIC does not write in place goes to the pinned slot
//	sending    the kernel writes where the proxy has offered. If the NIC cannot read a chunk there, the kernel copies it back
//
// Neither needs a call to a driver, which might wait behind that kernel.

const (
	// A transfer of up to so many bytes keeps to the pinned slots, where it needs no flush. Both ends go by this.
	mostPinned = wire.MaxCopied

	// After a chunk has missed the GPU's slots they rest, and twice as long if that happens again soon.
	firstRest, longestRest = 2 * time.Second, 5 * time.Minute

	gpuPage = 64 << 10
)

// Obstacle is why a FIFO does without GPUDirect.
type Obstacle struct {
	Reason string // one of report's
	Cause  error
}

var (
	noRail = &Obstacle{report.NoRDMA, errors.New("no rail to the peer works")}
	missed = &Obstacle{report.Broken, errors.New("a chunk could not be moved in place; it will be tried again")}
)

// ObstacleFor returns what keeps GPUDirect from all of a rank's FIFOs, if anything does. It may probe, and so belongs in joining.
func ObstacleFor(node *link.Node, worker gpu.Device) *Obstacle {
	g, hasKernel := worker.(gpu.GPU)
	switch {
	case node.Fabric() == nil:
		return &Obstacle{report.NoRDMA, errors.New("the process has no RDMA port")}
	case !hasKernel:
		return &Obstacle{report.NoKernel, errors.New("the rank does without hetlink's kernel")}
	case !g.Info().SeesPeers:
		return &Obstacle{report.Unfit, errors.New("a running kernel on this GPU does not see what another device writes")}
	}
	if err := node.Fabric().Allows(g, true); err != nil {
		return &Obstacle{report.TooFar, err}
	}
	if err := node.Fabric().Reaches(g); err != nil {
		return &Obstacle{report.Unfit, err}
	}
	return nil
}

// onGPU is the second set of slots.
type onGPU struct {
	slots  []byte // which the CPU never touches
	away   uint64 // from the pinned ones
	misses atomic.Bool
	// For a recall, which holds up its link. The peer gives a connection up after half the time-out.
	patience time.Duration

	// The proxy's own.
	until, rest time.Duration
}

// tryDirect leaves either the slots or an obstacle.
func (s setup) tryDirect(obstacle *Obstacle) {
	size := uint64(s.FIFO.Slots) * uint64(s.FIFO.SlotSize)
	if s.short || s.Asks() || s.FIFO.SlotSize <= mostPinned || s.FIFO.SlotSize > wire.MaxPacked || s.Channel().Lane().Local {
		return
	}
	if obstacle == nil && !s.Channel().MayPlace() {
		obstacle = noRail
	}
	if s.obstacle.Store(obstacle); obstacle != nil {
		return
	}
	g := s.device.(gpu.GPU)
	address, free, err := g.Alloc(size + gpuPage) // no multiple of gpu.Granule, and so of the kind that was probed
	if err == nil {
		address = (address + gpuPage - 1) &^ (gpuPage - 1)
		var release func()
		if release, err = s.Channel().Register(lane.Buffer{Address: address, Size: size, Receives: !s.Sends, GPU: g}); err == nil {
			s.held = append(s.held, free, release)
			s.onGPU = &onGPU{slots: gpu.BytesAt(address, size), away: address - s.FIFO.Data, patience: s.peers.Node.Timeout() / 3}
			if s.Channel().CanPlace() {
				s.FIFO.Offer(s.onGPU.away)
			} else {
				s.obstacle.Store(noRail)
			}
			s.Channel().PollAll()
			return
		}
		gpu.Release(free)
	}
	s.obstacle.Store(&Obstacle{report.NoRoom, err})
	metrics.Fallbacks[metrics.NoGPUDirect].Note(err)
	roomless.Do(func() {
		logging.Log.Warn("a FIFO cannot lie in the GPU's memory; staging through pinned memory", "cause", err)
	})
}

var roomless, broken sync.Once

// UsesGPUSlots reports whether a transfer of so many bytes is work.Direct.
func (c *Connector) UsesGPUSlots(bytes uint64) bool { return c.onGPU != nil && bytes > mostPinned }

// GPUDirect reports whether the FIFO could have it at all, and then why it does not, or nil.
func (c *Connector) GPUDirect() (applies bool, why *Obstacle) {
	why = c.obstacle.Load()
	return why != nil || c.onGPU != nil, why
}

// steer decides where the next chunks go, and reports whether that is the GPU.
func (p *pump) steer() bool {
	d, was := p.onGPU, p.obstacle.Load()
	var is *Obstacle
	switch {
	case d.misses.Load() && d.misses.Swap(false) && was == nil && p.channel.CanPlace():
		now := metrics.Now()
		if d.rest = min(2*d.rest, longestRest); now-d.until > longestRest || d.rest == 0 {
			d.rest = firstRest
		}
		d.until, is = now+d.rest, missed
	case !p.channel.CanPlace():
		is = noRail
	case was != nil && metrics.Now() < d.until:
		is = missed
	}
	if is == was {
		return is == nil
	}
	if p.obstacle.Store(is); is == nil {
		p.fifo.Offer(d.away)
	} else if p.fifo.Offer(0); is == missed && was == nil { // the link tells of a rail's end, unless the peer has only left
		metrics.Fallbacks[metrics.NoGPUDirect].Note(is.Cause)
		broken.Do(func() {
			go logging.Log.Warn("GPUDirect has stopped; staging through pinned memory, and trying it again", "peer", p.channel.Peer(), "cause", is.Cause)
		})
	}
	return is == nil
}

func (p *pump) gpuSlot(n uint64) []byte {
	return p.onGPU.slots[n%uint64(p.fifo.Slots)*uint64(p.fifo.SlotSize):][:p.fifo.SlotSize]
}

// locate tells the kernel where a chunk has arrived.
func (p *pump) locate(n uint64, r *link.Request) {
	away := uint64(0)
	if r.Landed() {
		away = p.onGPU.away
	} else if r.WentAside() && r.Size() > mostPinned {
		p.onGPU.misses.Store(true)
	}
	p.fifo.Away(n).Store(away)
}

// recaller has the launches of one communicator bring chunks back.
type recaller struct {
	sync.Mutex
	words *gpu.Words
}

// recall returns the chunk in a slot, which lies on the GPU. Its launch is still running, since the chunk has not arrived.
func (r *recaller) recall(p *pump, slot uint64) ([]byte, error) {
	p.onGPU.misses.Store(true)
	r.Lock()
	defer r.Unlock()
	chunk, pinned := p.fifo.Chunk(slot), p.FIFO.Data+slot*uint64(p.fifo.SlotSize)
	if err := r.await(p); err != nil { // for an earlier one that was given up
		return nil, err
	}
	r.words.Recall(pinned, pinned+p.onGPU.away, uint64(len(chunk)))
	return chunk, r.await(p)
}

var (
	errAborted  = fault.Remote.Errorf("the call was aborted")
	errNoKernel = fault.Device.Errorf("no NIC can read it, and its kernel does not answer")
)

func (r *recaller) await(p *pump) (err error) {
	var backoff spin.Backoff
	defer backoff.Reset()
	for ; r.words.IsRecalling(); backoff.Pause() {
		if err = p.channel.Err(); err == nil && r.words.Control.Load()&gpu.Abort != 0 {
			err = errAborted
		} else if err == nil && backoff.Waited() > p.onGPU.patience {
			err = errNoKernel
		}
		if err != nil {
			return fmt.Errorf("a chunk is left on the GPU: %w", err)
		}
	}
	return nil
}
