package endpoint

import (
	"cmp"
	"context"
	"sync/atomic"

	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/spin"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// Request is one send, receive, put, get, atomic, offer or take. Its owner may use it again once it is done.
type Request struct {
	endpoint *Endpoint
	buffer   Buffer
	onDone   func()
	lingers  bool // a waiter polls for longer. It cannot ask the buffer, which a message may shorten meanwhile

	// As a message, which the sender or the receiver owns.
	message Slot
	ticket  [wire.TicketSize]byte
	bounce  *[wire.MaxInline]byte
	parent  *actor // waits for the access

	// As an access, which the initiator or the responder owns until it has ended.
	tag                     uint64
	access                  wire.Access
	room                    []byte // for its header
	word                    [8]byte
	header, payload, answer Slot
	batched                 int       // how many requests its header has, if it is the first of a batch
	regions                 []*region // that it holds
	accessErr               error
	accessing               atomic.Bool

	job job

	size     uint64
	err      error
	finished atomic.Bool
	wake     lane.Bell
}

// OnDone has f called each time that a request is done, on any thread. It must be quick, and must take no lock that is held around a call to an endpoint.
func OnDone(r *Request, f func()) { r.onDone = f }

// begin readies a request, unless the endpoint refuses it.
func (r *Request) begin(e *Endpoint, b Buffer) error {
	if err := e.admit(); err != nil {
		return err
	}
	if r.wake == nil {
		r.wake, r.message.Choose = lane.NewBell(), r.choose
	}
	r.endpoint, r.buffer, r.size, r.err, r.parent = e, b, b.Size, nil, nil
	// With few cores the poller moves large chunks itself, and goroutines that took over in mid-message would double its time.
	r.lingers = b.Size > wire.MaxCopied && spin.Crowded()
	r.message.clear()
	r.clearAccess()
	r.finished.Store(false)
	return nil
}

func (r *Request) clearAccess() {
	r.header.clear()
	r.payload.clear()
	r.answer.clear()
	r.accessErr, r.job.err = nil, nil
}

// outcome reports whether the link and the worker have let go of an access, and any failure so far.
func (r *Request) outcome() (over bool, err error) {
	if over = !r.job.running.Load(); over {
		err = r.job.err
	}
	over = over && r.header.Done() && r.payload.Done() && r.answer.Done()
	return over, cmp.Or(err, r.answer.Err(), r.payload.Err(), r.header.Err())
}

// endAccess hands the request to the message that it is part of, or else to its owner.
func (r *Request) endAccess(err error) {
	parent := r.parent
	if r.accessErr = err; parent == nil {
		r.complete(err)
		return
	}
	r.accessing.Store(false)
	parent.stir()
}

func (r *Request) complete(err error) {
	e, onDone, wake := r.endpoint, r.onDone, r.wake
	if r.bounce != nil {
		bounces.Put(r.bounce)
		r.bounce = nil
	}
	if r.err = err; err != nil {
		r.size = 0
	}
	r.finished.Store(true)
	if wake.Ring(); onDone != nil {
		onDone()
	}
	e.busy.Done()
}

// Done reports whether the request is complete and its buffer free.
func (r *Request) Done() bool { return r.finished.Load() }

// Err returns why a done request failed.
func (r *Request) Err() error { return r.err }

// OnGPU reports whether the request's buffer is a GPU's.
func (r *Request) OnGPU() bool { return r.buffer.GPU != nil }

// Size returns the length of a done request's message.
func (r *Request) Size() uint64 { return r.size }

// Wait polls, at least once, and then sleeps until the request is done. If ctx
// ends first, the buffer still belongs to the channel.
func (r *Request) Wait(ctx context.Context) error {
	backoff := spin.Backoff{Lingers: r.lingers}
	defer backoff.Reset()
	for channel := r.endpoint.Messages(); !r.Done() && channel != nil; backoff.Pause() {
		if channel.Poll(); r.Done() {
			return r.err
		}
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if !backoff.Hot() {
			channel.Rest()
			break
		}
	}
	for backoff.Reset(); !r.Done(); {
		select {
		case <-r.wake:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	r.wake.Ring() // for any other waiter
	return r.err
}
