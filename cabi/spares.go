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
