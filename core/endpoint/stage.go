package endpoint

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"time"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/host"
	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/internal/fault"
)

const (
	slots     = 8 // pieces in flight
	probeSize = 4096
)

// stage is pinned memory through which one worker meets one GPU, or in which it joins a batch of the host's buffers.
type stage struct {
	gpu.Pinned
	space      gpu.Workspace
	second     gpu.Workspace // takes turns with it, so that a piece's copies start while the last one's run
	copies     gpu.Batch     // of the next piece
	timeout    time.Duration
	giveUp     func(error)
	registered map[bool]bool // for receives and for sends
	broken     error         // for good, since a probe may still be running
}

type stageKey struct {
	gpu  gpu.GPU
	size int
}

// stage makes one on first use, so an endpoint pins only what its messages need.
func (w *worker) stage(g gpu.GPU, size int) (s *stage, err error) {
	key := stageKey{g, size}
	if s = w.stages[key]; s != nil {
		return s, s.broken
	}
	s = &stage{space: gpu.Workspace{GPU: g}, second: gpu.Workspace{GPU: g}, registered: map[bool]bool{}, timeout: w.node.Timeout(), giveUp: w.Fail}
	w.stages[key], w.spaces = s, append(w.spaces, &s.space, &s.second)
	if g == nil {
		s.Pinned, err = gpu.NewPinned(host.Device{}, size)
		s.space.Hold(s.Close)
	} else if s.Pinned, err = s.space.Stage(size); err == nil {
		err = s.probe(g)
	}
	s.broken = err
	return s, err
}

// register lets RDMA use the stage in place, until the channel ends.
func (s *stage) register(c *Channel, receives bool) {
	if !s.registered[receives] && !s.registered[true] { // which allows both
		s.registered[receives] = true
		_, _ = c.Register(lane.Buffer{Address: gpu.AddressOf(s.Bytes), Size: uint64(len(s.Bytes)), Receives: receives})
	}
}

// probe takes random bytes to the GPU and back, because drivers pin memory that their GPU then cannot see.
func (s *stage) probe(g gpu.GPU) error {
	via, err := s.space.Alloc(probeSize)
	if err != nil {
		via = s.Address + 2*probeSize // a full GPU must still be able to send
	}
	_, _ = rand.Read(s.Bytes[:probeSize]) // never fails
	if err = s.space.Probe(via, s.Address, probeSize, s.timeout); err == nil {
		err = s.space.Probe(s.Address+probeSize, via, probeSize, s.timeout)
	}
	if err == nil && !bytes.Equal(s.Bytes[:probeSize], s.Bytes[probeSize:2*probeSize]) {
		return fault.Device.Errorf("%v GPU %d does not see pinned host memory: a probe came back damaged", g.Info().Vendor, g.Info().Ordinal)
	}
	return err
}

// start begins the copies of a message's nth piece, and waits for those of the one before.
func (s *stage) start(n uint64) error {
	now, before := &s.space, &s.second
	if n%2 == 1 {
		now, before = before, now
	}
	if s.broken == nil {
		s.broken = cmp.Or(now.Begin(&s.copies), before.Finish(s.timeout, s.giveUp))
	}
	return s.broken
}

// finish waits for all copies that have begun.
func (s *stage) finish() error {
	if s == nil {
		return nil
	}
	s.broken = cmp.Or(s.broken, s.space.Finish(s.timeout, s.giveUp), s.second.Finish(s.timeout, s.giveUp))
	return s.broken
}

// piece is part of a message, and its slot if the message is staged.
type piece struct {
	bytes         []byte // where the link finds or leaves it
	stage         *stage
	slot, address uint64 // as the GPU sees them
}

// piece takes its slot as an offset. Without a stage, a piece stays in place and needs no copy.
func (s *stage) piece(slot, address, size uint64) piece {
	if s == nil {
		return piece{bytes: gpu.BytesAt(address, size)}
	}
	return piece{s.Bytes[slot:][:size], s, s.Address + slot, address}
}

// add enters the copy that fetches the piece from its buffer, or stores it there.
func (p piece) add(fetches bool) {
	if fetches {
		p.stage.copies.Add(p.slot, p.address, uint64(len(p.bytes)))
	} else {
		p.stage.copies.Add(p.address, p.slot, uint64(len(p.bytes)))
	}
}

// copy makes that copy by itself, and waits.
func (p piece) copy(fetches bool) error {
	p.add(fetches)
	return cmp.Or(p.stage.start(0), p.stage.finish())
}
