package fabric

import "slices"

// fifo is a queue that reuses its room.
type fifo[T any] struct {
	room  []T
	first int
}

func (f *fifo[T]) len() int   { return len(f.room) - f.first }
func (f *fifo[T]) items() []T { return f.room[f.first:] }

func (f *fifo[T]) push(item T) {
	if len(f.room) == cap(f.room) && f.first > len(f.room)/2 {
		f.room, f.first = slices.Delete(f.room, 0, f.first), 0
	}
	f.room = append(f.room, item)
}

func (f *fifo[T]) pop() T { return f.take(0) }

// take removes an item, which is quick near the front, where most matches are.
func (f *fifo[T]) take(i int) (item T) {
	items := f.items()
	taken := items[i]
	copy(items[1:], items[:i])
	items[0] = item
	f.first++
	return taken
}
