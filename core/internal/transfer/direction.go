package transfer

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/hetlink/hetlink/core/internal/fault"
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/logging"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/wire"
)

var errMalformed = fault.Remote.Errorf("the peer sent a %w", wire.ErrMalformed)

// direction is what sending and receiving have in common.
type direction struct {
	*Channel
	body *link.Channel

	posting sync.Mutex
	closed  bool
	posted  atomic.Int32 // requests that are not complete
	queue   chan *Request
	backlog atomic.Int32 // requests that the worker has yet to get past

	// The worker's own.
	pieces [slots]link.Request
	note   [wire.MaxNote]byte
	stages stages
	gpus   []gpu.GPU // by their numbers
}

// pathKey is the sender's and the receiver's numbers for their GPUs.
type pathKey [2]uint32

func (d *direction) init(c *Channel, body *link.Channel) {
	d.Channel, d.body, d.queue = c, body, make(chan *Request, wire.Window)
	d.stages.timeout, d.stages.giveUp = c.node.Timeout(), c.giveUp
}

// admit counts a request in. The caller holds posting.
func (d *direction) admit(r *Request, b Buffer) error {
	if d.closed {
		return link.ErrClosed
	}
	if d.posted.Load() == wire.Window {
		return link.ErrWindow
	}
	d.posted.Add(1)
	r.reset(d, b)
	return nil
}

func (d *direction) enqueue(r *Request) {
	d.backlog.Add(1)
	d.queue <- r
}

// serve is the worker.
func (d *direction) serve(handle func(*Request)) {
	for r := range d.queue {
		if handle(r); d.backlog.Add(-1) == 0 {
			d.body.Rest()
		}
	}
}

// shut refuses further requests. The worker ends after those that it has.
func (d *direction) shut() {
	d.posting.Lock()
	defer d.posting.Unlock()
	if !d.closed {
		d.closed = true
		close(d.queue)
	}
}

// mayShare reports whether the IPC lane could carry a buffer.
func (d *direction) mayShare(b Buffer) bool {
	return b.GPU != nil && d.node.Mapper() != nil && d.body.Lane().Local
}

// describe returns the note about a buffer on a GPU.
func (d *direction) describe(b Buffer) wire.Note {
	if !slices.Contains(d.gpus, b.GPU) {
		d.gpus = append(d.gpus, b.GPU)
	}
	info := b.GPU.Info()
	return wire.Note{Size: b.Size, Node: d.node.ID(), Number: uint32(slices.Index(d.gpus, b.GPU)), Vendor: info.Vendor, GPU: info.UUID}
}

// await needs no limit: a link request ends with its channel.
func await(r *link.Request) error { return r.Wait(context.Background()) }

func (d *direction) tell(on *link.Channel, tag uint64, note wire.Note) error {
	r := &d.pieces[0]
	if err := on.Send(r, note.Append(d.note[:0]), tag); err != nil {
		return err
	}
	return await(r)
}

func (d *direction) hear(tags ...uint64) (tag uint64, note wire.Note, err error) {
	r, raw := &d.pieces[0], d.note[:]
	if err = d.body.Receive(r, raw); err == nil {
		err = await(r)
	}
	if err != nil {
		return 0, note, err
	}
	if note, err = wire.ParseNote(raw[:r.Size()]); err != nil || !slices.Contains(tags, r.Tag()) {
		return 0, note, errMalformed
	}
	return r.Tag(), note, nil
}

func (d *direction) receives() bool { return d == &d.in.direction }

var staged sync.Once

// direct lets RDMA use the rest of a long message in place, or returns nil.
// A GPU's memory is registered anew each time: a cache would keep it open to the peer, and alive after a free.
func (d *direction) direct(b Buffer, from uint64) (release func()) {
	if b.Size-from < link.DirectFrom || !d.body.CanPlace() || (b.GPU == nil && !d.node.Fabric().MayBorrow()) {
		return nil
	}
	release, err := d.body.Register(lane.Buffer{Address: b.Address + from, Size: b.Size - from, Receives: d.receives(), GPU: b.GPU})
	if err != nil {
		metrics.Fallbacks[metrics.NoGPUDirect].Add(1)
		staged.Do(func() {
			logging.Log.Info("staging a message through pinned memory", "lane", d.body.Lane().Name, "cause", err)
		})
	}
	return release
}

// pipeline takes a body from an offset on through the link, with a piece in
// flight for each slot. It calls start and later end for each piece, in order.
func (d *direction) pipeline(b Buffer, from uint64, start, end func(*link.Request, piece) error) error {
	count := (b.Size - from + wire.PieceSize - 1) / wire.PieceSize
	var s *stage
	if release := d.direct(b, from); release != nil {
		defer release()
	} else if b.GPU != nil && count > 0 {
		var err error
		if s, err = d.stages.get(b.GPU, slots*wire.PieceSize); err != nil {
			return err
		}
		if !s.enrolled {
			s.enrolled = true
			_, _ = d.body.Register(lane.Buffer{Address: gpu.AddressOf(s.Bytes), Size: uint64(len(s.Bytes)), Receives: d.receives()}) // until the channel ends
		}
	}
	cut := func(n uint64) piece {
		offset := from + n*wire.PieceSize
		return piece{s, n % slots * wire.PieceSize, b.Address + offset, min(wire.PieceSize, b.Size-offset)}
	}
	for started, ended := uint64(0), uint64(0); ended < count; ended++ {
		for ; started < min(count, ended+slots); started++ {
			if err := start(&d.pieces[started%slots], cut(started)); err != nil {
				return err
			}
		}
		if err := end(&d.pieces[ended%slots], cut(ended)); err != nil {
			return err
		}
	}
	return nil
}
