package fabric

import "github.com/hetlink/hetlink/core/endpoint"

// headersPosted is how many a peer may send before the program reads a completion queue.
const headersPosted = 32

// inbound is one peer's way to an ep.
type inbound struct {
	e       *ep
	peer    *peer // nil until it has said hello
	headers pipe
	message message // the one that is being matched
	failure error
}

// greet takes the endpoints that peers have dialed.
func (e *ep) greet() {
	for end := e.listener.TryAccept(); end != nil; end = e.listener.TryAccept() {
		in := &inbound{e: e, headers: pipe{end: end}}
		for range headersPosted {
			in.headers.expect(headerSize + maxInline)
		}
		e.inbound = append(e.inbound, in)
	}
}

// progress reports whether nothing more will come of it.
func (in *inbound) progress() bool {
	for p := in.headers.ended(); p != nil && in.failure == nil; p = in.headers.ended() {
		if err := in.parse(p); err != nil {
			in.end(in.headers.end.Blame(err))
		} else if in.e.touch(in.headers.end); p.Tag() == tagHello || in.e.arrive(&in.message) {
			in.headers.drop()
			in.headers.expect(headerSize + maxInline)
		} else {
			break
		}
	}
	return in.failure != nil
}

func (in *inbound) parse(p *request) error {
	if err := p.err(); err != nil {
		return err
	}
	if in.peer == nil && p.Tag() == tagHello && p.Size() == len(endpoint.Name{}) {
		in.peer = in.e.table.named(endpoint.Name(p.bytes))
		return nil
	}
	h, bytes, err := parseHeader(p.bytes[:p.Size()])
	in.message = message{h, in, p.Tag() == tagOffer, bytes}
	if err != nil || in.peer == nil || (p.Tag() != tagOffer && (p.Tag() != tagShort || h.size != uint64(len(bytes)))) {
		return errProtocol
	}
	return nil
}

func (in *inbound) end(err error) {
	if in.failure = err; in.peer != nil {
		in.e.lose(in.peer, err)
	}
	in.e.running.Go(func() { _ = hangUp(in.headers.end) }) // it has sent nothing
}

// take fetches so many bytes of an offer.
func (in *inbound) take(offer header, wanted uint64, c completion) {
	b, end := c.memory, in.headers.end
	if b.Size = wanted; in.failure != nil {
		in.e.fail(c.operation, in.failure)
		return
	}
	t := in.e.newTransfer(end, c)
	if err := end.Take(&t.Request, b, endpoint.Ticket{Key: offer.key, Size: offer.size}); err != nil {
		in.e.fail(c.operation, err)
	}
}
