package connector

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"sync"

	"github.com/hetlink/hetlink/core/internal/bootstrap"
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/fault"
	"github.com/hetlink/hetlink/internal/logging"
)

// unshared keeps a driver that never pins from filling the log.
var unshared sync.Once

// setup makes a connector's FIFO, in step with the peer.
type setup struct {
	*Connector
	device     gpu.Device
	peers      *bootstrap.Peers
	self, peer wire.Member
}

// greet waits for the peer, since what follows has time limits, and finds what both ends have in common.
func (s setup) greet(ctx context.Context) error {
	type greeting struct {
		OnGPU   bool
		Opening uint32
		wire.Geometry
	}
	own, their := greeting{Opening: s.opening, Geometry: s.FIFO.Geometry}, greeting{}
	_, own.OnGPU = s.device.(gpu.GPU)
	said, _ := binary.Append(nil, binary.LittleEndian, own) // its size is fixed
	heard, failed, err := s.agree(ctx, nil, said)
	if err = cmp.Or(failed, err); err != nil {
		return err
	}
	if _, err = binary.Decode(heard, binary.LittleEndian, &their); err != nil || own.Geometry != their.Geometry {
		return fault.Usage.Errorf("the ranks made different calls: their first low-latency dispatches differ in the most tokens, their width or their choices")
	}
	s.onGPUs, s.direct = own.OnGPU && their.OnGPU, s.opening > 0 && own.Opening == their.Opening
	return nil
}

// makeFIFO fails only if the channel does, or there is no memory even for a proxied one.
func (s setup) makeFIFO(ctx context.Context) error {
	if s.Channel().Lane().Local && !s.Asks() {
		if err := cmp.Or(s.tryIPC(ctx), s.tryShared(ctx)); err != nil || s.shared {
			return err
		}
	}
	own, err := gpu.NewPinned(s.device, s.FIFO.FIFOSize())
	s.FIFO.OnGPU = false
	s.use(own)
	return err
}

func (s setup) use(p gpu.Pinned) {
	s.held = append(s.held, p.Close)
	s.FIFO.Segment, s.FIFO.Address = p.Segment, p.Address
	if !s.FIFO.OnGPU {
		s.FIFO.Data = p.Address + uint64(s.FIFO.DataOffset())
	}
}

// agree tells the peer whether a step worked here. It returns why not, on
// either side, and what the peer said with its success.
func (s setup) agree(ctx context.Context, trouble error, detail []byte) (theirs []byte, failed, err error) {
	tag := uint64(wire.TagWorks)
	if trouble != nil {
		tag, detail = wire.TagFails, wire.AppendReason(nil, trouble)
	}
	if err := s.Channel().Send(new(link.Request), detail, tag); err != nil {
		return nil, nil, err
	}
	if tag, theirs, err = s.Channel().Hear(ctx, wire.MaxReason); err == nil && tag != wire.TagWorks {
		trouble = errors.Join(trouble, errors.New(s.peers.Name(s.Peer)+": "+wire.ParseReason(theirs).Error()))
	}
	return theirs, trouble, err
}

func (s setup) tryIPC(ctx context.Context) error {
	own, _ := s.device.(gpu.GPU)
	needs := uint64(wire.FeatureIPC)
	if s.self.GPU != s.peer.GPU {
		needs |= wire.FeaturePeerFIFOs
	}
	// No driver lets a process import from itself.
	if !s.onGPUs || s.short || s.self.Vendor != s.peer.Vendor || s.self.Features&s.peer.Features&needs != needs || s.self.Address.Node == s.peer.Address.Node {
		return nil
	}
	pair, size := lane.Pair{Own: own, Peer: s.peer.GPU}, uint64(s.FIFO.Slots)*uint64(s.FIFO.SlotSize)
	var importer lane.Importer
	var span wire.Span
	mapper := s.peers.Node.Mapper()
	socket, trouble := s.Channel().SideSocket(ctx)
	if trouble == nil && s.Sends {
		importer = mapper.Importer(socket, pair, nil)
		s.held = append(s.held, importer.Close)
		importer.Serve(ctx)
	} else if trouble == nil {
		exporter := mapper.Exporter(socket, pair)
		s.held = append(s.held, exporter.Close)
		if trouble = exporter.Verify(ctx); trouble == nil {
			s.FIFO.Data, span, trouble = exporter.Lend(ctx, size)
		}
		exporter.HangUp()
	}
	theirs, failed, err := s.agree(ctx, trouble, span.Append(nil))
	switch {
	case err != nil:
	case failed != nil:
		mapper.FellBack(pair, failed)
	case s.Sends:
		span = wire.ParseSpan(theirs)
		span.Length = size
		s.FIFO.Data, err = importer.Locate(span)
	}
	s.FIFO.OnGPU = failed == nil
	return err
}

func (s setup) tryShared(ctx context.Context) error {
	size := s.FIFO.FIFOSize()
	if s.FIFO.OnGPU {
		size = s.FIFO.DataOffset()
	}
	segment, trouble := s.Channel().ShareSegment(ctx, size, s.Sends)
	if trouble == nil {
		var pinned gpu.Pinned
		pinned, trouble = gpu.Pin(s.device, segment)
		s.use(pinned)
	}
	_, failed, err := s.agree(ctx, trouble, nil)
	if s.shared = err == nil && failed == nil; err == nil && failed != nil {
		metrics.Fallbacks[metrics.NoSharedFIFO].Note(failed)
		unshared.Do(func() { logging.Log.Warn("cannot share a FIFO; copying through the lane instead", "cause", failed) })
	}
	return err
}
