package coll

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/lane/ipc"
	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/logging"
	"github.com/hetlink/hetlink/core/internal/mem"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/awake"
)

// neighbour is the previous or the next rank, and the ring between it and this
// one. Best first: the slots lie in the reader's GPU and only their headers in
// shared memory; all lies in shared memory; each rank has a ring, and a relay joins them.
type neighbour struct {
	channel *link.Channel
	ring    gpu.Ring
	shared  bool // it has the same ring mapped
	asks    bool // a slot is free only once the peer has answered its chunk, so the ring is always relayed
	held    []func()
}

// unshared keeps a driver that never pins from filling the log.
var unshared sync.Once

// edge is what making a neighbour's ring needs to know.
type edge struct {
	*neighbour
	device     gpu.Device
	self, peer wire.Member
	writes     bool
	timeout    time.Duration
}

func (c *Communicator) edge(n *neighbour, peer int, writes bool) edge {
	return edge{n, c.self.Device, c.members[c.rank], c.members[peer], writes, c.timeout}
}

func (n *neighbour) describe() string {
	switch {
	case n.channel == nil:
		return "nobody"
	case n.shared || n.ring.OnGPU:
		return n.traffic().Lane
	}
	return n.traffic().Lane + " (relayed)"
}

func (n *neighbour) traffic() *metrics.Traffic {
	if n.ring.OnGPU {
		return metrics.IPC
	}
	return n.channel.Lane().Traffic
}

func (n *neighbour) kind() uint32 {
	switch {
	case n.ring.OnGPU:
		return gpu.OnGPU
	case n.shared:
		return gpu.Shared
	}
	return gpu.Relayed
}

// free belongs inside gpu.Release.
func (n *neighbour) free() {
	for _, undo := range slices.Backward(n.held) {
		undo()
	}
}

// makeRing fails only if the channel does, or there is no memory even for a relay.
func (e edge) makeRing(ctx context.Context) error {
	if e.channel.Lane().Local && !e.asks {
		if err := cmp.Or(e.tryIPC(ctx), e.tryShared(ctx)); err != nil || e.shared {
			return err
		}
	}
	own, err := gpu.NewPinned(e.device, e.ring.RingSize())
	e.ring.OnGPU = false
	e.use(own)
	return err
}

func (e edge) use(p gpu.Pinned) {
	e.held = append(e.held, p.Close)
	e.ring.Segment, e.ring.Address = p.Segment, p.Address
	if !e.ring.OnGPU {
		e.ring.Data = p.Address + uint64(e.ring.DataOffset())
	}
}

// agree tells the neighbour whether a step worked here. It returns why not, on
// either side, and what the neighbour said with its success.
func (e edge) agree(ctx context.Context, trouble error, detail []byte) (theirs []byte, failed, err error) {
	tag := uint64(wire.TagWorks)
	if trouble != nil {
		tag, detail = wire.TagFails, wire.AppendReason(nil, trouble)
	}
	if err := e.channel.Send(new(link.Request), detail, tag); err != nil {
		return nil, nil, err
	}
	if tag, theirs, err = e.channel.Hear(ctx, wire.MaxReason); err == nil && tag != wire.TagWorks {
		trouble = errors.Join(trouble, errors.New(nameOf(e.peer)+": "+wire.ParseReason(theirs).Error()))
	}
	return theirs, trouble, err
}

func (e edge) tryIPC(ctx context.Context) error {
	own, isGPU := e.device.(gpu.GPU)
	needs := uint64(wire.FeatureIPC)
	if e.self.GPU != e.peer.GPU {
		needs |= wire.FeaturePeerRings
	}
	// No driver lets a process import from itself.
	if !isGPU || e.ring.SlotSize == noticeSlot || e.self.Vendor != e.peer.Vendor || e.self.Features&e.peer.Features&needs != needs || e.self.Address.Node == e.peer.Address.Node {
		return nil
	}
	pair, size := ipc.Pair{Own: own, Peer: e.peer.GPU}, uint64(e.ring.Slots)*uint64(e.ring.SlotSize)
	var importer *ipc.Importer
	var span wire.Span
	socket, trouble := e.channel.SideSocket(ctx)
	if trouble == nil && e.writes {
		importer = ipc.NewImporter(socket, pair, e.timeout)
		e.held = append(e.held, importer.Close)
		importer.Serve(ctx)
	} else if trouble == nil {
		exporter := ipc.NewExporter(socket, pair, e.timeout)
		e.held = append(e.held, exporter.Close)
		if trouble = exporter.Verify(ctx); trouble == nil {
			e.ring.Data, span, trouble = exporter.Lend(ctx, size)
		}
		exporter.HangUp()
	}
	theirs, failed, err := e.agree(ctx, trouble, span.Append(nil))
	switch {
	case err != nil:
	case failed != nil:
		pair.FellBack(failed)
	case e.writes:
		span = wire.ParseSpan(theirs)
		span.Length = size
		e.ring.Data, err = importer.Locate(span)
	}
	e.ring.OnGPU = failed == nil
	return err
}

func (e edge) tryShared(ctx context.Context) error {
	size := e.ring.RingSize()
	if e.ring.OnGPU {
		size = e.ring.DataOffset()
	}
	segment, trouble := e.shareSegment(ctx, size)
	if trouble == nil {
		var pinned gpu.Pinned
		pinned, trouble = gpu.Pin(e.device, segment)
		e.use(pinned)
	}
	_, failed, err := e.agree(ctx, trouble, nil)
	if e.shared = err == nil && failed == nil; err == nil && failed != nil {
		metrics.Fallbacks[metrics.NoSharedRing].Add(1)
		unshared.Do(func() {
			logging.Log.Warn("cannot share a staging ring; copying through the lane instead", "cause", failed)
		})
	}
	return err
}

// shareSegment passes a new segment from the ring's writer to its reader.
func (e edge) shareSegment(ctx context.Context, size int) (segment *mem.Segment, err error) {
	socket, err := e.channel.SideSocket(ctx)
	if err != nil {
		return nil, err
	}
	defer socket.Close()
	ctx, cancel := awake.WithTimeout(ctx, e.timeout, context.DeadlineExceeded)
	defer cancel()
	if err = socket.Within(ctx, func() (err error) {
		if !e.writes {
			segment, err = mem.Receive(socket, size)
		} else if segment, err = mem.NewShared(size); err == nil {
			err = segment.Send(socket)
		}
		return err
	}); err != nil && segment != nil {
		segment.Close()
	}
	return segment, err
}
