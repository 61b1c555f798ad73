package endpoint

import (
	"sync"
	"sync/atomic"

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

// Inbox takes items from any goroutine, for one at a time to drain. It stops allocating once it has grown.
type Inbox[T any] struct {
	due atomic.Bool

	mu           sync.Mutex
	items, spare []T
}

// Add may be called with any lock held, and from Drain's function.
func (in *Inbox[T]) Add(item T) {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.items = append(in.items, item)
	in.due.Store(true)
}

// IsDue reports whether any item waits.
func (in *Inbox[T]) IsDue() bool { return in.due.Load() }

// Drain hands over the items that were added before the call, in their order. It takes no lock if there are none.
func (in *Inbox[T]) Drain(take func(T)) {
	if !in.IsDue() {
		return
	}
	in.mu.Lock()
	items := in.items
	in.items, in.spare = in.spare[:0], items
	in.due.Store(false)
	in.mu.Unlock()
	for _, item := range items {
		take(item)
	}
	clear(items)
}

// Spares keeps objects that have served, for one goroutine at a time. Unlike a sync.Pool it never loses one.
type Spares[T any] []*T

// Get returns the object that was Put last, as it was then, or a new one.
func (s *Spares[T]) Get() (object *T) {
	last := len(*s) - 1
	if last < 0 {
		return new(T)
	}
	object, *s = (*s)[last], (*s)[:last]
	return object
}

// Put takes an object that nothing else uses.
func (s *Spares[T]) Put(object *T) { *s = append(*s, object) }

// queue is an actor with requests that end in their order.
type queue struct {
	actor
	count atomic.Int32 // requests that have not ended
	inbox Inbox[*Request]

	// The step's own.
	requests fifo.Queue[*Request]
	started  int // how many of those
}

func (q *queue) push(r *Request) {
	q.inbox.Add(r)
	q.stir()
}

func (q *queue) collect() { q.inbox.Drain(q.requests.Push) }

func (q *queue) pop() *Request {
	q.started--
	q.count.Add(-1)
	return q.requests.Pop()
}

// Slot is a Message whose refusal counts as its failure. One that has not been posted is done.
type Slot struct {
	Message
	posted  bool
	refused error
}

func (s *Slot) clear() { s.posted, s.refused = false, nil }

// Send reports whether the channel took it. Only if so is then called, which may be nil.
func (s *Slot) Send(on *Channel, bytes []byte, tag uint64, eager bool, then func()) bool {
	s.Eager, s.Then = eager, then
	s.refused = on.Send(&s.Message, bytes, tag)
	s.posted = s.refused == nil
	return s.posted
}

// Receive is the same for a receive.
func (s *Slot) Receive(on *Channel, bytes []byte, then func()) bool {
	s.Then = then
	s.refused = on.Receive(&s.Message, bytes)
	s.posted = s.refused == nil
	return s.posted
}

// Done reports whether the channel has let go of it.
func (s *Slot) Done() bool { return !s.posted || s.Message.Done() }

// Err returns a failure as soon as it is known.
func (s *Slot) Err() error {
	if s.posted && s.Message.Done() {
		return s.Message.Err()
	}
	return s.refused
}
