package endpoint

import (
	"encoding/binary"
	"sync"
	"sync/atomic"

	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/fifo"
	"github.com/hetlink/hetlink/internal/logging"
)

// Offer keeps a buffer for the peer, and returns the ticket that the peer needs to Take it. The request is done once the bytes have arrived.
func (e *Endpoint) Offer(r *Request, b Buffer) (Ticket, error) {
	if err := r.begin(e, b); err != nil {
		return Ticket{}, err
	}
	return e.responder.offer(r), nil
}

// Serve lets the peer use the memory that this process has registered, whatever the program does meanwhile. It comes before any Offer.
// It calls notify as OnDone does: with nil after each put, get and atomic, and at last with why it has ended.
func (e *Endpoint) Serve(notify func(error)) {
	if e.admit() == nil {
		e.responder.start(notify)
		e.busy.Done()
	}
}

// responder serves the peer's requests in their order. Any refusal ends it, as it
// does a queue pair, since the payload that follows has nowhere to go.
type responder struct {
	actor
	worker  worker
	serving atomic.Int32

	offering sync.Mutex
	started  bool
	notify   func(error) // nil unless it serves registered memory
	offers   map[uint64]*Request
	offered  uint64
	ended    error

	// The step's own.
	room    []byte
	header  Slot
	current *Request // has a put's payload, or anything on a GPU. The next header waits for it
	several []Buffer // of that, if it is a batch
	answers fifo.Queue[*Request]
	spare   Spares[Request]
	drained bool
}

// start is for a caller that the endpoint has admitted.
func (rs *responder) start(notify func(error)) {
	rs.offering.Lock()
	fresh := !rs.started
	if fresh {
		rs.started, rs.notify, rs.offers = true, notify, map[uint64]*Request{}
		rs.busy.Add(1)
	}
	if rs.offering.Unlock(); fresh {
		rs.stir()
	}
}

func (rs *responder) offer(r *Request) Ticket {
	rs.start(nil)
	rs.offering.Lock()
	rs.offered++
	t, ended := Ticket{Key: wire.MakeKey(rs.offered, r.buffer.vendor()), Size: r.buffer.Size}, rs.ended
	if ended == nil {
		rs.offers[t.Key] = r
	}
	if rs.offering.Unlock(); ended != nil {
		r.endAccess(ended)
	}
	return t
}

func (rs *responder) step() {
	rs.offering.Lock()
	started, ended := rs.started, rs.ended
	if rs.offering.Unlock(); !started || rs.drained {
		return
	}
	c, err := rs.ready()
	if err == nil && c != nil {
		err = rs.serve(c.requests[1], ended != nil)
	}
	if err != nil && ended == nil {
		ended = err
		rs.end(err)
	}
	if rs.drained = ended != nil && rs.serving.Load() == 0; rs.drained {
		if rs.notify != nil {
			rs.notify(ended)
		}
		rs.busy.Done()
	}
}

func (rs *responder) end(cause error) {
	rs.trouble(cause)
	rs.offering.Lock()
	left := rs.offers
	rs.ended, rs.offers = cause, nil
	rs.offering.Unlock()
	for _, r := range left {
		r.endAccess(cause)
	}
}

// serve does all that it can without waiting.
func (rs *responder) serve(on *Channel, ended bool) error {
	for {
		// An answer's failure ends nothing: an initiator that has gone may have left puts that still count.
		for rs.answers.Len() > 0 && rs.answers.At(0).answer.Done() {
			r := rs.answers.Pop()
			rs.finish(r, r.answer.Err())
		}
		if r := rs.current; r != nil {
			over, err := r.outcome()
			if !over {
				return nil
			}
			if rs.current = nil; err == nil && r.payload.posted && (r.payload.Tag() != wire.TagPayload || uint64(r.payload.Size()) != r.access.Size) {
				err = errMalformed
			}
			if err == nil && (r.tag == wire.TagPut || r.tag == wire.TagShortPut) {
				rs.answer(on, r, nil)
			} else if rs.finish(r, err); err != nil {
				return err
			}
			continue
		}
		switch {
		case ended, rs.answers.Len() >= 2*inFlight: // an answer may end here long after the initiator has gone on
			return nil
		case rs.room == nil && rs.notify == nil:
			rs.room = make([]byte, wire.AccessSize)
		case rs.room == nil:
			rs.room = make([]byte, max(wire.AccessSize+MaxShort, wire.AccessSize*wire.MaxBatch))
		case !rs.header.Done():
			return nil
		case rs.header.Err() != nil:
			return rs.header.Err()
		default:
			if err := rs.handle(on); err != nil {
				return err
			}
		}
		rs.header.Receive(on, rs.room, rs.poke)
	}
}

