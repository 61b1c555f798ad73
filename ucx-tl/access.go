package ucxtl

import (
	"errors"
	"sync/atomic"

	"github.com/hetlink/hetlink/core"
	"github.com/hetlink/hetlink/core/endpoint"
	"github.com/hetlink/hetlink/internal/fifo"
	"github.com/hetlink/hetlink/internal/logging"
)

// window bounds the weight of the puts and gets that an ep has in flight. One that cannot be batched is heavy.
const window, heavy = endpoint.Queued, endpoint.Queued / 64

// operation is a put, a get or an atomic. UCP would make an atomic of active messages, which no
// fence orders with a get, and which would have the target's CPU touch a GPU's memory.
type operation struct {
	endpoint.Request
	buffer uintptr
	size   uint64
	then   callback
	weight int
}

// initiator runs an ep's puts and gets on an endpoint of their own, so that cancelling them harms no other ep.
type initiator struct {
	line                  // which has no endpoint until the first
	poke           func() // stir, bound once
	operations     fifo.Queue[*operation]
	spare          endpoint.Spares[operation]
	started, ended uint64
	weight         int
}

// access starts an operation, whose callback follows once it has ended.
func (e *ep) access(b endpoint.Buffer, then callback, remoteGPU bool, start func(*endpoint.Request) error) error {
	if e.end == nil {
		e.end, e.step, e.poke, e.readyList = endpoint.New(), e.progress, e.stir, &e.iface.forWorker
		e.iface.background(func() {
			_ = e.iface.dial(e.end, e.peer.name, false) // its requests say why
			e.stir()
		})
	}
	op := e.spare.Get()
	endpoint.OnDone(&op.Request, e.poke)
	op.buffer, op.size, op.then = uintptr(b.Address), b.Size, then
	if err := start(&op.Request); err != nil {
		return err
	}
	if op.weight = heavy; b.GPU != nil || (remoteGPU && b.Size > endpoint.MaxShort) {
		op.weight = 1
	}
	if e.weight += op.weight; e.peer.sender != nil {
		e.peer.sender.shortcut.announceAccess()
	}
	e.operations.Push(op)
	e.started, e.payloads = e.started+1, e.payloads+1
	e.iface.hot.touch(&e.line)
	e.refresh()
	return nil
}

func (e *ep) progress() {
	if e.destroyed {
		return
	}
	for e.iface.hot.touch(&e.line); e.operations.Len() > 0 && e.operations.At(0).Done(); {
		op := e.operations.Pop()
		err := op.Err()
		if err != nil {
			e.fail(blame(e.end, err))
			err = e.failure
		}
		e.ended, e.payloads, e.weight = e.ended+1, e.payloads-1, e.weight-op.weight
		e.iface.done(e, op.then, op.buffer, op.size, err)
		e.spare.Put(op)
	}
	e.refresh()
}

// target is where one of a peer's eps puts and gets. The endpoint serves those whether the worker progresses or not.
type target struct {
	line
	served atomic.Pointer[error] // why it no longer does
}

func (i *iface) serve(end *endpoint.Endpoint) {
	t := new(target)
	t.end, t.readyList, i.targets[t] = end, &i.forAnyone, true
	t.step = func() {
		if cause := t.served.Load(); i.targets[t] && cause != nil {
			i.endTarget(t, *cause)
		} else if i.targets[t] {
			i.hot.touch(&t.line)
		}
	}
	end.Serve(func(err error) {
		if err == nil {
			i.noteAccess()
		} else {
			cause := err
			t.served.Store(&cause)
		}
		t.stir()
	})
}

func (i *iface) endTarget(t *target, cause error) {
	if errors.Is(cause, core.ErrDevice) {
		logging.Report(cause)
	}
	delete(i.targets, t)
	i.hot.drop(&t.line)
	i.background(func() { t.end.Abort(cause) })
}
