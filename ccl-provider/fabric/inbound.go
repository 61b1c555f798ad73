package fabric

import (
	"slices"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/core/face"
)

// headsPosted is how many heads a peer may send before the program reads a completion queue.
const headsPosted = 32

// inbound is one peer's way to an endpoint.
type inbound struct {
	e                     *endpoint
	peer                  *peer
	pairing               uint64
	heads, grants, bodies pipe
	devices               onGPUs
	message               message // the one that is being matched
	failure               error
}

// greet takes the channels that peers have opened, once each has said whose it is.
func (e *endpoint) greet() {
	for channel := e.listener.TryAccept(); channel != nil; channel = e.listener.TryAccept() {
		caller := &pipe{channel: channel}
		caller.expect(helloSize)
		e.callers = append(e.callers, caller)
	}
	e.callers = slices.DeleteFunc(e.callers, func(caller *pipe) bool {
		p := caller.ended()
		switch {
		case p == nil:
		case p.err() != nil || p.Size() != helloSize || (p.Tag() != tagHeads && p.Tag() != tagBodies):
			caller.channel.Abort(errProtocol)
		default:
			e.inboundFrom(e.table.named(face.Name(p.bytes)), le.Uint64(p.bytes[helloSize-8:])).attach(caller.channel, p.Tag())
		}
		return p != nil
	})
}

func (e *endpoint) inboundFrom(p *peer, pairing uint64) *inbound {
	for _, in := range e.inbound {
		if in.peer == p && in.pairing == pairing {
			return in
		}
	}
	in := &inbound{e: e, peer: p, pairing: pairing, grants: pipe{sends: true}, devices: onGPUs{Ended: e.moved}}
	e.inbound = append(e.inbound, in)
	return in
}

func (in *inbound) attach(channel *face.HostChannel, role uint64) {
	switch {
	case role == tagBodies && in.bodies.channel == nil:
		in.bodies.channel = channel
	case role == tagHeads && in.heads.channel == nil:
		in.heads.channel, in.grants.channel = channel, channel
		for range headsPosted {
			in.heads.expect(headSize + maxInline)
		}
	default:
		channel.Abort(errProtocol)
	}
}

// progress reports whether nothing more will come of it.
func (in *inbound) progress() bool {
	for p := in.heads.ended(); p != nil && in.failure == nil; p = in.heads.ended() {
		if err := in.parse(p); err != nil {
			in.end(blame(in.heads.channel, err))
		} else if in.e.touch(in.heads.channel); in.e.arrive(&in.message) {
			in.heads.drop()
			in.heads.expect(headSize + maxInline)
		} else {
			break
		}
	}
	in.grants.settle(in.e)
	in.bodies.settle(in.e)
	return in.failure != nil && in.bodies.parcels.Len() == 0
}

func (in *inbound) parse(p *parcel) error {
	if err := p.err(); err != nil {
		return err
	}
	h, bytes, err := parseHead(p.bytes[:p.Size()])
	in.message = message{h, in, p.Tag() == tagOffer, bytes}
	if err != nil || (p.Tag() != tagOffer && (p.Tag() != tagShort || h.size != uint64(len(bytes)))) {
		return errProtocol
	}
	return nil
}

func (in *inbound) end(err error) {
	in.failure, in.bodies.failure = err, err
	in.e.lose(in.peer, err)
	in.devices.Interrupt()
	heads, bodies := pipe{channel: in.heads.channel}, pipe{channel: in.bodies.channel}
	in.e.running.Go(func() { hangUp(&heads, &bodies, &in.devices) })
}

// grant asks for so many bytes of an offer. Bodies come in the order of their grants.
func (in *inbound) grant(offer head, wanted uint64, c completion) {
	if in.failure != nil {
		in.e.fail(c.operation, in.failure)
		return
	}
	answer := in.grants.next()
	h := head{number: offer.number, size: wanted, bits: offer.bits&bitGPU | bitIf[uint32](c.onGPU, bitGPU)}
	answer.bytes, answer.tag, answer.Eager = h.append(answer.room[:0]), tagGrant, true
	if h.bits&bitGPU == 0 {
		p := in.bodies.next()
		p.bytes, p.reports, p.result = cabi.BytesAt(c.buffer, wanted), true, c
		in.bodies.add(p)
	} else {
		address := in.devices.Listen(in.e.ctx)
		answer.bytes = append(answer.bytes, address[:]...)
		in.devices.Move(in.e.ctx, c, false, c.buffer, wanted)
	}
	answer.room = answer.bytes
	in.grants.add(answer)
}
