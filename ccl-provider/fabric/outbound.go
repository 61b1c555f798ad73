package fabric

import (
	"cmp"
	"context"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/core/endpoint"
)

// headersAhead is how many may wait for a peer before a send is asked to try again.
const headersAhead = 64

// outbound is an ep's way to one peer.
type outbound struct {
	e            *ep
	peer         *peer
	headers, bye pipe
	offers       int // that have not been taken
	failure      error
	mourned      bool
	dialing      bool
	dialed       func() // lets the process exit
}

// outboundTo dials in the background, since no call may block. Headers wait in their pipe meanwhile.
func (e *ep) outboundTo(p *peer) *outbound {
	if out := e.to[p]; out != nil {
		return out
	}
	end, name := endpoint.New(), e.listener.Name()
	out := &outbound{e: e, peer: p, headers: pipe{end: end, sends: true}, bye: pipe{end: end}, dialing: true}
	e.to[p], e.outbound = out, append(e.outbound, out)
	hello := &request{bytes: name[:], tag: tagHello}
	hello.Eager, hello.Detached = true, true
	out.headers.add(hello)
	out.bye.expect(0)
	e.running.Go(func() {
		address, _ := p.name.Address() // the table has checked it
		// Not given up at the ep's close: what was injected before that is still delivered.
		err := cabi.Guard(func() error { return end.Dial(context.Background(), address, endpoint.Options{}) })
		e.domain.Lock()
		defer e.domain.Unlock()
		out.headers.failure, out.bye.failure, out.dialing = err, err, false
		if out.headers.post(); out.dialed != nil {
			out.dialed()
		}
	})
	return out
}

func (out *outbound) send(op operation) error {
	if out.failure != nil {
		out.e.fail(op, out.failure)
		return nil //nolint:nilerr // it is in the completion
	}
	if out.headers.requests.Len() >= headersAhead || out.offers >= maxQueued {
		out.e.progress()
		return unix.EAGAIN
	}
	h, end := header{tag: op.tag, data: op.data, size: op.size}, out.headers.end
	h.bits = bitIf[uint64](op.flags&flagTagged != 0, bitTagged) | bitIf[uint64](op.flags&flagData != 0, bitData)
	op.flags &^= flagData // which in a completion means that data came
	p, c := out.headers.next(), completion{operation: op, source: anyPeer}
	if op.flags&flagInject == 0 && (op.size > maxInline || op.flags&flagMatches != 0) {
		t := out.e.newTransfer(end, c)
		ticket, err := end.Offer(&t.Request, op.memory)
		if err != nil {
			return err
		}
		h.key, t.offers = ticket.Key, &out.offers
		p.bytes, p.tag, p.Eager = h.append(p.room[:0]), tagOffer, true
		out.offers++
	} else {
		p.bytes = slices.Grow(h.append(p.room[:0]), int(op.size))[:headerSize+op.size]
		if op.memory.GPU == nil {
			copy(p.bytes[headerSize:], cabi.BytesAt(op.buffer, op.size))
		} else if err := endpoint.Fetch(p.bytes[headerSize:], op.buffer); err != nil {
			return err
		}
		p.tag, p.Eager, p.reports, p.result = tagShort, op.flags&(flagArrives|flagMatches) == 0, true, c
	}
	p.room, p.Detached = p.bytes, p.tag == tagShort && op.silent
	if p.Detached && out.dialed == nil && out.dialing {
		out.dialed = endpoint.DelayExit()
	}
	out.headers.add(p)
	out.e.touch(end)
	out.headers.settle(out.e)
	return nil
}

func (out *outbound) progress() {
	e := out.e
	out.headers.settle(e)
	if p := out.bye.ended(); p != nil && out.failure == nil {
		out.failure = out.bye.end.Blame(cmp.Or(p.err(), errProtocol))
		out.bye.end.Cancel()
	}
	// Any endpoint from the peer has the last word, because what it sent before it went still counts.
	if out.failure != nil && !out.mourned && !e.hearsFrom(nil) && !e.hearsFrom(out.peer) {
		out.mourned = true
		e.lose(out.peer, out.failure)
	}
}
