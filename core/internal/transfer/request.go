package transfer

import (
	"context"
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/spin"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// bounces hold short messages between the link and a GPU's worker.
var bounces = sync.Pool{New: func() any { return new([wire.MaxInline]byte) }}

// Request is one send or receive. Its owner may use it again once it is done.
type Request struct {
	way    *direction
	buffer Buffer
	head   link.Request
	linked bool // head is in use
	note   [wire.MaxNote]byte
	bounce *[wire.MaxInline]byte

	// The callbacks for head, made once.
	onSent, onArrived func(*link.Request)
	onTag             func(uint64) ([]byte, error)

	size     uint64
	err      error
	finished atomic.Bool
	wake     chan struct{}
}

func (r *Request) reset(way *direction, b Buffer) {
	if r.wake == nil {
		r.wake = make(chan struct{}, 1)
		r.onSent, r.onArrived, r.onTag = r.sent, r.arrived, r.choose
	}
	r.way, r.buffer, r.linked, r.size, r.err = way, b, false, 0, nil
	r.finished.Store(false)
}

func (r *Request) borrow(size uint64) []byte {
	r.bounce = bounces.Get().(*[wire.MaxInline]byte)
	return r.bounce[:min(size, wire.MaxInline)]
}

func (r *Request) complete(size uint64, err error) {
	if r.bounce != nil {
		bounces.Put(r.bounce)
		r.bounce = nil
	}
	if err == nil {
		r.size = size
	} else {
		r.err = r.way.blame(err)
	}
	r.way.posted.Add(-1)
	r.finished.Store(true)
	r.signal()
}

func (r *Request) signal() {
	select {
	case r.wake <- struct{}{}:
	default:
	}
}

// Done reports whether the request is complete and its buffer free.
func (r *Request) Done() bool {
	if !r.finished.Load() {
		return false
	}
	for r.linked && !r.head.Done() { // the link is just leaving its callback
		runtime.Gosched()
	}
	return true
}

// Err returns why a done request failed.
func (r *Request) Err() error { return r.err }

// OnGPU reports whether the request's buffer is a GPU's.
func (r *Request) OnGPU() bool { return r.buffer.GPU != nil }

// Size returns the length of a done request's message.
func (r *Request) Size() uint64 { return r.size }

// Wait polls, at least once, and then sleeps until the request is done. If ctx
// ends first, the buffer still belongs to the channel.
func (r *Request) Wait(ctx context.Context) error {
	var backoff spin.Backoff
	defer backoff.Reset()
	for heads := r.way.heads; !r.Done(); backoff.Pause() {
		if heads.Poll(); r.Done() {
			break
		}
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if !backoff.Hot() {
			backoff.Reset()
			heads.Rest()
			return r.sleep(ctx)
		}
	}
	return r.err
}

func (r *Request) sleep(ctx context.Context) error {
	for !r.Done() {
		select {
		case <-r.wake:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	r.signal() // for any other waiter
	return r.err
}
