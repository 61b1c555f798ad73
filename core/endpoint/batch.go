package endpoint

import "github.com/hetlink/hetlink/core/internal/wire"

// A KV cache moves as very many short puts or gets. One at a time, each would wait for a copy on either GPU and for a round trip.
// So those that queue up behind others go as one request, and their buffers as one payload. Nothing ever waits for a batch to fill.

const (
	// Queued is how many requests a front end should let wait, so that batches are full.
	Queued = 4 * wire.MaxBatch

	// flying is how many requests that could be batched the peer has at once: one that runs, and the next.
	flying = 2

	// A longer buffer fills the pipeline by itself, or is quicker by IPC or RDMA.
	mostBatched, mostBatchedIfDirect = slots * wire.PieceSize, 256 << 10
)

// batch is a request in flight, and those behind it that it has taken along.
type batch struct {
	header  []byte
	buffers []Buffer
}

func (r *Request) mayBatch(c *channels) bool {
	most := uint64(mostBatched)
	if r.mayShare(c) || c.devices[0].CanPlace() {
		most = mostBatchedIfDirect
	}
	return (r.tag == wire.TagPut || r.tag == wire.TagGet) && r.access.ViaDevices(r.tag) && r.access.Size < most
}

// fill takes the first request that has not started, and those like it that follow.
func (b *batch) fill(q *queue, c *channels) {
	b.header, b.buffers = b.header[:0], b.buffers[:0]
	first := q.requests.At(q.started)
	for i := q.started; i < min(q.requests.Len(), q.started+wire.MaxBatch); i++ {
		r := q.requests.At(i)
		if r.tag != first.tag || r.buffer.GPU != first.buffer.GPU || !r.mayBatch(c) {
			return
		}
		b.header, b.buffers = r.access.Append(b.header), append(b.buffers, r.buffer)
	}
}

// cursor walks buffers as one payload.
type cursor struct {
	rest []Buffer
	done uint64 // of the first
}

// next returns at most so many bytes that follow each other.
func (c *cursor) next(most uint64) Buffer {
	b := c.rest[0]
	b.Address, b.Size = b.Address+c.done, min(b.Size-c.done, most)
	if c.done += b.Size; c.done == c.rest[0].Size {
		c.rest, c.done = c.rest[1:], 0
	}
	return b
}

// together returns the task for several buffers.
func together(buffers []Buffer, sends bool) task {
	t := task{buffer: Buffer{GPU: buffers[0].GPU}, several: buffers, sends: sends}
	for _, b := range buffers {
		t.buffer.Size += b.Size
	}
	return t
}

// scatter stores a piece in the next of several buffers or, with fetches, fills it from those. For the stage's own GPU it only adds the copies.
func (w *worker) scatter(p piece, among *cursor, fetches bool) (err error) {
	s := p.stage
	for at := uint64(0); at < uint64(len(p.bytes)) && err == nil; {
		b := among.next(uint64(len(p.bytes)) - at)
		switch part := p.bytes[at:][:b.Size]; {
		case b.GPU == nil && fetches:
			copy(part, b.bytes())
		case b.GPU == nil:
			copy(b.bytes(), part)
		case b.GPU != s.space.GPU:
			err = w.copyShort(task{buffer: b, sends: fetches, short: part})
		default:
			piece{part, s, p.slot + at, b.Address}.add(fetches)
		}
		at += b.Size
	}
	return err
}
