package amdgpu

import "container/heap"

// agenda is simulated time. Of two events at one time, the one that was added first comes first.
type agenda struct {
	now, added int
	events     events
}

type event struct {
	time, number int
	do           func()
}

func (a *agenda) at(time int, do func()) {
	a.added++
	heap.Push(&a.events, &event{time, a.added, do})
}

func (a *agenda) run() {
	for len(a.events) > 0 {
		e := heap.Pop(&a.events).(*event)
		a.now = e.time
		e.do()
	}
}

type events []*event

func (e events) Len() int    { return len(e) }
func (e *events) Push(x any) { *e = append(*e, x.(*event)) }

//go:norace
func (e events) Swap(i, j int) { e[i], e[j] = e[j], e[i] }

//go:norace
func (e events) Less(i, j int) bool {
	return e[i].time < e[j].time || e[i].time == e[j].time && e[i].number < e[j].number
}

func (e *events) Pop() any {
	last := (*e)[len(*e)-1]
	*e = (*e)[:len(*e)-1]
	return last
}
