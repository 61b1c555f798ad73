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

// At returns the item that has i others before it.
func (f *Queue[T]) At(i int) T { return f.room[f.first+i] }

// Push adds an item.
func (f *Queue[T]) Push(item T) {
	if len(f.room) == cap(f.room) && f.first > len(f.room)/2 {
		f.room, f.first = slices.Delete(f.room, 0, f.first), 0
	}
	f.room = append(f.room, item)
}

// Pop removes the oldest.
func (f *Queue[T]) Pop() (item T) {
	item, f.room[f.first] = f.room[f.first], item
	if f.first++; f.first == len(f.room) { // so that a short queue stays in one cache line
		f.room, f.first = f.room[:0], 0
	}
	return item
}

// Take removes an item, which is quick near the front, where most matches are.
func (f *Queue[T]) Take(i int) T {
	items := f.Items()
	taken := items[i]
	copy(items[1:], items[:i])
	f.Pop()
	return taken
}

// DropNewest removes the newest, if there is any.
func (f *Queue[T]) DropNewest() {
	if f.Len() > 0 {
		f.room = slices.Delete(f.room, len(f.room)-1, len(f.room))
	}
}
