package link

// queue is a first-in, first-out queue that stops allocating once it has grown.
type queue[T any] struct {
	items       []T
	head, count int
}

func (q *queue[T]) len() int { return q.count }

// at returns the item that has i others before it.
func (q *queue[T]) at(i int) T { return q.items[(q.head+i)&(len(q.items)-1)] }

func (q *queue[T]) push(item T) {
	if q.count == len(q.items) {
		grown := make([]T, max(2*q.count, 4))
		for i := range q.count {
			grown[i] = q.at(i)
		}
		q.items, q.head = grown, 0
	}
	q.items[(q.head+q.count)&(len(q.items)-1)] = item
	q.count++
}

func (q *queue[T]) pop() (item T) {
	item, q.items[q.head] = q.items[q.head], item
	q.head, q.count = (q.head+1)&(len(q.items)-1), q.count-1
	return item
}
