package exec

import (
	"slices"
	"sync"

	"github.com/hetlink/hetlink/core/internal/connector"
	"github.com/hetlink/hetlink/internal/fifo"
)

// Due is a program's send or receive, which is done once so many chunks have passed on its connector.
type Due struct {
	Connector     *connector.Connector
	Chunks        uint64
	serial, added uint64
}

// Dues are those of the launches that have not been seen to end. The launch queue bounds them.
type Dues struct {
	mu    sync.Mutex
	queue fifo.Queue[Due]
}

func (d *Dues) enter(c *connector.Connector, chunks, serial, done uint64) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for d.queue.Len() > 0 && d.queue.At(0).serial <= done {
		d.queue.Pop()
	}
	d.queue.Push(Due{c, c.Due.Add(chunks), serial, chunks})
}

// undo is for a launch that was refused or captured.
func (d *Dues) undo(serial uint64) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for ; d.queue.Len() > 0 && d.queue.At(d.queue.Len()-1).serial == serial; d.queue.DropNewest() {
		last := d.queue.At(d.queue.Len() - 1)
		last.Connector.Due.Add(-last.added)
	}
}

// Between returns those of the launches after one serial and up to another.
func (d *Dues) Between(after, last uint64) []Due {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(d.queue.Items()), func(due Due) bool { return due.serial <= after || due.serial > last })
}
