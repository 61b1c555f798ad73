package fabric

import (
	"context"
	"math/rand/v2"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/cabi/bodies"
	"github.com/hetlink/hetlink/core"
	"github.com/hetlink/hetlink/core/face"
)

// headsAhead is how many heads may wait for a peer before a send is asked to try again.
const headsAhead = 64

// outbound is an endpoint's way to one peer.
type outbound struct {
	e                     *endpoint
	peer                  *peer
	heads, grants, bodies pipe
	devices               onGPUs
	offers                map[uint32]operation
	offered               uint32
	failure               error
	mourned               bool
	dialed                func() // lets the process exit
}

// outboundTo dials in the background, since no call may block. Heads wait in their pipe meanwhile.
func (e *endpoint) outboundTo(p *peer) *outbound {
	if out := e.to[p]; out != nil {
		return out
	}
	out := &outbound{e: e, peer: p, heads: pipe{sends: true}, bodies: pipe{sends: true}, offers: map[uint32]operation{}}
	out.devices.Ended = e.moved
	e.to[p], e.outbound = out, append(e.outbound, out)
	name := e.listener.Name()
	hello := le.AppendUint64(name[:], rand.Uint64())
	for tag, pipe := range map[uint64]*pipe{tagHeads: &out.heads, tagBodies: &out.bodies} {
		first := &parcel{bytes: hello, tag: tag}
		first.Eager, first.Detached = true, true
		pipe.add(first)
	}
	for range 8 {
		out.grants.expect(grantSize)
	}
	var heads, bodies *face.HostChannel
	e.background(func() (err error) {
		address, _ := p.name.Address() // the table has checked it
		// Not the endpoint's context: what was injected before its close is still delivered.
		if heads, err = face.DialHost(context.Background(), address, face.DialOptions{}); err == nil {
			bodies, err = face.DialHost(context.Background(), address, face.DialOptions{})
		}
		return err
	}, func(err error) {
		out.heads.channel, out.grants.channel, out.bodies.channel = heads, heads, bodies
		out.heads.failure, out.grants.failure, out.bodies.failure = err, err, err
		out.heads.post()
		if out.bodies.post(); out.dialed != nil {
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
	if out.heads.parcels.Len() >= headsAhead || len(out.offers) >= maxQueued {
		out.e.progress()
		return unix.EAGAIN
	}
	h := head{tag: op.tag, data: op.data, size: op.size, number: out.offered}
	h.bits = bitIf[uint32](op.flags&flagTagged != 0, bitTagged) | bitIf[uint32](op.flags&flagData != 0, bitData) | bitIf[uint32](op.onGPU, bitGPU)
	op.flags &^= flagData // which in a completion means that data came
	p := out.heads.next()
	p.bytes, p.tag, p.Eager = h.append(p.room[:0]), tagOffer, op.flags&(flagArrives|flagMatches) == 0
	if op.flags&flagInject == 0 && (op.size > maxInline || op.flags&flagMatches != 0) {
		out.offers[h.number], p.Eager = op, true
		out.offered++
	} else {
		p.bytes = slices.Grow(p.bytes, int(op.size))[:headSize+op.size]
		if !op.onGPU {
			copy(p.bytes[headSize:], cabi.BytesAt(op.buffer, op.size))
		} else if err := bodies.Fetch(p.bytes[headSize:], op.buffer); err != nil {
			return err
		}
		p.tag, p.reports, p.result = tagShort, true, completion{operation: op, source: anyPeer}
	}
	p.room, p.Detached = p.bytes, p.tag == tagShort && op.silent
	if p.Detached && out.dialed == nil && out.heads.channel == nil && out.heads.failure == nil {
		out.dialed = face.DelayExit()
	}
	out.heads.add(p)
	out.e.touch(out.heads.channel)
	out.heads.settle(out.e)
	return nil
}

// progress reports whether a body is on its way.
func (out *outbound) progress() bool {
	out.heads.settle(out.e)
	for p := out.grants.ended(); p != nil && out.failure == nil; p = out.grants.ended() {
		err := p.err()
		if err == nil {
			err = out.granted(p.bytes[:p.Size()])
		}
		if err != nil {
			out.end(blame(out.heads.channel, err))
			break
		}
		out.grants.drop()
		out.grants.expect(grantSize)
	}
	if out.bodies.settle(out.e); out.failure != nil {
		out.mourn()
	}
	return out.bodies.parcels.Len() > 0
}

func (out *outbound) granted(b []byte) error {
	h, address, err := parseHead(b)
	op, found := out.offers[h.number]
	if err != nil || !found || h.size > op.size || (op.onGPU && h.bits&bitGPU == 0) || (h.bits&bitGPU != 0 && len(address) != len(core.Address{})) {
		return errProtocol
	}
	delete(out.offers, h.number)
	c := completion{operation: op, source: anyPeer}
	if h.bits&bitGPU != 0 {
		out.devices.Dial(out.e.ctx, core.Address(address))
		out.devices.Move(out.e.ctx, c, true, c.buffer, h.size)
		return nil
	}
	p := out.bodies.next()
	p.bytes, p.tag, p.Eager, p.reports, p.result = cabi.BytesAt(op.buffer, h.size), tagBody, false, true, c
	out.bodies.add(p)
	return nil
}

func (out *outbound) end(err error) {
	out.failure = err
	for number, op := range out.offers {
		delete(out.offers, number)
		out.e.fail(op, err)
	}
	out.devices.Interrupt()
}

// mourn waits for any channel from the peer to have the last word, because what it sent before it went still counts.
func (out *outbound) mourn() {
	e := out.e
	if !out.mourned && len(e.callers) == 0 && !e.hearsFrom(out.peer) {
		out.mourned = true
		e.lose(out.peer, out.failure)
	}
}
