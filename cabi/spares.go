package cabi

import "sync"

// Spares keeps objects that have served, so that a call need not allocate. Go frees those that go unused.
type Spares[T any] struct{ pool sync.Pool }

// Get returns an object as Put was given it, or a new one.
func (s *Spares[T]) Get() *T {
	if object, ok := s.pool.Get().(*T); ok {
		return object
	}
	return new(T)
}

// Put takes an object that nothing else uses.
func (s *Spares[T]) Put(object *T) { s.pool.Put(object) }

// Slots has the objects whose handles C keeps in a word of its own, which is 0 without one.
type Slots[T any] struct {
	handles Handles[T]
	spares  Spares[T]
}

// At returns the slot's object, and gives it one if need be.
func (s *Slots[T]) At(slot *uintptr) *T {
	if *slot == 0 {
		*slot = s.handles.Add(s.spares.Get())
	}
	return s.handles.Get(*slot)
}

// End clears the slot and calls f with its object, which f must leave fit for another slot.
func (s *Slots[T]) End(slot *uintptr, f func(*T) error) error {
	object := s.At(slot)
	s.handles.Remove(*slot)
	*slot = 0
	err := f(object)
	s.spares.Put(object)
	return err
}
