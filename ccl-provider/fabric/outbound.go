package fabric

import (
	"cmp"
	"context"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/core/endpoint"
	"github.com/hetlink/hetlink/internal/fifo"
)

// headersAhead is how many may wait for a peer before a send is asked to try again.
const headersAhead = 64

// envelope is a message to a peer: a hello, or a header and any bytes that go with it.
type envelope struct {
	endpoint.Slot
	bytes  []byte // their room is kept for the next use
	tag    uint64
	result completion // of a short message
}

// outbound is an ep's way to one peer.
type outbound struct {
	e         *ep
	end       *endpoint.Endpoint
	peer      *peer
	envelopes fifo.Queue[*envelope] // which end in their order
	spare     endpoint.Spares[envelope]
	bye       endpoint.Slot
	offers    int // that have not been taken
	failure   error
	mourned   bool

	dialing   bool
	unreached error  // why the dial failed
	dialed    func() // lets the process exit
}

// outboundTo dials in the background, since no call may block. Envelopes wait meanwhile.
func (e *ep) outboundTo(p *peer) *outbound {
	if out := e.to[p]; out != nil {
		return out
	}
	out, name := &outbound{e: e, end: endpoint.New(), peer: p, dialing: true}, e.listener.Name()
	e.to[p], e.outbound = out, append(e.outbound, out)
	hello := &envelope{bytes: name[:], tag: tagHello}
	hello.Eager, hello.Detached = true, true
	out.envelopes.Push(hello)
	e.running.Go(out.dial)
	return out
}

// dial is not given up at the ep's close: what was injected before that is still delivered.
func (out *outbound) dial() {
	address, _ := out.peer.name.Address() // the table has checked it
	err := cabi.Guard(func() error { return out.end.Dial(context.Background(), address, endpoint.Options{}) })
	out.e.domain.Lock()
	defer out.e.domain.Unlock()
	if out.dialing, out.unreached = false, err; err == nil {
		out.bye.Receive(out.end.Messages(), nil, nil)
	}
	for _, v := range out.envelopes.Items() {
		out.post(v)
	}
	if out.dialed != nil {
		out.dialed()
	}
}

func (out *outbound) post(v *envelope) {
	if !out.dialing && out.unreached == nil {
		v.Send(out.end.Messages(), v.bytes, v.tag, v.Eager, nil)
	}
}

func (out *outbound) send(op operation) error {
	if out.failure != nil {
		out.e.fail(op, out.failure)
		return nil //nolint:nilerr // it is in the completion
	}
	if out.envelopes.Len() >= headersAhead || out.offers >= maxQueued {
		out.e.progress()
		return unix.EAGAIN
	}
	h := header{tag: op.tag, data: op.data, size: op.size}
	h.bits = bitIf(op.flags&flagTagged != 0, bitTagged) | bitIf(op.flags&flagData != 0, bitData)
	op.flags &^= flagData // which in a completion means that data came
	v, c := out.spare.Get(), completion{operation: op, source: anyPeer}
	if op.flags&flagInject == 0 && (op.size > maxInline || op.flags&flagMatches != 0) {
		t := out.e.newTransfer(out.end, c)
		ticket, err := out.end.Offer(&t.Request, op.memory)
		if err != nil {
			return err
		}
		h.key, t.offers = ticket.Key, &out.offers
		v.bytes, v.tag, v.Eager = h.append(v.bytes[:0]), tagOffer, true
		out.offers++
	} else {
		v.bytes = slices.Grow(h.append(v.bytes[:0]), int(op.size))[:headerSize+op.size]
		if err := op.memory.Fetch(v.bytes[headerSize:]); err != nil {
			return err
		}
		v.tag, v.Eager, v.result = tagShort, op.flags&(flagArrives|flagMatches) == 0, c
	}
	v.Detached = v.tag == tagShort && op.silent
	if v.Detached && out.dialed == nil && out.dialing {
		out.dialed = endpoint.DelayExit()
	}
	out.envelopes.Push(v)
	out.post(v)
	out.e.touch(out.end)
	out.settle()
	return nil
}

// settle completes the short messages that have gone.
func (out *outbound) settle() {
	for !out.dialing && out.envelopes.Len() > 0 && out.envelopes.At(0).Done() {
		v := out.envelopes.Pop()
		if v.tag == tagShort {
			v.result.err = out.end.Blame(cmp.Or(out.unreached, v.Err()))
			out.e.complete(v.result)
		}
		out.spare.Put(v)
	}
}

func (out *outbound) progress() {
	e := out.e
	if out.settle(); !out.dialing && out.failure == nil && out.bye.Done() {
		out.failure = out.end.Blame(cmp.Or(out.unreached, failureOf(&out.bye), errProtocol))
		out.end.Cancel()
	}
	// Any endpoint from the peer has the last word, because what it sent before it went still counts.
	if out.failure != nil && !out.mourned && !e.hearsFrom(nil) && !e.hearsFrom(out.peer) {
		out.mourned = true
		e.lose(out.peer, out.failure)
	}
}
