package ucxtl

import (
	"context"
	"errors"
	"sync/atomic"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/cabi/bodies"
	"github.com/hetlink/hetlink/core"
	"github.com/hetlink/hetlink/core/face"
	"github.com/hetlink/hetlink/internal/fifo"
)

// target serves one endpoint's puts and gets, in their order. Any refusal ends
// it, as it does a queue pair, since the body that follows has nowhere to go.
type target struct {
	line
	iface   *iface
	head    parcel
	room    [headSize + maxInline]byte
	current *service // a put's body, or anything on a GPU. The next head waits for it
	answers fifo.Queue[*service]
	spare   []*service
	onGPUs  bodies.Way[*service]
	stored  []byte // a short put on its way to a GPU
	ended   bool

	ctx    context.Context
	cancel context.CancelCauseFunc
}

// service is a parcel, or work on a GPU, that may hold a region until it ends.
type service struct {
	parcel
	region atomic.Pointer[region]
	size   uint64
	onGPU  bool
	moved  error
	word   [8]byte // an atomic's answer
}

func (i *iface) serve(channel *face.HostChannel) {
	t := &target{iface: i}
	t.channel, t.step, t.agenda = channel, t.progress, &i.forAnyone
	t.onGPUs.Ended = t.moved
	t.ctx, t.cancel = context.WithCancelCause(i.ctx)
	i.targets[t] = struct{}{}
	t.head.receive(&t.line, t.room[:])
}

func (t *target) newService(r *region) (s *service) {
	if last := len(t.spare) - 1; last >= 0 {
		s, t.spare = t.spare[last], t.spare[:last]
	} else {
		made := new(service)
		// At once, and not in a step: the program may be waiting to deregister it.
		made.after = func() { made.region.Swap(nil).letGo(t) }
		s = made
	}
	s.region.Store(r)
	s.quiet.Store(false)
	s.onGPU = false
	t.bodies++
	return s
}

func (t *target) recycle(s *service) {
	t.spare = append(t.spare, s)
	t.bodies--
}

// answer ignores the outcome: an initiator that has gone may have left puts that still count.
func (t *target) answer(s *service, bytes []byte) {
	t.iface.noteAccess()
	if s.send(&t.line, bytes, tagDone) {
		t.recycle(s)
	} else {
		t.answers.Push(s)
	}
}

func (t *target) progress() {
	for !t.ended {
		for t.answers.Len() > 0 && t.answers.At(0).over() {
			t.recycle(t.answers.Pop())
		}
		// An answer may end here long after the initiator has it and has gone on. Its end stirs the line.
		if t.answers.Len() >= 2*window {
			return
		}
		var err error
		switch s := t.current; {
		case s != nil && !s.isOver(), s == nil && !t.head.over():
			return
		case s != nil:
			if err = s.outcome(); err == nil {
				t.current = nil
				t.recycle(s)
				t.answer(t.newService(nil), nil)
			}
		default:
			if err = t.head.err(); err == nil {
				err = t.handle()
			}
		}
		if err != nil {
			t.end(err)
		}
	}
}

func (s *service) isOver() bool { return s.ended.Load() && (s.onGPU || s.over()) }

func (s *service) outcome() error {
	switch {
	case s.onGPU:
		return s.moved
	case s.err() == nil && (s.Tag() != tagBody || uint64(s.Size()) != s.size):
		return errProtocol
	}
	return s.err()
}

// By tag, from tagAtomic on.
var grants = [...]int{mayChange, mayPut, mayPut, mayGet}

func (t *target) handle() error {
	tag := t.head.Tag()
	h, rest, err := parseHead(tag, t.room[:t.head.Size()])
	if err != nil {
		return err
	}
	r, err := hold(h, grants[tag-tagAtomic], t)
	if err != nil {
		face.Report(err)
		return err
	}
	t.iface.hot.touch(&t.line)
	switch at := uintptr(h.address); {
	case tag == tagAtomic:
		old, err := parseChange(rest).apply(h)
		if r.letGo(t); err != nil {
			face.Report(err)
			return err
		}
		s := t.newService(nil)
		t.answer(s, le.AppendUint64(s.word[:0], old)[:h.size])
	case tag == tagPutShort && h.key&keyGPU != 0:
		t.stored = append(t.stored[:0], rest...)
		t.onGPUs.Store(t.aside(r), at, t.stored)
	case tag == tagPutShort:
		copy(cabi.BytesAt(at, h.size), rest)
		r.letGo(t)
		t.answer(t.newService(nil), nil)
	case len(rest) > 0:
		t.onGPUs.Dial(t.ctx, core.Address(rest))
		t.onGPUs.Move(t.ctx, t.aside(r), tag == tagGet, at, h.size)
	case tag == tagGet:
		t.answer(t.newService(r), cabi.BytesAt(at, h.size))
	default:
		t.current = t.newService(r)
		t.current.size = h.size
		t.current.receive(&t.line, cabi.BytesAt(at, h.size))
	}
	t.head.receive(&t.line, t.room[:])
	return nil
}

// aside returns the service for work that waits for a GPU.
func (t *target) aside(r *region) *service {
	s := t.newService(r)
	s.onGPU, t.current = true, s
	s.ended.Store(false)
	return s
}

func (t *target) moved(s *service, err error) {
	s.moved = err
	s.end(&t.line)
}

// cut makes the target let go of every region. It needs no lock.
func (t *target) cut(cause error) {
	t.cancel(cause)
	t.channel.Abort(cause)
}

func (t *target) end(cause error) {
	if errors.Is(cause, core.ErrDevice) {
		face.Report(cause)
	}
	t.ended = true
	delete(t.iface.targets, t)
	t.iface.hot.drop(&t.line)
	t.cut(cause)
	t.iface.background(func() error {
		t.onGPUs.Close()
		return nil
	})
}
