package ucxtl

import (
	"cmp"
	"context"
	"sync/atomic"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/cabi/bodies"
	"github.com/hetlink/hetlink/core/face"
	"github.com/hetlink/hetlink/internal/fifo"
)

// window is how many puts and gets an endpoint may have in flight. Each is at most two of a channel's 256 sends.
const window = 64

// operation is a put, a get or an atomic. It ends with the target's answer, so a put's bytes are then in place.
type operation struct {
	head, body, answer parcel
	request            []byte
	unwanted           [8]byte
	tag                uint64
	buffer             uintptr
	size               uint64
	then               callback
	onGPUs             bool // its body goes another way
	moving             atomic.Bool
	moved              error
}

// initiator runs an endpoint's puts and gets, which end in order.
type initiator struct {
	line
	ep             *endpoint
	operations     fifo.Queue[*operation]
	spare          []*operation
	started, ended uint64
	onGPUs         bodies.Way[*operation]
	unreachable    error // there will be no channel
	closed         bool

	ctx    context.Context
	cancel context.CancelCauseFunc
}

func (in *initiator) counts() (started, ended uint64) {
	if in == nil {
		return 0, 0
	}
	return in.started, in.ended
}

func newInitiator(e *endpoint) *initiator {
	in := &initiator{ep: e}
	in.step, in.agenda, in.onGPUs.Ended = in.progress, &e.iface.forWorker, in.moved
	in.ctx, in.cancel = context.WithCancelCause(e.iface.ctx)
	e.iface.dial(e.peer.name, tagAccess, func(channel *face.HostChannel, err error) {
		if in.ctx.Err() != nil && channel != nil {
			channel.Abort(errCanceled)
		} else if in.channel, in.unreachable = channel, cmp.Or(in.unreachable, err); channel != nil {
			for _, op := range in.operations.Items() {
				in.post(op)
			}
		}
		in.stir()
	})
	return in
}

func (e *endpoint) newOperation(tag uint64, h head, buffer uintptr, then callback) (op *operation) {
	if e.initiator == nil {
		e.initiator = newInitiator(e)
	}
	in := e.initiator
	if last := len(in.spare) - 1; last >= 0 {
		op, in.spare = in.spare[last], in.spare[:last]
	} else {
		op = new(operation)
	}
	op.request, op.tag, op.buffer, op.size, op.then, op.onGPUs = h.append(op.request[:0]), tag, buffer, h.size, then, false
	return op
}

// access starts a put or a get. A put that is copied is done as far as its caller can tell.
func (e *endpoint) access(tag uint64, h head, copied bool, buffer uintptr, then callback) (status, error) {
	ownOnGPU, err := onGPU(buffer)
	if err != nil {
		return 0, err
	}
	op := e.newOperation(tag, h, buffer, then)
	switch in := e.initiator; {
	case copied && ownOnGPU: // UCP's older protocols do not look
		op.request, op.tag = append(op.request, make([]byte, h.size)...), tagPutShort
		if err := bodies.Fetch(op.request[headSize:], buffer); err != nil {
			return 0, err
		}
	case tag == tagPut && !ownOnGPU && h.size <= maxInline:
		op.request, op.tag = append(op.request, cabi.BytesAt(buffer, h.size)...), tagPutShort
	case ownOnGPU || h.key&keyGPU != 0:
		address := in.onGPUs.Listen(in.ctx)
		op.request, op.onGPUs = append(op.request, address[:]...), true
		op.moving.Store(true)
		in.onGPUs.Move(in.ctx, op, tag == tagPut, buffer, h.size)
	}
	e.initiator.start(op)
	return bitIf[status](!copied, inProgress), nil
}

// change starts an atomic, which leaves the old word in the host's memory at result, unless that is 0.
func (e *endpoint) change(h head, c change, result uintptr, then callback) status {
	op := e.newOperation(tagAtomic, h, result, then)
	op.request = c.append(op.request)
	e.initiator.start(op)
	return bitIf[status](result != 0, inProgress)
}

func (in *initiator) start(op *operation) {
	in.operations.Push(op)
	if in.started++; in.channel != nil {
		in.post(op)
	}
	in.ep.refresh()
}

func (in *initiator) moved(op *operation, err error) {
	op.moved = err
	op.moving.Store(false)
	in.stir()
}

func (op *operation) sendsBody() bool { return op.tag == tagPut && !op.onGPUs }

// answerRoom is where the bytes of the answer go.
func (op *operation) answerRoom() []byte {
	if op.tag == tagAtomic && op.buffer == 0 {
		return op.unwanted[:op.size]
	}
	return cabi.BytesAt(op.buffer, bitIf(op.tag == tagAtomic || (op.tag == tagGet && !op.onGPUs), op.size))
}

func (in *initiator) post(op *operation) {
	in.bodies++
	in.ep.iface.hot.touch(&in.line)
	op.answer.receive(&in.line, op.answerRoom())
	if op.head.send(&in.line, op.request, op.tag); op.sendsBody() {
		op.body.send(&in.line, cabi.BytesAt(op.buffer, op.size), tagBody)
	}
}

// outcome reports a failure as soon as it is known, which may be before the operation is over.
func (in *initiator) outcome(op *operation) (over bool, err error) {
	moving := op.moving.Load()
	if !moving && op.onGPUs {
		err = op.moved
	}
	switch {
	case in.channel == nil:
		return in.unreachable != nil && !moving, cmp.Or(in.unreachable, err)
	case !op.answer.over():
		return false, err
	case op.answer.err() != nil:
		err = in.blame(op.answer.err())
	case op.answer.Tag() != tagDone || op.answer.Size() != len(op.answerRoom()):
		err = errProtocol
	}
	return !moving && op.head.over() && (!op.sendsBody() || op.body.over()), err
}

func (in *initiator) progress() {
	e := in.ep
	for !in.closed && in.operations.Len() > 0 {
		over, err := in.outcome(in.operations.At(0))
		if err != nil {
			e.fail(err)
			err = e.failure
		}
		if !over {
			break
		}
		op := in.operations.Pop()
		in.spare, in.ended, in.bodies = append(in.spare, op), in.ended+1, max(in.bodies-1, 0)
		e.iface.done(e, op.then, op.buffer, op.size, err)
	}
	if !in.closed {
		e.refresh()
	}
}

// abort ends every operation soon.
func (in *initiator) abort(cause error) {
	if in == nil {
		return
	}
	if in.cancel(cause); in.channel != nil {
		in.channel.Abort(cause)
	} else {
		in.unreachable = cause
	}
	in.stir()
}

// close returns what waits, without the lock, until the operations have let go of their buffers.
func (in *initiator) close() (released func()) {
	i, left := in.ep.iface, in.operations.Items()
	if in.closed = true; len(left) > 0 || in.channel == nil {
		in.abort(errCanceled)
	}
	i.hot.drop(&in.line)
	in.cancel(errCanceled)
	i.background(func() error {
		if in.onGPUs.Close(); in.channel != nil {
			_ = in.channel.Close(context.Background()) // every operation has been answered
		}
		return nil
	})
	return func() {
		in.onGPUs.Wait()
		for _, op := range left {
			dropGet(op.then, op.buffer)
		}
	}
}
