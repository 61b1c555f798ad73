package endpoint

import (
	"sync"
	"sync/atomic"

	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/internal/fifo"
)

// actor runs a step on whichever thread stirs it, and never on two at once. A step must not wait for the network or a GPU.
type actor struct {
	*Endpoint
	step  func()
	poke  func() // stir, bound once
	calls atomic.Int32
}

func (a *actor) init(e *Endpoint, step func()) { a.Endpoint, a.step, a.poke = e, step, a.stir }

// stir returns at once if the step is running, which then runs again.
func (a *actor) stir() {
	if a.calls.Add(1) > 1 {
		return
	}
	for again := true; again; {
		seen := a.calls.Load()
		a.step()
		again = !a.calls.CompareAndSwap(seen, 0)
	}
}

// queue is an actor with requests that end in their order.
type queue struct {
	actor
	count atomic.Int32 // requests that have not ended

	entering sync.Mutex
	inbox    []*Request

	// The step's own.
	requests fifo.Queue[*Request]
	started  int // how many of those
}

func (q *queue) push(r *Request) {
	q.entering.Lock()
	q.inbox = append(q.inbox, r)
	q.entering.Unlock()
	q.stir()
}

// collect takes what has been pushed.
func (q *queue) collect() {
	q.entering.Lock()
	defer q.entering.Unlock()
	for _, r := range q.inbox {
		q.requests.Push(r)
	}
	clear(q.inbox)
	q.inbox = q.inbox[:0]
}

func (q *queue) pop() *Request {
	q.started--
	q.count.Add(-1)
	return q.requests.Pop()
}

// slot is a send or a receive on one of the channels, which a request may have no need of.
type slot struct {
	link.Request
	posted  bool
	refused error
}

func (s *slot) clear() { s.posted, s.refused = false, nil }

func (s *slot) send(a *actor, on *Channel, bytes []byte, tag uint64, eager bool) {
	s.Then, s.Eager = a.poke, eager
	s.refused = on.Send(&s.Request, bytes, tag)
	s.posted = s.refused == nil
}

func (s *slot) receive(a *actor, on *Channel, bytes []byte) {
	s.Then = a.poke
	s.refused = on.Receive(&s.Request, bytes)
	s.posted = s.refused == nil
}

func (s *slot) over() bool { return !s.posted || s.Done() }

// err returns a failure as soon as it is known.
func (s *slot) err() error {
	if s.posted && s.Done() {
		return s.Err()
	}
	return s.refused
}
