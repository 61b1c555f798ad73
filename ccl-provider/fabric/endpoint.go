package fabric

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/cabi/bodies"
	"github.com/hetlink/hetlink/core/face"
)

const maxSize = 1<<40 - 1

// operation is a send or a receive as the program posted it.
type operation struct {
	flags                   uint64
	buffer, context         uintptr
	size, tag, ignore, data uint64
	peer                    *peer // nil for a receive from anyone
	onGPU                   bool
	silent                  bool // only a failure is reported
}

// binding is where completions of one direction go.
type binding struct {
	queue     *queue
	selective bool
}

// endpoint sends to and receives from the peers of its table. Its domain's lock guards it.
type endpoint struct {
	domain   *domain
	caps     uint64
	listener *face.HostListener
	table    *table
	bindings [2]binding // for receives and for sends
	matcher

	to       map[*peer]*outbound
	outbound []*outbound
	inbound  []*inbound
	callers  []*pipe // that have yet to say hello
	lost     map[*peer]error
	// recent are the channels that are read on the caller's thread. The link's own threads read the rest.
	recent [4]*face.HostChannel
	turn   int

	ctx     context.Context
	stop    context.CancelFunc
	running sync.WaitGroup
}

func openEndpoint(d *domain, caps uint64) (e *endpoint, err error) {
	e = &endpoint{domain: d, caps: caps, to: map[*peer]*outbound{}, lost: map[*peer]error{}}
	e.directed, e.claimed = caps&capDirected != 0, map[uintptr]*message{}
	if e.listener, err = face.ListenHost(""); err == nil {
		e.ctx, e.stop = context.WithCancel(context.Background())
	}
	return e, err
}

func (e *endpoint) bind(to any, flags uint64) {
	switch to := to.(type) {
	case *table:
		e.table = to
	case *queue:
		for i, direction := range []uint64{flagReceive, flagSend} {
			if flags&direction != 0 {
				e.bindings[i] = binding{to, flags&flagSelective != 0}
			}
		}
		if !slices.Contains(to.endpoints, e) {
			to.endpoints = append(to.endpoints, e)
		}
	}
}

func (e *endpoint) bindingOf(op *operation) binding {
	return e.bindings[bitIf[uint32](op.flags&flagSend != 0, 1)]
}

func (e *endpoint) post(op operation, number uint64) (err error) {
	b, sends := e.bindingOf(&op), op.flags&flagSend != 0
	switch {
	case b.queue == nil || e.table == nil:
		return errUnbound
	case op.size > maxSize || (op.flags&flagInject != 0 && op.size > maxInline):
		return unix.EMSGSIZE
	case op.buffer == 0 && op.size > 0:
		return invalid("the buffer is NULL")
	}
	// Without FI_DIRECTED_RECV a receive's address may be anything, and only says whose loss ends it.
	if op.peer, err = e.table.at(number); err != nil && (sends || (e.directed && number != anyPeer)) {
		return err
	}
	op.silent = op.silent || (b.selective && op.flags&flagReports == 0)
	if op.onGPU = e.caps&capGPUs != 0 && op.size > 0 && face.OnGPU(op.buffer); op.onGPU {
		cabi.UsesGPU()
	}
	if sends {
		return e.outboundTo(op.peer).send(op)
	}
	return e.receive(op)
}

func (e *endpoint) complete(c completion) {
	q := e.bindingOf(&c.operation).queue
	c.flags &= flagUntagged | flagTagged | flagReceive | flagSend | flagData
	switch {
	case c.err != nil:
		q.failed.Push(c)
	case !c.silent:
		q.done.Push(c)
	}
}

func (e *endpoint) fail(op operation, err error) {
	op.size = 0
	e.complete(completion{operation: op, source: anyPeer, err: err})
}

func (e *endpoint) touch(channel *face.HostChannel) {
	if !slices.Contains(e.recent[:], channel) {
		e.recent[e.turn%len(e.recent)] = channel
		e.turn++
	}
}

// progress reports whether a long message is on its way.
func (e *endpoint) progress() (busy bool) {
	if e.table == nil {
		return false
	}
	for _, channel := range e.recent {
		if channel != nil {
			channel.Poll()
		}
	}
	e.greet()
	for _, out := range e.outbound {
		busy = out.progress() || busy
	}
	e.inbound = slices.DeleteFunc(e.inbound, func(in *inbound) bool {
		if in.bodies.posted > 0 && in.bodies.channel != nil {
			in.bodies.channel.Help()
		}
		ended := in.progress()
		busy = busy || in.bodies.parcels.Len() > 0
		return ended
	})
	return busy
}

func (e *endpoint) hearsFrom(p *peer) bool {
	return slices.ContainsFunc(e.inbound, func(in *inbound) bool { return in.peer == p })
}

// lose ends the receives that wait for a peer, unless that has closed its endpoint: a program may still cancel those.
func (e *endpoint) lose(p *peer, err error) {
	if errors.Is(err, errBye) || errors.Is(err, face.ErrNotListening) || e.lost[p] != nil {
		return
	}
	if !errors.Is(err, face.ErrGoodbye) { // many programs exit without closing
		face.Report(err)
	}
	e.lost[p] = err
	for i := 0; i < e.posted.Len(); {
		if e.posted.At(i).peer == p {
			e.fail(e.posted.Take(i), err)
		} else {
			i++
		}
	}
}

// background runs f, which must not block, with the lock once work is done without it.
func (e *endpoint) background(work func() error, f func(error)) {
	e.running.Go(func() {
		err := cabi.Guard(work)
		e.domain.Lock()
		defer e.domain.Unlock()
		f(err)
	})
}

// close delivers the short messages that were sent, and drops all else without a completion.
func (e *endpoint) close() {
	for i, b := range e.bindings {
		if b.queue != nil {
			b.queue.endpoints = slices.DeleteFunc(b.queue.endpoints, func(other *endpoint) bool { return other == e })
			e.bindings[i].queue = new(queue)
		}
	}
	e.listener.Close()
	e.stop()
	e.domain.Unlock()
	defer e.domain.Lock()
	e.running.Wait()
	var closing sync.WaitGroup
	for _, out := range e.outbound {
		closing.Go(func() { hangUp(&out.heads, &out.bodies, &out.devices) })
	}
	for _, in := range e.inbound {
		closing.Go(func() { hangUp(&in.heads, &in.bodies, &in.devices) })
	}
	for _, caller := range e.callers {
		caller.channel.Abort(errClosed)
	}
	closing.Wait()
}

var errClosed = errors.New("its endpoint was closed")

func hangUp(heads, bodies *pipe, devices *onGPUs) {
	if devices.Close(); bodies.channel != nil {
		bodies.channel.Abort(errClosed) // it must let go of the program's buffers
	}
	if heads.channel != nil {
		_ = heads.channel.Send(&face.HostRequest{Eager: true}, nil, tagBye) // the peer may be gone
		if err := heads.channel.Close(context.Background()); err != nil && heads.parcels.Len() > 0 && heads.sends {
			face.Report(blame(heads.channel, err))
		}
	}
}

// onGPUs carries the bodies that come from or go to a GPU. The receiver listens, and says where in its grant.
type onGPUs = bodies.Way[completion]

func (e *endpoint) moved(c completion, err error) {
	e.domain.Lock()
	defer e.domain.Unlock()
	c.err = cmp.Or(err, c.err)
	e.complete(c)
}
