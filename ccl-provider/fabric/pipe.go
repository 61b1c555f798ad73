package fabric

import (
	"github.com/hetlink/hetlink/core/endpoint"
	"github.com/hetlink/hetlink/internal/fifo"
)

// window is well below what a channel takes.
const window = 128

// parcel is one send or receive on a channel.
type parcel struct {
	endpoint.Message
	bytes   []byte
	room    []byte // its own, which is kept for the next use
	tag     uint64
	result  completion // once it has arrived
	reports bool
	refused error
}

func (p *parcel) err() error {
	if p.refused != nil {
		return p.refused
	}
	if p.Err() == nil && p.Tag() == tagBye {
		return errBye
	}
	return p.Err()
}

// pipe is one direction of an endpoint's messages, which may not be connected yet. Its parcels end in order.
type pipe struct {
	end     *endpoint.Endpoint
	sends   bool
	parcels fifo.Queue[*parcel]
	posted  int
	spare   []*parcel
	failure error // if there will be no channel
}

// next returns a parcel to fill in and add.
func (p *pipe) next() *parcel {
	if len(p.spare) == 0 {
		return new(parcel)
	}
	last := p.spare[len(p.spare)-1]
	p.spare, last.reports, last.refused = p.spare[:len(p.spare)-1], false, nil
	return last
}

func (p *pipe) add(parcel *parcel) {
	p.parcels.Push(parcel)
	p.post()
}

// expect adds a receive into the parcel's own room.
func (p *pipe) expect(size int) {
	parcel := p.next()
	if len(parcel.room) < size {
		parcel.room = make([]byte, size)
	}
	parcel.bytes = parcel.room
	p.add(parcel)
}

func (p *pipe) post() {
	for channel := p.end.Messages(); (channel != nil || p.failure != nil) && p.posted < min(p.parcels.Len(), window); p.posted++ {
		switch parcel := p.parcels.At(p.posted); {
		case channel == nil:
			parcel.refused = p.failure
		case p.sends:
			parcel.refused = channel.Send(&parcel.Message, parcel.bytes, parcel.tag)
		default:
			parcel.refused = channel.Receive(&parcel.Message, parcel.bytes)
		}
	}
}

// ended returns the first parcel if it has, until drop is called.
func (p *pipe) ended() *parcel {
	if p.post(); p.posted > 0 {
		if first := p.parcels.At(0); first.refused != nil || first.Done() {
			return first
		}
	}
	return nil
}

func (p *pipe) drop() {
	p.spare = append(p.spare, p.parcels.Pop())
	p.posted--
}

// settle completes the operations of the parcels that have ended.
func (p *pipe) settle(e *ep) {
	for parcel := p.ended(); parcel != nil; parcel = p.ended() {
		if parcel.reports {
			parcel.result.err = p.end.Blame(parcel.err())
			e.complete(parcel.result)
		}
		p.drop()
	}
}
