package fabric

import (
	"cmp"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/core/face"
	"github.com/hetlink/hetlink/internal/fifo"
)

// window is well below what a channel takes.
const window = 128

// parcel is one send or receive on a channel.
type parcel struct {
	face.HostRequest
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

// pipe is one direction of a channel that may not be open yet. Its parcels end in order.
type pipe struct {
	channel *face.HostChannel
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
	for ; (p.channel != nil || p.failure != nil) && p.posted < min(p.parcels.Len(), window); p.posted++ {
		switch parcel := p.parcels.At(p.posted); {
		case p.channel == nil:
			parcel.refused = p.failure
		case p.sends:
			parcel.refused = p.channel.Send(&parcel.HostRequest, parcel.bytes, parcel.tag)
		default:
			parcel.refused = p.channel.Receive(&parcel.HostRequest, parcel.bytes)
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
func (p *pipe) settle(e *endpoint) {
	for parcel := p.ended(); parcel != nil; parcel = p.ended() {
		err := parcel.err()
		if err == nil && !p.sends && parcel.Size() != len(parcel.bytes) {
			err = errProtocol
		}
		if parcel.reports {
			parcel.result.err = cmp.Or(blame(p.channel, err), parcel.result.err)
			e.complete(parcel.result)
		}
		p.drop()
	}
}

// blame words a channel's error.
func blame(channel *face.HostChannel, err error) error {
	if err == nil || channel == nil {
		return err
	}
	return cabi.Blame(channel, err)
}
