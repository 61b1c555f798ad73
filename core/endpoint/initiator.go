package endpoint

import (
	"slices"

	"github.com/hetlink/hetlink/core/internal/wire"
)

// inFlight is how many requests the peer has at once. Each is at most two of a channel's sends.
const inFlight = wire.Window / 4

// MaxShort bytes go with the header of their put.
const MaxShort = wire.MaxShortPut

// Remote is a place in memory that the peer has registered.
type Remote struct{ Key, Address uint64 }

// OnGPU reports whether that is a GPU's.
func (r Remote) OnGPU() bool { return wire.VendorOfKey(r.Key) != wire.Host }

// Ticket stands for a buffer that has been offered.
type Ticket = wire.Ticket

// Put writes a buffer to the peer's memory. It is done once the bytes are in place.
// With copied the buffer is free when Put returns, and has at most MaxShort bytes.
func (e *Endpoint) Put(r *Request, b Buffer, to Remote, copied bool) error {
	if r.extra(0); !copied && (b.GPU != nil || b.Size > MaxShort) {
		return e.request(r, wire.TagPut, b, to)
	}
	if err := b.Fetch(r.extra(int(b.Size))); err != nil {
		return err
	}
	return e.request(r, wire.TagShortPut, b, to)
}

// Get reads the peer's memory into a buffer.
func (e *Endpoint) Get(r *Request, b Buffer, from Remote) error {
	r.extra(0)
	return e.request(r, wire.TagGet, b, from)
}

// Take receives the start of what the peer has offered, or all of it. Each offer is taken once.
func (e *Endpoint) Take(r *Request, b Buffer, t Ticket) error {
	r.extra(0)
	return e.request(r, wire.TagTake, b, Remote{Key: t.Key})
}

// Atomic changes a word of the peer's host memory. It leaves the old one in a buffer of the host's, unless that has no address.
func (e *Endpoint) Atomic(r *Request, old Buffer, at Remote, c Change) error {
	c.append(r.extra(wire.AtomicSize)[:0])
	return e.request(r, wire.TagAtomic, old, at)
}

// extra makes room for what follows the header.
func (r *Request) extra(size int) []byte {
	r.room = slices.Grow(r.room[:0], wire.AccessSize+size)[:wire.AccessSize+size]
	return r.room[wire.AccessSize:]
}

func (e *Endpoint) request(r *Request, tag uint64, b Buffer, at Remote) error {
	err := r.begin(e, b)
	if err == nil {
		e.initiator.add(r, tag, at)
	}
	return err
}

// initiator runs this side's requests, which end in their order.
type initiator struct {
	queue
	worker worker

	// The step's own.
	posted         int // headers in flight
	batches        [flying]batch
	filled, landed int // how many of those so far
}

func (in *initiator) add(r *Request, tag uint64, at Remote) {
	if r.parent != nil {
		r.extra(0)
	}
	r.tag, r.access = tag, wire.Access{Key: at.Key, Address: at.Address, Size: r.buffer.Size, Vendor: r.buffer.vendor()}
	in.count.Add(1)
	in.push(r)
}

func (in *initiator) step() {
	c, refused := in.ready()
	for in.collect(); c != nil || refused != nil; {
		for in.started < in.requests.Len() && in.posted < inFlight && in.start(c, refused) {
			in.posted++
		}
		if in.started == 0 {
			return
		}
		r := in.requests.At(0)
		over, err := r.outcome()
		if over && err == nil && r.answer.posted && (r.answer.Tag() != wire.TagDone || r.answer.Size() != len(r.answerRoom())) {
			err = errMalformed
		}
		if in.trouble(err); !over {
			return
		}
		if in.posted--; r.batched > 0 {
			in.landed++
		}
		for range max(r.batched, 1) {
			in.pop().endAccess(err)
		}
	}
}

// start reports false while the next request waits for an earlier batch.
func (in *initiator) start(c *channels, refused error) bool {
	r, b := in.requests.At(in.started), &in.batches[in.filled%flying]
	if r.header.refused, r.batched = refused, 0; refused == nil && r.mayBatch(c) {
		if in.filled-in.landed == flying {
			return false
		}
		b.fill(&in.queue, c)
		r.batched, in.filled = len(b.buffers), in.filled+1
	}
	if in.started += max(r.batched, 1); refused == nil {
		in.post(c, r, b)
	}
	return true
}

func (r *Request) mayShare(c *channels) bool {
	return r.access.Vendor == wire.VendorOfKey(r.access.Key) && c.mayShare()
}

func (in *initiator) post(c *channels, r *Request, b *batch) {
	on, a, puts := c.requests[0], &r.access, r.tag == wire.TagPut
	onGPU := a.ViaDevices(r.tag)
	if !onGPU || puts { // or the payload is answer enough
		r.answer.Receive(on, r.answerRoom(), in.poke)
	}
	if r.batched > 1 {
		r.header.Send(on, b.header, r.tag-wire.TagPut+wire.TagPuts, true, in.poke)
		in.worker.add(&r.job, together(b.buffers, puts), &in.actor)
		return
	}
	a.Shares = onGPU && r.mayShare(c)
	a.Append(r.room[:0])
	switch r.header.Send(on, r.room, r.tag, true, in.poke); {
	case onGPU:
		in.worker.add(&r.job, task{buffer: r.buffer, sends: puts, shares: a.Shares}, &in.actor)
	case puts:
		r.payload.Send(on, r.buffer.bytes(), wire.TagPayload, true, in.poke)
	}
}

// answerRoom is where the bytes of the answer go.
func (r *Request) answerRoom() []byte {
	switch {
	case r.tag == wire.TagPut || r.tag == wire.TagShortPut:
		return nil
	case r.buffer.Address == 0 && r.tag == wire.TagAtomic:
		return r.word[:r.buffer.Size]
	}
	return r.buffer.bytes()
}
