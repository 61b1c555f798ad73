package link

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/spin"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// Request is one send or receive. Its owner may use it again once it is done,
// which is how messages come to need no allocation.
type Request struct {
	// OnDone, if set, is called on completion with the link locked. It must be
	// quick and must not call the channel.
	OnDone func(*Request)
	// Then, if set, is called soon after that, on the same thread or another, once the link is unlocked. It may post
	// requests and call Fail. It must not wait for the link, which may be in the middle of a read or a write.
	Then func()
	// Choose, if set on a receive, gives it its buffer once the message's tag is
	// known. It is called as OnDone is, and its error ends the channel.
	Choose func(tag uint64) ([]byte, error)
	// Eager lets a small send complete at once, from a copy. Close delivers it.
	Eager bool
	// Detached says that the program takes a send for done, so that an exit must deliver it.
	Detached bool
	// Steady says that a send's pages never get other bytes before the peer has these, even after an abort.
	Steady bool
	// Final says that a send has been packed already, if that was worth it.
	Final bool
	// Watched says that a receive's buffer is read while it fills, so no byte may
	// appear before those below it in the same 128.
	Watched bool
	// Recall, if set on a send of one chunk on a GPU, returns a copy in host memory, for when it cannot be read in
	// place. It may wait, but not once the channel has ended.
	Recall func() ([]byte, error)

	done atomic.Bool
	wake lane.Bell

	// Guarded by the link's mu until done.
	channel        *Channel
	buf, aside     []byte
	seq, size, tag uint64
	started        time.Duration // a send, if it is timed
	mustAsk        bool          // a send that gets credit only if it asks
	claimed        uint64        // bytes given to a connection
	moved          uint64        // bytes acknowledged, or in place
	begun, whole   bool
	region         *region // that buf lies in, if any
	borrowed       bool    // it is this request's own
	wentAside      bool
	advertised     bool // the peer has the address
	err            error
}

func (r *Request) reset(c *Channel, buf []byte) {
	if r.wake == nil {
		r.wake = lane.NewBell()
	}
	r.channel, r.buf, r.aside, r.err, r.advertised, r.wentAside = c, buf, nil, nil, false, false
	r.size, r.tag, r.claimed, r.moved, r.begun, r.whole = 0, 0, 0, 0, false, false
	r.done.Store(false)
}

// admit readies a request, unless the channel refuses it. The caller holds mu, which may be given up meanwhile.
func (c *Channel) admit(r *Request, buf []byte, receives bool) error {
	err := c.refusal(receives)
	if err != nil {
		return err
	}
	if r.reset(c, buf); len(c.regions) > 0 || c.link.conns.fast > 0 {
		if err = r.locate(); err != nil {
			return err
		}
		r.borrow(receives)
		if err = c.refusal(receives); err != nil {
			r.giveBack()
		}
	}
	return err
}

func (c *Channel) refusal(receives bool) error {
	switch {
	case c.err != nil && (!receives || c.parked[c.posted()] == nil):
		return c.err
	case receives && c.recvs.Len() == wire.Window, !receives && c.sends.Len() == wire.Window:
		return ErrWindow
	}
	return nil
}

func (r *Request) advance(n uint64) {
	r.moved += n
	r.whole = r.moved == r.size
}

func (r *Request) complete(err error) {
	r.err, r.buf = err, nil
	r.giveBack()
	if r.OnDone != nil {
		r.OnDone(r)
	}
	if r.Then != nil {
		r.channel.link.then.Push(r.Then)
	}
	wake := r.wake
	r.done.Store(true)
	wake.Ring()
}

// Done reports whether the request is complete and its buffer free.
func (r *Request) Done() bool { return r.done.Load() }

// Err returns why a done request failed.
func (r *Request) Err() error { return r.err }

// Size returns the length of a done request's message.
func (r *Request) Size() int { return int(r.size) }

// WentAside reports whether a done receive's message is in the memory that it had aside.
func (r *Request) WentAside() bool { return r.wentAside }

// Landed reports whether a done receive that had memory aside did not need it.
func (r *Request) Landed() bool { return r.aside != nil && !r.wentAside }

// Tag returns the tag of a done request's message.
func (r *Request) Tag() uint64 { return r.tag }

// Wait polls briefly and then sleeps until the request is done. If ctx ends
// first, the buffer still belongs to the channel.
func (r *Request) Wait(ctx context.Context) error {
	var backoff spin.Backoff
	for !r.Done() && backoff.Hot() {
		if r.channel.Poll(); !r.Done() {
			backoff.Pause()
		}
	}
	if backoff.Reset(); !r.Done() {
		r.channel.Rest()
	}
	return r.Sleep(ctx)
}

// Sleep is Wait without the polling.
func (r *Request) Sleep(ctx context.Context) error {
	for !r.Done() {
		select {
		case <-r.wake:
		case <-ctx.Done():
			if !r.Done() {
				return context.Cause(ctx)
			}
		}
	}
	return r.err
}
