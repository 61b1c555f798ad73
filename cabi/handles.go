package cabi

import (
	"sync"
	"sync/atomic"
)

// Handles gives C opaque values for Go objects. A handle is odd, so it is never
// a vendor's pointer, and is never used again, so a stale one finds nothing.
// It takes no lock, and allocates only when it has more objects than ever before.
type Handles[T any] struct{ newest atomic.Pointer[table[T]] }

// table is at most half full. One that has been outgrown keeps its entries, and gets no more.
type table[T any] struct {
	entries []entry[T] // a power of two
	used    atomic.Int64
	older   *table[T]
}

type entry[T any] struct {
	handle atomic.Uintptr
	object atomic.Pointer[T]
}

// What an entry has in place of a handle.
const vacant, leaving = 0, 2

func (t *table[T]) entry(handle uintptr) *entry[T] {
	return &t.entries[handle>>16&uintptr(len(t.entries)-1)]
}

// Mark is in the top bits of every handle, so that C can tell one from any other argument.
const Mark = 0x4854 << 48

var lastHandle atomic.Uintptr

// Add returns a new handle for the object.
func (h *Handles[T]) Add(object *T) uintptr {
	for t := h.reserve(); ; {
		handle := Mark | lastHandle.Add(1)<<16 | 1
		if e := t.entry(handle); e.handle.CompareAndSwap(vacant, handle) {
			e.object.Store(object)
			return handle
		}
	}
}

// reserve returns a table that has room for one more.
func (h *Handles[T]) reserve() *table[T] {
	for {
		t, size := h.newest.Load(), 64
		if t != nil {
			if t.used.Add(1) <= int64(len(t.entries)/2) {
				return t
			}
			size = 4 * len(t.entries)
		}
		h.newest.CompareAndSwap(t, &table[T]{entries: make([]entry[T], size), older: t})
	}
}

func (h *Handles[T]) find(handle uintptr) (*table[T], *entry[T]) {
	for t := h.newest.Load(); t != nil && handle%2 == 1; t = t.older {
		if e := t.entry(handle); e.handle.Load() == handle {
			return t, e
		}
	}
	return nil, nil
}

// Get returns the handle's object, or nil.
func (h *Handles[T]) Get(handle uintptr) *T {
	if _, e := h.find(handle); e != nil {
		if object := e.object.Load(); e.handle.Load() == handle { // and not its successor's
			return object
		}
	}
	return nil
}

// Remove ends the handle, and reports whether this call did.
func (h *Handles[T]) Remove(handle uintptr) bool {
	t, e := h.find(handle)
	if e == nil || !e.handle.CompareAndSwap(handle, leaving) {
		return false
	}
	e.object.Store(nil)
	e.handle.Store(vacant)
	t.used.Add(-1)
	return true
}

// Spares keeps objects that have served, so that a call need not allocate. Go frees all but one of those that go unused.
type Spares[T any] struct {
	last atomic.Pointer[T] // or a caller that moves among processors would grow one on each
	pool sync.Pool
}

// Get returns an object as Put was given it, or a new one.
func (s *Spares[T]) Get() *T {
	if object := s.last.Swap(nil); object != nil {
		return object
	}
	if object, ok := s.pool.Get().(*T); ok {
		return object
	}
	return new(T)
}

// Put takes an object that nothing else uses.
func (s *Spares[T]) Put(object *T) {
	if !s.last.CompareAndSwap(nil, object) {
		s.pool.Put(object)
	}
}
