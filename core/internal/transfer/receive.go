package transfer

import (
	"cmp"

	"github.com/hetlink/hetlink/core/internal/fault"
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// maxPaths is enough for 16 GPUs on each side.
const maxPaths = 256

type receiver struct {
	direction
	paths map[pathKey]lane.Importer // nil where there is no socket
}

func (in *receiver) init(c *Channel, body *link.Channel) {
	in.direction.init(c, body)
	in.paths = map[pathKey]lane.Importer{}
}

func (in *receiver) post(r *Request, b Buffer) error {
	in.posting.Lock()
	defer in.posting.Unlock()
	err := in.admit(r, b)
	if err != nil {
		return err
	}
	r.head.OnDone, r.head.Choose, r.linked = r.onArrived, r.onTag, true
	if err = in.heads.Receive(&r.head, nil); err != nil {
		in.posted.Add(-1)
	}
	return err
}

// choose gives the link the place for a head.
func (r *Request) choose(tag uint64) ([]byte, error) {
	switch {
	case tag == wire.TagLong || tag == wire.TagOffer:
		return r.note[:], nil
	case tag != wire.TagInline:
		return nil, errMalformed
	case r.buffer.GPU != nil:
		return r.borrow(r.buffer.Size), nil
	}
	return gpu.BytesAt(r.buffer.Address, r.buffer.Size), nil
}

// arrived completes a receive at once only if the worker has none before it,
// so a short message never overtakes a long one.
func (r *Request) arrived(head *link.Request) {
	if head.Err() == nil && head.Tag() == wire.TagInline && r.buffer.GPU == nil && r.way.backlog.Load() == 0 {
		r.complete(uint64(head.Size()), nil)
	} else {
		r.way.enqueue(r)
	}
}

func (in *receiver) work() {
	var failed error // what follows a gap must fail too
	in.serve(func(r *Request) {
		size := uint64(r.head.Size())
		if failed = cmp.Or(failed, r.head.Err()); failed == nil {
			var err error
			if r.head.Tag() == wire.TagInline {
				err = in.short(r, size)
			} else {
				size, err = in.long(r)
			}
			if err != nil {
				in.backlog.Add(1) // for good, so that no later receive bypasses us
				if failed = in.fail(err); fault.KindOf(err) == fault.Device {
					failed = err // even if the peer has left meanwhile
				}
			}
		}
		r.complete(size, failed)
	})
}

func (in *receiver) short(r *Request, size uint64) (err error) {
	if r.buffer.GPU == nil || size == 0 {
		return nil
	}
	p := piece{address: r.buffer.Address, size: size}
	if p.stage, err = in.stages.get(r.buffer.GPU, wire.MaxInline); err != nil {
		return err
	}
	copy(p.bytes(), r.bounce[:size])
	return p.store()
}

func (in *receiver) long(r *Request) (size uint64, err error) {
	head, err := wire.ParseNote(r.note[:r.head.Size()])
	if err != nil {
		return 0, errMalformed
	}
	b := r.buffer
	if head.Size > b.Size {
		return 0, fault.Usage.Errorf("a message of %d bytes was sent to a receive of %d", head.Size, b.Size)
	}
	b.Size = head.Size
	var pulled uint64
	if r.head.Tag() == wire.TagOffer {
		if pulled, err = in.answer(head, b); err != nil {
			return 0, err
		}
	}
	return b.Size, in.pipeline(b, pulled, func(r *link.Request, p piece) error {
		return in.body.Receive(r, p.bytes())
	}, func(r *link.Request, p piece) error {
		if err := await(r); err != nil {
			return err
		}
		if r.Tag() != wire.TagPiece || uint64(r.Size()) != p.size {
			return errMalformed
		}
		return p.store()
	})
}

// answer takes up an offer if it can, and returns how much of the buffer is then filled.
func (in *receiver) answer(offer wire.Note, b Buffer) (uint64, error) {
	// No driver lets a process import from itself.
	if !in.mayShare(b) || b.GPU.Info().Vendor != offer.Vendor || offer.Node == in.node.ID() || len(in.paths) == maxPaths {
		return 0, in.tell(in.body, wire.TagStage, wire.Note{})
	}
	own := in.describe(b)
	key := pathKey{offer.Number, own.Number}
	path, tried := in.paths[key]
	if path != nil {
		path.Expect(b.Address, b.Size)
	}
	err := in.tell(in.body, wire.TagPull, own)
	if err == nil && !tried {
		path = in.open(lane.Pair{Own: b.GPU, Peer: offer.GPU}, b)
		in.paths[key] = path
	}
	var rest wire.Note
	if err == nil {
		_, rest, err = in.hear(wire.TagRest)
	}
	var pulled uint64
	if path != nil {
		var overdue error
		pulled, overdue = path.Finish()
		err = cmp.Or(overdue, err)
	}
	if err == nil && rest.Size > pulled {
		err = errMalformed
	}
	if err != nil {
		return 0, err
	}
	metrics.IPC.Received.Add(rest.Size)
	return rest.Size, nil
}

// open returns a path that expects the buffer, or nil. The sender says why not.
func (in *receiver) open(pair lane.Pair, b Buffer) lane.Importer {
	socket, err := in.body.SideSocket(in.ctx)
	if err != nil {
		return nil
	}
	path := in.node.Mapper().Importer(socket, pair, in.giveUp)
	path.Expect(b.Address, b.Size)
	in.running.Go(func() {
		path.Serve(in.ctx)
		path.Close()
	})
	return path
}
