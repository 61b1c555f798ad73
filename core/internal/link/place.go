package link

import (
	"errors"
	"slices"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// How chunks are written straight into their receives. A receive in a region
// sends its address as its credit. A chunk whose connection has keys to both ends
// is placed, and only its header follows; any other is copied through the connection.
//
// The CPU never touches a region on a GPU. What is not placed goes by Fetch and Store.

// advertise sends the address of a receive, if a write there would be of use.
func (c *Channel) advertise(r *Request, seq uint64) {
	h := wire.Header{Kind: wire.Place, Channel: c.id, Seq: seq, Offset: gpu.AddressOf(r.buf), Size: uint64(len(r.buf))}
	switch {
	case !r.region.Receives:
		return
	case r.onGPU() != nil && r.aside != nil:
		h.Tag = wire.PlaceOnGPU
	case r.onGPU() != nil:
		h.Tag = wire.PlaceOnGPU | wire.PlaceAlways
	case r.Watched || len(r.buf) <= smallMessage: // not every NIC writes the host's memory in order
		return
	}
	if c.keys = r.region.Keys(c.keys[:0]); len(c.keys) > 0 {
		r.advertised, c.granted = true, max(c.granted, seq+1)
		c.link.frames.urgent.Push(c.link.frames.copyFrame(h, c.keys, nil))
	}
}

// advertiseAgain gives the peer new keys. A FIFO's receives were posted long before. The caller holds mu.
func (l *link) advertiseAgain() {
	for _, c := range l.channels.byID {
		for i, r := range c.recvs.Items() {
			if r.region != nil && !r.begun && c.err == nil {
				c.advertise(r, c.recvsDone+uint64(i))
			}
		}
	}
}

// landing is where the peer wants a message.
type landing struct {
	next          uint64 // the message after it
	address, size uint64
	onGPU, always bool
	keys          [wire.MaxKeys]byte // no domain has the number 0
}

func (c *Channel) onPlace(h *wire.Header, keys []byte) {
	if c.landings == nil {
		c.landings = new([wire.Window]landing)
	}
	if at := &c.landings[h.Seq%wire.Window]; h.Seq+1 >= at.next {
		*at = landing{next: h.Seq + 1, address: h.Offset, size: h.Size, onGPU: h.Tag&wire.PlaceOnGPU != 0, always: h.Tag&wire.PlaceAlways != 0}
		copy(at.keys[:], keys)
	}
	c.credit = max(c.credit, h.Seq+1)
	c.schedule()
}

// landingOf returns where to place a send, or nil if a copy is the better or the only way.
func (c *Channel) landingOf(r *Request) *landing {
	if r.region == nil || c.landings == nil {
		return nil
	}
	at := &c.landings[r.seq%wire.Window]
	switch {
	case at.next != r.seq+1 || r.size > at.size:
		return nil
	case r.onGPU() == nil && r.size <= smallMessage && !at.always:
		return nil
	case r.seq < c.distrusted && (at.onGPU || r.onGPU() != nil):
		return nil
	}
	return at
}

// suits reports whether a connection can place a chunk, unless the primary cannot either. An address
// that was sent before a rail came has no key for that, and a copy of a GPU's bytes is slow.
func (s *connection) suits(f *frame) bool {
	at, primary := f.channel.landingOf(f.request), s.link.conns.primary.Load()
	if at == nil || s.rail == nil || primary == s || primary == nil || primary.rail == nil {
		return true
	}
	from := f.request.region.Registration
	return s.rail.CanAim(from, at.keys[:]) || !primary.rail.CanAim(from, at.keys[:])
}

// aim decides how the current frame's payload travels. The caller holds writing and the link's mu.
func (s *connection) aim(f *frame) {
	out := &s.out
	// A replay may be due to a key that is withdrawn or to a GPU that the NIC no longer reaches, and must not break the next connections too.
	if f.replayed {
		f.channel.distrusted = f.channel.credit
	} else if at := f.channel.landingOf(f.request); at != nil && s.rail != nil {
		out.placing = s.rail.Aim(f.request.region.Registration, f.payload, at.address+f.Offset, at.keys[:], at.onGPU)
	}
	f.fromGPU = out.placing && f.request.onGPU() != nil
	if out.placing {
		out.payload = nil
	} else {
		out.source = f.request.onGPU()
	}
}

// fetch replaces a payload on a GPU by a copy. The caller holds writing.
func (s *connection) fetch() (err error) {
	out, l := &s.out, s.link
	var copied []byte
	if recall := s.current.request.Recall; recall != nil {
		copied, err = recall()
	} else {
		out.bounce = slices.Grow(out.bounce[:0], len(out.payload))[:len(out.payload)]
		copied, err = out.bounce, out.source.Fetch(out.bounce, out.payload)
	}
	if err == nil {
		out.payload, out.source = copied, nil
		return nil
	}
	l.mu.Lock()
	defer l.unlock()
	s.current.channel.end(err, err)
	return err
}

// connectionFault costs only the connection, though it is found among the peer's frames.
type connectionFault struct{ error }

func (f connectionFault) Unwrap() error { return f.error }

// onPlaced checks a placed chunk.
func (s *connection) onPlaced(r *Request) error {
	switch {
	case s.rail == nil || !r.advertised:
		return errors.New("a chunk was placed without an address")
	case r.onGPU() == nil:
		metrics.PlacedHost.Add(uint64(s.in.Length))
	default:
		metrics.PlacedGPU.Add(uint64(s.in.Length))
	}
	return nil
}
