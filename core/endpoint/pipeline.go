package endpoint

import (
	"cmp"

	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// pipeline takes a payload through the link, with a piece in flight for each slot.
type pipeline struct {
	*worker
	rest      Buffer
	count     uint64 // of its pieces
	stage     *stage // nil if they stay in place
	scattered cursor // empty unless the payload has several buffers
}

// carry takes a task's payload from an offset on.
func (w *worker) carry(t task, from uint64) (err error) {
	b := t.buffer
	p := pipeline{worker: w, rest: Buffer{b.GPU, b.Address + from, b.Size - from}, scattered: cursor{rest: t.several}}
	p.count = (p.rest.Size + wire.PieceSize - 1) / wire.PieceSize
	if release := w.direct(t, from); release != nil {
		defer release()
	} else if (b.GPU != nil || t.several != nil) && p.count > 0 {
		if p.stage, err = w.stage(b.GPU, slots*wire.PieceSize); err != nil {
			return err
		}
		p.stage.register(w.channel, !t.sends)
	}
	if t.sends {
		err = p.send()
	} else {
		err = p.receive()
	}
	if err = cmp.Or(err, p.stage.finish()); err != nil {
		w.trouble(err)
		<-w.channel.Done() // before the buffer's registration goes
	}
	return err
}

func (p *pipeline) request(n uint64) *link.Request { return &p.pieces[n%slots] }

func (p *pipeline) piece(n uint64) piece {
	offset := n * wire.PieceSize
	return p.stage.piece(n%slots*wire.PieceSize, p.rest.Address+offset, min(wire.PieceSize, p.rest.Size-offset))
}

// move starts to copy the nth piece. When it returns, the one before has been copied.
func (p *pipeline) move(n uint64, fetches bool) (err error) {
	switch {
	case p.stage == nil:
		return nil
	case len(p.scattered.rest) > 0:
		err = p.scatter(p.piece(n), &p.scattered, fetches)
	default:
		p.piece(n).add(fetches)
	}
	return cmp.Or(err, p.stage.start(n))
}

func (p *pipeline) send() (err error) {
	for n := uint64(0); n <= p.count && err == nil; n++ {
		if n == p.count {
			err = p.stage.finish()
		} else if n >= slots {
			err = await(p.request(n))
		}
		if err == nil && n < p.count {
			err = p.move(n, true)
		}
		if err == nil && n > 0 {
			err = p.channel.Send(p.request(n-1), p.piece(n-1).bytes, wire.TagPayload)
		}
	}
	for n := p.count - min(p.count, slots); n < p.count && err == nil; n++ {
		err = await(p.request(n))
	}
	return err
}

func (p *pipeline) receive() (err error) {
	for n, posted := uint64(0), uint64(0); n < p.count && err == nil; n++ {
		for ; posted < min(p.count, n+slots-1) && err == nil; posted++ { // one slot is still being copied
			err = p.channel.Receive(p.request(posted), p.piece(posted).bytes)
		}
		r := p.request(n)
		if err == nil {
			err = await(r)
		}
		switch {
		case err != nil:
		case r.Tag() != wire.TagPayload || r.Size() != len(p.piece(n).bytes):
			err = errMalformed
		default:
			err = p.move(n, false)
		}
	}
	return err
}
