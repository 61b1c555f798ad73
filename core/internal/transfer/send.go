package transfer

import (
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/wire"
)

type sender struct {
	direction
	idle        chan struct{} // the worker has ended
	undelivered error
	paths       map[pathKey]lane.Exporter // nil where the probe failed
}

func (s *sender) init(c *Channel, body *link.Channel) {
	s.direction.init(c, body)
	s.idle, s.paths = make(chan struct{}), map[pathKey]lane.Exporter{}
}

func (s *sender) post(r *Request, b Buffer) error {
	s.posting.Lock()
	defer s.posting.Unlock()
	err := s.admit(r, b)
	if err != nil {
		return err
	}
	if b.GPU == nil && b.Size <= wire.MaxInline && s.backlog.Load() == 0 {
		err = s.inline(r, gpu.BytesAt(b.Address, b.Size))
	} else if err = s.heads.Err(); err == nil {
		s.enqueue(r)
	}
	if err != nil {
		s.posted.Add(-1)
	}
	return err
}

// inline leaves the request to the link, unless it fails. It is never eager, so a send that is done has arrived.
func (s *sender) inline(r *Request, message []byte) error {
	r.head.OnDone, r.head.Choose, r.linked = r.onSent, nil, true
	err := s.heads.Send(&r.head, message, wire.TagInline)
	if err != nil {
		r.linked = false
	}
	return err
}

func (r *Request) sent(head *link.Request) { r.complete(r.buffer.Size, head.Err()) }

func (s *sender) work() {
	defer close(s.idle)
	s.serve(func(r *Request) {
		var err error
		if size := r.buffer.Size; size <= wire.MaxInline {
			err = s.short(r)
		} else if err = s.long(r.buffer); err == nil {
			r.complete(size, nil)
		}
		if err != nil {
			s.undelivered = s.fail(err)
			r.complete(0, s.undelivered)
		}
	})
}

func (s *sender) short(r *Request) (err error) {
	p := piece{address: r.buffer.Address, size: r.buffer.Size}
	if r.buffer.GPU == nil {
		return s.inline(r, p.bytes())
	}
	if p.stage, err = s.stages.get(r.buffer.GPU, wire.MaxInline); err == nil {
		err = p.fetch()
	}
	if err != nil {
		return err
	}
	message := r.borrow(p.size) // so that the stage need not wait for the peer
	copy(message, p.bytes())
	return s.inline(r, message)
}

func (s *sender) long(b Buffer) (err error) {
	var pulled uint64
	if s.mayShare(b) {
		pulled, err = s.offer(b)
	} else {
		err = s.tell(s.heads, wire.TagLong, wire.Note{Size: b.Size})
	}
	if err != nil {
		return err
	}
	return s.pipeline(b, pulled, func(r *link.Request, p piece) error {
		if err := p.fetch(); err != nil {
			return err
		}
		return s.body.Send(r, p.bytes(), wire.TagPiece)
	}, func(r *link.Request, _ piece) error { return await(r) })
}

// offer lets the receiver pull the buffer, and returns how much it has.
func (s *sender) offer(b Buffer) (pulled uint64, err error) {
	own := s.describe(b)
	if err := s.tell(s.heads, wire.TagOffer, own); err != nil {
		return 0, err
	}
	tag, peer, err := s.hear(wire.TagStage, wire.TagPull)
	if err != nil || tag == wire.TagStage {
		return 0, err
	}
	var trouble error
	key, pair := pathKey{own.Number, peer.Number}, lane.Pair{Own: b.GPU, Peer: peer.GPU}
	if _, tried := s.paths[key]; !tried {
		s.paths[key], trouble = s.open(pair)
	}
	if path := s.paths[key]; path != nil {
		pulled, trouble = path.Push(b.Address, b.Size)
	}
	// This also tells the receiver that the buffer was still ours while it was read.
	if err = s.tell(s.body, wire.TagRest, wire.Note{Size: pulled}); err == nil && trouble != nil {
		s.node.Mapper().FellBack(pair, trouble)
	}
	return pulled, err
}

func (s *sender) open(pair lane.Pair) (lane.Exporter, error) {
	socket, err := s.body.SideSocket(s.ctx)
	if err != nil {
		return nil, err
	}
	path := s.node.Mapper().Exporter(socket, pair)
	err = path.Verify(s.ctx)
	s.running.Go(func() {
		<-s.ctx.Done()
		path.Close()
	})
	if err != nil {
		path.HangUp()
		return nil, err
	}
	return path, nil
}
