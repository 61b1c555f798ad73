package ucxtl

import (
	"context"
	"errors"
	"sync/atomic"

	"github.com/hetlink/hetlink/core"
	"github.com/hetlink/hetlink/core/endpoint"
	"github.com/hetlink/hetlink/internal/fifo"
	"github.com/hetlink/hetlink/internal/logging"
)

// window is how many puts and gets an ep may have in flight.
const window = 64

// operation is a put, a get or an atomic. UCP would make an atomic of active messages, which no
// fence orders with a get, and which would have the target's CPU touch a GPU's memory.
type operation struct {
	endpoint.Request
	buffer uintptr
	size   uint64
	then   callback
}

// initiator runs an ep's puts and gets on an endpoint of their own, so that cancelling them harms no other ep.
type initiator struct {
	line
	ep             *ep
	operations     fifo.Queue[*operation]
	spare          []*operation
	started, ended uint64
	closed         bool
}

func (in *initiator) counts() (started, ended uint64) {
	if in == nil {
		return 0, 0
	}
	return in.started, in.ended
}

func newInitiator(e *ep) *initiator {
	in := &initiator{ep: e}
	in.end, in.step, in.readyList = endpoint.New(), in.progress, &e.iface.forWorker
	e.iface.background(func() error {
		_ = e.iface.dial(in.end, e.peer.name, false) // its requests say why
		in.stir()
		return nil
	})
	return in
}

// access starts an operation, whose callback follows once it has ended.
func (e *ep) access(buffer uintptr, size uint64, then callback, start func(*endpoint.Endpoint, *endpoint.Request, endpoint.Buffer) error) error {
	b, err := locate(buffer, size)
	if err != nil {
		return err
	}
	if e.initiator == nil {
		e.initiator = newInitiator(e)
	}
	var op *operation
	in := e.initiator
	if last := len(in.spare) - 1; last >= 0 {
		op, in.spare = in.spare[last], in.spare[:last]
	} else {
		op = new(operation)
		endpoint.OnDone(&op.Request, in.stir)
	}
	op.buffer, op.size, op.then = buffer, size, then
	if err := start(in.end, &op.Request, b); err != nil {
		return err
	}
	in.operations.Push(op)
	in.started, in.payloads = in.started+1, in.payloads+1
	e.iface.hot.touch(&in.line)
	e.refresh()
	return nil
}

func (in *initiator) progress() {
	e := in.ep
	if in.closed {
		return
	}
	for e.iface.hot.touch(&in.line); in.operations.Len() > 0 && in.operations.At(0).Done(); {
		op := in.operations.Pop()
		err := op.Err()
		if err != nil {
			e.fail(blame(in.end, err))
			err = e.failure
		}
		in.spare, in.ended, in.payloads = append(in.spare, op), in.ended+1, in.payloads-1
		e.iface.done(e, op.then, op.buffer, op.size, err)
	}
	e.refresh()
}

// close returns what waits, without the lock, until the operations have let go of their buffers.
func (in *initiator) close() (released func()) {
	i, left := in.ep.iface, in.operations.Items()
	in.closed = true
	if i.hot.drop(&in.line); len(left) == 0 {
		i.background(func() error {
			_ = in.end.Close(context.Background()) // every operation has been answered
			return nil
		})
		return func() {}
	}
	return func() {
		in.end.Abort(errCanceled)
		for _, op := range left {
			dropGet(op.then, op.buffer)
		}
	}
}

// target is where one of a peer's eps puts and gets. The endpoint serves those whether the worker progresses or not.
type target struct {
	line
	served atomic.Pointer[error] // why it no longer does
}

func (i *iface) serve(end *endpoint.Endpoint) {
	t := new(target)
	t.end, t.readyList, i.targets[t] = end, &i.forAnyone, struct{}{}
	t.step = func() {
		if cause := t.served.Load(); cause != nil {
			i.endTarget(t, *cause)
		} else if _, open := i.targets[t]; open {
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
	if _, open := i.targets[t]; !open {
		return
	}
	if errors.Is(cause, core.ErrDevice) {
		logging.Report(cause)
	}
	delete(i.targets, t)
	i.hot.drop(&t.line)
	i.background(func() error {
		t.end.Abort(cause)
		return nil
	})
}
