package link

import (
	"errors"
	"slices"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/fault"
)

// How chunks are written straight into their receives. A receive in a region
// sends its address as its credit. A chunk whose connection has keys to both ends
// is placed, and only its header follows; any other is copied through the connection.
//
// The CPU never touches a region on a GPU. What is not placed goes by Fetch and Store.

// DirectFrom bytes are worth registering for a single message.
const DirectFrom = 4 << 20

// region is a buffer that the fabric can use in place.
type region struct {
	lane.Buffer
	lane.Registration
	shared *entry // which is that, if other channels may have it too
}

func (l *link) register(b lane.Buffer) (r *region, err error) {
	r = &region{Buffer: b}
	if b.GPU != nil {
		r.shared, err = l.take(b)
	}
	if r.shared != nil {
		r.Registration = r.shared.Registration
	} else if err == nil {
		r.Registration, err = l.node.fabric.Register(l.fabric, b)
	}
	return r, err
}

// withdraw follows the end of a channel. It spares what others use, unless the peer may still reach for it. The caller holds mu.
func (r *region) withdraw(c *Channel) {
	uses := func(request *Request) bool { return request.region == r }
	if r.shared == nil {
		r.Withdraw()
	} else if slices.ContainsFunc(c.recvs.Items(), uses) || slices.ContainsFunc(c.sends.Items(), uses) {
		c.link.revoke(r.shared)
	}
}

// Register lets RDMA use a buffer in place, until release is called or the channel ends. No
// request may use it after release. Only registered memory may lie on a GPU, and only that can fail.
func (c *Channel) Register(b lane.Buffer) (release func(), err error) { return c.register(b, false) }

// RegisterBriefly is Register for one message. That of a GPU's buffer lingers, since the next message may well have the same.
func (c *Channel) RegisterBriefly(b lane.Buffer) (release func(), err error) {
	return c.register(b, true)
}

func (c *Channel) register(b lane.Buffer, lingers bool) (release func(), err error) {
	l := c.link
	switch {
	case b.GPU != nil && l.node.fabric == nil:
		return nil, fault.Argument.Errorf("only host memory can be registered without lane rdma")
	case b.Size == 0, b.GPU == nil && l.fabric == nil:
		return func() {}, nil
	}
	made, err := l.register(b)
	if err != nil {
		return nil, err
	}
	l.mu.Lock()
	if c.regions = append(c.regions, made); c.err != nil {
		made.withdraw(c)
	}
	l.mu.Unlock()
	return func() {
		l.mu.Lock()
		c.regions = slices.DeleteFunc(c.regions, func(other *region) bool { return other == made })
		if l.mu.Unlock(); made.shared != nil {
			l.giveUp(made.shared, lingers)
		} else {
			made.Close()
		}
	}, nil
}

// locate finds the newest region that has a request's buffer. The caller holds mu.
func (r *Request) locate() (err error) {
	address, size := gpu.AddressOf(r.buf), uint64(len(r.buf))
	if r.borrowed || size == 0 {
		return nil
	}
	r.region = nil
	for _, region := range slices.Backward(r.channel.regions) {
		switch offset := address - region.Address; {
		case offset < region.Size && size <= region.Size-offset:
			r.region = region
			return nil
		case region.GPU != nil && (offset < region.Size || region.Address-address < size):
			err = fault.Argument.Errorf("%d bytes at %#x lie only partly in the GPU memory that was registered", size, address)
		}
	}
	return err
}

// borrow registers a large buffer that is in no region, until its request is done. The caller holds mu,
// which it gives up for that long.
func (r *Request) borrow(receives bool) {
	l := r.channel.link
	if r.region != nil || len(r.buf) < DirectFrom || l.conns.fast == 0 || !l.node.fabric.MayBorrow() {
		return
	}
	l.mu.Unlock()
	defer l.mu.Lock()
	r.region, _ = l.register(lane.Buffer{Address: gpu.AddressOf(r.buf), Size: uint64(len(r.buf)), Receives: receives}) // never fails
	r.borrowed = true
}

func (r *Request) giveBack() {
	if r.borrowed {
		r.region.Close()
	}
	r.region, r.borrowed = nil, false
}

// onGPU returns the request's region, if that lies on a GPU.
func (r *Request) onGPU() *region {
	if r.region != nil && r.region.GPU != nil {
		return r.region
	}
	return nil
}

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

// store is the function of that name for a caller that holds mu. It gives that up while a GPU is waited for.
func (l *link) store(onGPU *region, dst, src []byte, watched bool, failed *error) int {
	if onGPU != nil && len(src) > 0 {
		l.mu.Unlock()
		defer l.mu.Lock()
	}
	return store(onGPU, dst, src, watched, failed)
}

// store is put for a receive's buffer, wherever that lies. The caller has claimed that part of it.
func store(onGPU *region, dst, src []byte, watched bool, failed *error) int {
	if onGPU == nil {
		return put(dst, src, watched)
	}
	n := min(len(dst), len(src))
	if *failed == nil {
		*failed = onGPU.Store(dst, src[:n])
	}
	return n
}
