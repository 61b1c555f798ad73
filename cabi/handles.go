package cabi

import (
	"sync"
	"sync/atomic"
)

// Handles gives C opaque values for Go objects. A handle is odd, so it is never
// a vendor's pointer, and is never used again, so a stale one finds nothing.
type Handles[T any] struct {
	objects sync.Map
	newest  [64]atomic.Pointer[handled[T]] // spares most calls the map, which is slow for a poll
}

type handled[T any] struct {
	handle uintptr
	object *T
}

func (h *Handles[T]) slot(handle uintptr) *atomic.Pointer[handled[T]] {
	return &h.newest[handle>>16%uintptr(len(h.newest))]
}

var lastHandle atomic.Uintptr

// Add returns a new handle for the object.
func (h *Handles[T]) Add(object *T) uintptr {
	handle := lastHandle.Add(1)<<16 | 1
	h.objects.Store(handle, object)
	h.slot(handle).Store(&handled[T]{handle, object})
	return handle
}

// Get returns the handle's object, or nil.
func (h *Handles[T]) Get(handle uintptr) *T {
	if known := h.slot(handle).Load(); known != nil && known.handle == handle {
		return known.object
	}
	found, _ := h.objects.Load(handle)
	object, _ := found.(*T)
	return object
}

// At returns the object whose handle C keeps in a slot, and makes one if the slot is 0.
func (h *Handles[T]) At(slot *uintptr) *T {
	if *slot == 0 {
		*slot = h.Add(new(T))
	}
	return h.Get(*slot)
}

// Take is At, but ends the handle and clears the slot.
func (h *Handles[T]) Take(slot *uintptr) *T {
	object := h.At(slot)
	h.Remove(*slot)
	*slot = 0
	return object
}

// Remove ends the handle.
func (h *Handles[T]) Remove(handle uintptr) {
	if known := h.slot(handle).Load(); known != nil && known.handle == handle {
		h.slot(handle).CompareAndSwap(known, nil)
	}
	h.objects.Delete(handle)
}
