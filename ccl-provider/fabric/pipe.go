package fabric

import (
	"github.com/hetlink/hetlink/core/endpoint"
	"github.com/hetlink/hetlink/internal/fifo"
)

// window is well below what a channel takes.
const window = 128

// request is one send or receive on a channel.
type request struct {
	endpoint.Message
	bytes   []byte
	room    []byte // its own, which is kept for the next use
	tag     uint64
	result  completion // once it has arrived
	reports bool
	refused error
}

func (p *request) err() error {
	if p.refused != nil {
		return p.refused
	}
	if p.Err() == nil && p.Tag() == tagBye {
		return errBye
	}
	return p.Err()
}

// pipe is one direction of an endpoint's messages, which may not be connected yet. Its requests end in order.
type pipe struct {
	end      *endpoint.Endpoint
	sends    bool
	requests fifo.Queue[*request]
	posted   int
	spare    []*request
	failure  error // if there will be no channel
}

// next returns a request to fill in and add.
func (p *pipe) next() *request {
	if len(p.spare) == 0 {
		return new(request)
	}
	last := p.spare[len(p.spare)-1]
	p.spare, last.reports, last.refused = p.spare[:len(p.spare)-1], false, nil
	return last
}

func (p *pipe) add(request *request) {
	p.requests.Push(request)
	p.post()
}

// expect adds a receive into the request's own room.
func (p *pipe) expect(size int) {
	request := p.next()
	if len(request.room) < size {
		request.room = make([]byte, size)
	}
	request.bytes = request.room
	p.add(request)
}

func (p *pipe) post() {
	for channel := p.end.Messages(); (channel != nil || p.failure != nil) && p.posted < min(p.requests.Len(), window); p.posted++ {
		switch request := p.requests.At(p.posted); {
		case channel == nil:
			request.refused = p.failure
		case p.sends:
			request.refused = channel.Send(&request.Message, request.bytes, request.tag)
		default:
			request.refused = channel.Receive(&request.Message, request.bytes)
		}
	}
}

// ended returns the first request if it has, until drop is called.
func (p *pipe) ended() *request {
	if p.post(); p.posted > 0 {
		if first := p.requests.At(0); first.refused != nil || first.Done() {
			return first
		}
	}
	return nil
}

func (p *pipe) drop() {
	p.spare = append(p.spare, p.requests.Pop())
	p.posted--
}

// settle completes the operations of the requests that have ended.
func (p *pipe) settle(e *ep) {
	for request := p.ended(); request != nil; request = p.ended() {
		if request.reports {
			request.result.err = p.end.Blame(request.err())
			e.complete(request.result)
		}
		p.drop()
	}
}
