// Package fifo owns a queue that stops allocating once it has grown. It calls nothing of hetlink's.
package fifo

import "slices"

// Queue reuses its room. The zero value is empty.
type Queue[T any] struct {
	room  []T
	first int
}

// Len returns the number of items.
func (f *Queue[T]) Len() int { return len(f.room) - f.first }

// Items returns them, oldest first, until the next change.
func (f *Queue[T]) Items() []T { return f.room[f.first:] }

// Push adds an item.
func (f *Queue[T]) Push(item T) {
	if len(f.room) == cap(f.room) && f.first > len(f.room)/2 {
		f.room, f.first = slices.Delete(f.room, 0, f.first), 0
	}
	f.room = append(f.room, item)
}

// Pop removes the oldest.
func (f *Queue[T]) Pop() T { return f.Take(0) }

// Take removes an item, which is quick near the front, where most matches are.
func (f *Queue[T]) Take(i int) (item T) {
	items := f.Items()
	taken := items[i]
	copy(items[1:], items[:i])
	items[0] = item
	f.first++
	return taken
}

// DropNewest removes the newest, if there is any.
func (f *Queue[T]) DropNewest() {
	if f.Len() > 0 {
		f.room = slices.Delete(f.room, len(f.room)-1, len(f.room))
	}
}
