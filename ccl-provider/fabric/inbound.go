package fabric

import "github.com/hetlink/hetlink/core/endpoint"

// headersPosted is how many a peer may send before the program reads a completion queue.
const headersPosted = 32

// inbound is one peer's way to an ep.
type inbound struct {
	e       *ep
	end     *endpoint.Endpoint
	peer    *peer   // nil until it has said hello
	message message // the one that is being matched
	failure error

	next     int // of the receives, which end in their order
	receives [headersPosted]endpoint.Slot
	room     [headersPosted][headerSize + maxInline]byte
}

// greet takes the endpoints that peers have dialed.
func (e *ep) greet() {
	for end := e.listener.TryAccept(); end != nil; end = e.listener.TryAccept() {
		in := &inbound{e: e, end: end}
		for range headersPosted {
			in.postNext()
		}
		e.inbound = append(e.inbound, in)
	}
}

func (in *inbound) postNext() {
	in.receives[in.next].Receive(in.end.Messages(), in.room[in.next][:], nil)
	in.next = (in.next + 1) % headersPosted
}

// progress reports whether nothing more will come of it.
func (in *inbound) progress() bool {
	for ; in.receives[in.next].Done(); in.postNext() {
		r := &in.receives[in.next]
		if err := in.parse(r, in.room[in.next][:]); err != nil {
			in.finish(in.end.Blame(err))
			return true
		}
		if in.e.touch(in.end); r.Tag() != tagHello && !in.e.arrive(&in.message) {
			break
		}
	}
	return false
}

// failureOf takes a goodbye for the failure of a receive.
func failureOf(r *endpoint.Slot) error {
	if r.Err() == nil && r.Tag() == tagBye {
		return errBye
	}
	return r.Err()
}

func (in *inbound) parse(r *endpoint.Slot, room []byte) error {
	if err := failureOf(r); err != nil {
		return err
	}
	if in.peer == nil && r.Tag() == tagHello && r.Size() == len(endpoint.Name{}) {
		in.peer = in.e.table.named(endpoint.Name(room))
		return nil
	}
	h, bytes, err := parseHeader(room[:r.Size()])
	in.message = message{h, in, r.Tag() == tagOffer, bytes}
	if err != nil || in.peer == nil || (r.Tag() != tagOffer && (r.Tag() != tagShort || h.size != uint64(len(bytes)))) {
		return errProtocol
	}
	return nil
}

func (in *inbound) finish(err error) {
	if in.failure = err; in.peer != nil {
		in.e.lose(in.peer, err)
	}
	in.e.running.Go(func() { _ = hangUp(in.end) }) // it has sent nothing
}

// take fetches so many bytes of an offer.
func (in *inbound) take(offer header, wanted uint64, c completion) {
	b := c.memory
	if b.Size = wanted; in.failure != nil {
		in.e.fail(c.operation, in.failure)
		return
	}
	t := in.e.newTransfer(in.end, c)
	if err := in.end.Take(&t.Request, b, endpoint.Ticket{Key: offer.key, Size: offer.size}); err != nil {
		in.e.fail(c.operation, err)
	}
}
