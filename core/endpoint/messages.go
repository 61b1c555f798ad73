package endpoint

import (
	"cmp"
	"errors"
	"sync"

	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/fault"
)

// bounces hold short messages between the link and a GPU.
var bounces = sync.Pool{New: func() any { return new([wire.MaxInline]byte) }}

func (r *Request) borrow(size uint64) []byte {
	r.bounce = bounces.Get().(*[wire.MaxInline]byte)
	return r.bounce[:min(size, wire.MaxInline)]
}

// Send starts to send a buffer to the peer's next Receive. A send that is done has arrived.
func (e *Endpoint) Send(r *Request, b Buffer) error {
	s := &e.sender
	err := s.enter(r, b)
	if err == nil {
		s.sending.Add(1)
		s.push(r)
	}
	return err
}

// Receive posts a buffer for the next message, which may be shorter.
func (e *Endpoint) Receive(r *Request, b Buffer) error {
	err := e.receiver.enter(r, b)
	if err == nil {
		e.receiver.push(r)
	}
	return err
}

// enter counts a message in, unless it is refused.
func (q *queue) enter(r *Request, b Buffer) (err error) {
	switch {
	case q.count.Add(1) > wire.Window:
		err = link.ErrWindow
	case q.IsPlain():
		err = errMalformed
		q.Fail(err)
	default:
		if err = q.Messages().Err(); err == nil {
			err = r.begin(q.Endpoint, b)
		}
	}
	if err != nil {
		q.count.Add(-1)
	}
	return q.explain(err)
}

// explain words a message's error for this side: the peer's own trouble is a remote one here.
func (e *Endpoint) explain(err error) error {
	if err == nil { // before reason is allocated
		return nil
	}
	var reason *wire.Reason
	switch c := e.Messages(); {
	case errors.As(err, &reason) && reason.Kind != fault.Usage:
		return fault.Remote.Errorf("%s ended the channel: %s", c.Peer(), reason.Text)
	case errors.Is(err, link.ErrLost):
		return fault.Remote.Errorf("%s was %w", c.Peer(), err)
	}
	return err
}

// messageOutcome is outcome for a message.
func (r *Request) messageOutcome() (over bool, err error) {
	if r.accessing.Load() || r.job.running.Load() {
		return false, r.message.Err()
	}
	return r.message.Done(), cmp.Or(r.job.err, r.message.Err(), r.accessErr)
}

// sender sends a short message whole, and offers a long one.
type sender struct {
	queue
	sending     sync.WaitGroup
	undelivered error // the first failure
}

func (s *sender) step() {
	for s.collect(); s.started < s.requests.Len() && s.start(s.requests.At(s.started)); {
		s.started++
	}
	for s.started > 0 {
		over, err := s.requests.At(0).messageOutcome()
		if s.trouble(err); !over {
			return
		}
		err = s.explain(err)
		s.undelivered = cmp.Or(s.undelivered, err)
		s.pop().complete(err)
		s.sending.Done()
	}
}

// start reports false while the message waits for its GPU, and so do those behind it.
func (s *sender) start(r *Request) bool {
	switch b, on := r.buffer, s.Messages(); {
	case b.Size > wire.MaxInline:
		r.parent = &s.actor
		r.accessing.Store(true)
		r.message.Send(on, s.responder.offer(r).Append(r.ticket[:0]), wire.TagTicket, false, s.poke)
	case b.GPU == nil:
		r.message.Send(on, b.bytes(), wire.TagInline, false, s.poke)
	case r.bounce == nil:
		s.responder.worker.add(&r.job, task{buffer: b, sends: true, short: r.borrow(b.Size)}, &s.actor)
		return false
	case r.job.running.Load():
		return false
	case r.job.err == nil:
		r.message.Send(on, r.bounce[:b.Size], wire.TagInline, false, s.poke)
	default:
		s.trouble(r.job.err) // before a later message takes its place
	}
	return true
}

// receiver stores a short message, and takes a long one.
type receiver struct {
	queue
	arrived int   // how many of the requests have their message, or its ticket
	failed  error // what follows a gap must fail too
}

// choose gives the link the place for what arrives.
func (r *Request) choose(tag uint64) ([]byte, error) {
	switch {
	case tag == wire.TagTicket:
		return r.ticket[:], nil
	case tag != wire.TagInline:
		return nil, errMalformed
	case r.buffer.GPU != nil:
		return r.borrow(r.buffer.Size), nil
	}
	return r.buffer.bytes(), nil
}

func (in *receiver) step() {
	for in.collect(); in.started < in.requests.Len(); in.started++ {
		in.requests.At(in.started).message.Receive(in.Messages(), nil, in.poke)
	}
	for ; in.arrived < in.started && in.requests.At(in.arrived).message.Done(); in.arrived++ {
		if r := in.requests.At(in.arrived); r.message.Err() == nil {
			in.trouble(in.fetch(r))
		}
	}
	for ; in.arrived > 0; in.arrived-- {
		over, err := in.requests.At(0).messageOutcome()
		if !over {
			return
		}
		if in.trouble(err); in.failed == nil {
			in.failed = in.explain(err)
		}
		in.pop().complete(in.failed)
	}
}

func (in *receiver) fetch(r *Request) error {
	b := r.buffer
	if r.message.Tag() == wire.TagInline {
		if r.size = uint64(r.message.Size()); b.GPU != nil && r.size > 0 {
			in.initiator.worker.add(&r.job, task{buffer: b, short: r.bounce[:r.size]}, &in.actor)
		}
		return nil
	}
	switch ticket, err := wire.ParseTicket(r.ticket[:r.message.Size()]); {
	case err != nil:
		r.accessErr = errMalformed
	case ticket.Size > b.Size:
		r.accessErr = fault.Usage.Errorf("a message of %d bytes was sent to a receive of %d", ticket.Size, b.Size)
	default:
		r.size, r.buffer.Size, r.parent = ticket.Size, ticket.Size, &in.actor
		r.accessing.Store(true)
		in.initiator.add(r, wire.TagTake, Remote{Key: ticket.Key})
		return nil
	}
	return r.accessErr
}