func (rs *responder) handle(on *Channel) error {
	tag := rs.header.Tag()
	if tag == wire.TagPuts || tag == wire.TagGets {
		return rs.handleBatch(tag-wire.TagPuts+wire.TagPut, rs.room[:rs.header.Size()])
	}
	a, extra, err := wire.ParseAccess(tag, rs.room[:rs.header.Size()])
	if err != nil {
		return errMalformed
	}
	r, b, err := rs.claim(tag, a)
	if err != nil {
		return err
	}
	rs.serving.Add(1)
	switch r.tag, r.access = tag, a; {
	case tag == wire.TagAtomic:
		old, err := parseChange(extra).apply(b)
		if err != nil {
			rs.finish(r, logged(err))
			return err
		}
		rs.answer(on, r, binary.LittleEndian.AppendUint64(r.word[:0], old)[:a.Size])
	case tag == wire.TagShortPut && b.GPU == nil:
		copy(b.bytes(), extra)
		rs.answer(on, r, nil)
	case tag == wire.TagShortPut:
		rs.current, r.room = r, append(r.room[:0], extra...)
		rs.worker.add(&r.job, task{buffer: b, short: r.room}, &rs.actor)
	case a.ViaDevices(tag):
		rs.current = r
		rs.worker.add(&r.job, task{buffer: b, sends: tag != wire.TagPut, shares: a.Shares}, &rs.actor)
	case tag == wire.TagPut:
		rs.current = r
		r.payload.Receive(on, b.bytes(), rs.poke)
	default:
		rs.answer(on, r, b.bytes())
	}
	return nil
}

// handleBatch refuses all of it or none.
func (rs *responder) handleBatch(tag uint64, header []byte) error {
	r := rs.spare.Get()
	r.clearAccess()
	for r.tag, rs.several = tag, rs.several[:0]; len(rs.several) == 0 || len(header) > 0; {
		a, rest, err := wire.CutBatch(header)
		if err != nil {
			r.letGo(rs.Endpoint)
			return errMalformed
		}
		b, err := rs.hold(r, tag, a)
		if err != nil {
			return err
		}
		header, rs.several = rest, append(rs.several, b)
	}
	rs.serving.Add(1)
	rs.current = r
	rs.worker.add(&r.job, together(rs.several, tag == wire.TagGet), &rs.actor)
	return nil
}

// claim returns the memory that a request is for, and a Request that holds it. The key says truly whose that is.
func (rs *responder) claim(tag uint64, a wire.Access) (r *Request, b Buffer, err error) {
	if tag == wire.TagTake {
		rs.offering.Lock()
		defer rs.offering.Unlock()
		if r = rs.offers[a.Key]; r == nil || a.Size > r.buffer.Size {
			return nil, b, errMalformed
		}
		delete(rs.offers, a.Key)
		return r, Buffer{r.buffer.GPU, r.buffer.Address, a.Size}, nil
	}
	r = rs.spare.Get()
	r.clearAccess()
	b, err = rs.hold(r, tag, a)
	return r, b, err
}

// hold lets go of all that the request holds if it refuses an access.
func (rs *responder) hold(r *Request, tag uint64, a wire.Access) (Buffer, error) {
	if rs.notify == nil {
		return Buffer{}, errMalformed
	}
	var held *region
	if last := len(r.regions) - 1; last >= 0 && r.regions[last].key == a.Key { // as in most of a batch
		held = r.regions[last]
	} else if held = hold(a.Key, rs.Endpoint); held != nil {
		r.regions = append(r.regions, held)
	}
	if err := held.allow(tag, a); err != nil {
		r.letGo(rs.Endpoint)
		return Buffer{}, logged(err)
	}
	return Buffer{held.GPU, a.Address, a.Size}, nil
}

func (r *Request) letGo(user *Endpoint) {
	for _, held := range r.regions {
		held.letGo(user)
	}
	clear(r.regions)
	r.regions = r.regions[:0]
}

// logged is for a refusal, which the program here would not hear of otherwise.
func logged(err error) error {
	logging.Report(err)
	return err
}

// answer is never eager for an offer, so that one which is done has arrived.
func (rs *responder) answer(on *Channel, r *Request, bytes []byte) {
	if r.tag != wire.TagGet { // which still reads it
		r.letGo(rs.Endpoint)
	}
	r.answer.Send(on, bytes, wire.TagDone, r.tag != wire.TagTake, rs.poke)
	rs.answers.Push(r)
}

func (rs *responder) finish(r *Request, err error) {
	if rs.serving.Add(-1); r.tag == wire.TagTake {
		r.endAccess(err)
		return
	}
	r.letGo(rs.Endpoint)
	rs.spare.Put(r)
	rs.notify(nil)
}
