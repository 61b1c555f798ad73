package fabric

import (
	"context"
	"errors"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/core/endpoint"
	"github.com/hetlink/hetlink/internal/logging"
)

const maxSize = 1<<40 - 1

// operation is a send or a receive as the program posted it.
type operation struct {
	flags                   uint64
	buffer, context         uintptr
	size, tag, ignore, data uint64
	peer                    *peer // nil for a receive from anyone
	memory                  endpoint.Buffer
	silent                  bool // only a failure is reported
}

// binding is where completions of one direction go.
type binding struct {
	queue     *queue
	selective bool
}

// ep sends to and receives from the peers of its table. Its domain's lock guards it.
type ep struct {
	domain   *domain
	caps     uint64
	listener *endpoint.Listener
	table    *table
	bindings [2]binding // for receives and for sends
	matcher

	spare endpoint.Spares[transfer]
	ended endpoint.Inbox[*transfer] // on any thread. They wait for the program's next read

	to       map[*peer]*outbound
	outbound []*outbound
	inbound  []*inbound
	lost     map[*peer]error
	// recent are the channels that are read on the caller's thread. The link's own threads read the rest.
	recent [4]*endpoint.Channel
	turn   int

	running sync.WaitGroup
}

func openEndpoint(d *domain, caps uint64) (e *ep, err error) {
	e = &ep{domain: d, caps: caps, to: map[*peer]*outbound{}, lost: map[*peer]error{}}
	e.directed, e.claimed = caps&capDirected != 0, map[uintptr]*message{}
	e.listener, err = endpoint.Listen(endpoint.Options{})
	return e, err
}

func (e *ep) bind(to any, flags uint64) {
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

func (e *ep) bindingOf(op *operation) binding {
	return e.bindings[bitIf(op.flags&flagSend != 0, 1)]
}

func (e *ep) post(op operation, number uint64) (err error) {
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
	if op.memory = (endpoint.Buffer{Address: uint64(op.buffer), Size: op.size}); e.caps&capGPUs != 0 {
		if op.memory, err = endpoint.Locate(op.buffer, op.size); err != nil {
			return err
		} else if op.memory.GPU != nil {
			cabi.UsesGPU()
		}
	}
	if sends {
		return e.outboundTo(op.peer).send(op)
	}
	return e.receive(op)
}

func (e *ep) complete(c completion) {
	q := e.bindingOf(&c.operation).queue
	c.flags &= flagUntagged | flagTagged | flagReceive | flagSend | flagData
	switch {
	case c.err != nil:
		q.failed.Push(c)
	case !c.silent:
		q.done.Push(c)
	}
}

func (e *ep) fail(op operation, err error) {
	op.size = 0
	e.complete(completion{operation: op, source: anyPeer, err: err})
}

func (e *ep) touch(end *endpoint.Endpoint) {
	if channel := end.Messages(); !slices.Contains(e.recent[:], channel) {
		e.recent[e.turn%len(e.recent)] = channel
		e.turn++
	}
}

// progress reports whether a long message is on its way.
func (e *ep) progress() (busy bool) {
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
		out.progress()
		busy = busy || out.end.IsMoving()
	}
	e.inbound = slices.DeleteFunc(e.inbound, func(in *inbound) bool {
		if in.end.IsMoving() {
			busy = true
			in.end.Messages().Help()
		}
		return in.progress()
	})
	e.ended.Drain(e.settle)
	return busy
}

// hearsFrom takes nil for a peer that has yet to say who it is.
func (e *ep) hearsFrom(p *peer) bool {
	return slices.ContainsFunc(e.inbound, func(in *inbound) bool { return in.peer == p })
}

// lose ends the receives that wait for a peer, unless that has closed its endpoint: a program may still cancel those.
func (e *ep) lose(p *peer, err error) {
	if errors.Is(err, errBye) || errors.Is(err, endpoint.ErrNotListening) || e.lost[p] != nil {
		return
	}
	if !errors.Is(err, endpoint.ErrGoodbye) { // many programs exit without closing
		logging.Report(err)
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

// close delivers the short messages that were sent, and drops all else without a completion.
func (e *ep) close() {
	for i, b := range e.bindings {
		if b.queue != nil {
			b.queue.endpoints = slices.DeleteFunc(b.queue.endpoints, func(other *ep) bool { return other == e })
			e.bindings[i].queue = new(queue)
		}
	}
	e.listener.Close()
	e.domain.Unlock()
	defer e.domain.Lock()
	e.running.Wait()
	var closing sync.WaitGroup
	for _, out := range e.outbound {
		closing.Go(func() {
			if err := hangUp(out.end); err != nil && out.envelopes.Len() > 0 {
				logging.Report(out.end.Blame(err))
			}
		})
	}
	for _, in := range e.inbound {
		closing.Go(func() { _ = hangUp(in.end) }) // it has sent nothing
	}
	closing.Wait()
}

// hangUp returns once the endpoint has let go of the program's buffers.
func hangUp(end *endpoint.Endpoint) error {
	if end.Cancel(); end.Messages() != nil {
		_ = end.Messages().Send(&endpoint.Message{Eager: true}, nil, tagBye) // the peer may be gone
	}
	return end.Close(context.Background())
}
