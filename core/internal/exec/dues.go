package exec

import (
	"slices"
	"sync"

	"github.com/hetlink/hetlink/core/internal/connector"
	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/internal/fifo"
)

// Due is a program's send or receive, which is done once so many chunks have passed on its connector.
type Due struct {
	Connector     *connector.Connector
	Chunks        uint64
	Notice        uint64 // its number on the connector from 1, if the island's library carries it
	serial, added uint64
}

// Dues are those of the launches that have not been seen to end. The launch queue bounds them.
type Dues struct {
	mu    sync.Mutex
	queue fifo.Queue[Due]
}

func (d *Dues) enter(c *connector.Connector, t *work.Transfer, serial, done uint64) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for d.queue.Len() > 0 && d.queue.At(0).serial <= done {
		d.queue.Pop()
	}
	due := Due{Connector: c, Chunks: c.Due.Add(t.Chunks()), serial: serial, added: t.Chunks()}
	if t.Bytes() == 0 {
		due.Notice = c.Notices.Add(1)
	}
	d.queue.Push(due)
}

// undo is for a launch that was refused or captured.
func (d *Dues) undo(serial uint64) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for ; d.queue.Len() > 0 && d.queue.At(d.queue.Len()-1).serial == serial; d.queue.DropNewest() {
		last := d.queue.At(d.queue.Len() - 1)
		last.Connector.Due.Add(-last.added)
		last.Connector.Notices.Add(-min(last.Notice, 1))
	}
}

// Between returns those of the launches after one serial and up to another.
func (d *Dues) Between(after, last uint64) []Due {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(d.queue.Items()), func(due Due) bool { return due.serial <= after || due.serial > last })
}
