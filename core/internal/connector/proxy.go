package connector

import (
	"cmp"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/mem"
)

// Proxy carries chunks between a rank's FIFOs and their channels: it sends filled slots, and posts free ones as
// receives. It only moves host memory and never calls a driver, so no stream can wait on a later GPU call.
// One goroutine drives it at a time: a host rank's own, or for a GPU rank one of the pool's.
type Proxy struct {
	all      atomic.Pointer[[]*pump] // a call may add to them while it runs
	adding   sync.Mutex
	finished atomic.Uint64 // requests
	seen     uint64
	polling  bool
	recaller recaller
}

// pump is one FIFO and its channel.
type pump struct {
	*Connector
	channel  *link.Channel
	fifo     mem.FIFO
	polls    bool           // it is the first on its link
	requests []link.Request // one for each slot
	question *link.Request  // if the requests are for the answers
	posted   uint64
	ended    bool
}

// Serve names the words of the launches that work on the FIFOs, before any connector stands.
func (x *Proxy) Serve(words *gpu.Words) { x.recaller.words = words }

func (x *Proxy) add(c *Connector, byKernel bool) {
	p := &pump{Connector: c, channel: c.Channel(), fifo: c.FIFO.FIFO, requests: make([]link.Request, c.FIFO.Slots)}
	if c.Asks() {
		p.question = &link.Request{Eager: true}
	}
	// Until the channel ends, and without the flags, which no peer may reach.
	if slots := p.fifo.Bytes[p.fifo.DataOffset():]; !c.short {
		_, _ = p.channel.Register(lane.Buffer{Address: gpu.AddressOf(slots), Size: uint64(len(slots)), Receives: !c.Sends})
	}
	// The link's own threads raise the flags, so a chunk waits for no poller.
	var chunk uint64
	onDone := func(request *link.Request) {
		switch {
		case request.Err() != nil:
			return
		case p.Sends:
			if p.onGPU != nil {
				p.fifo.Away(chunk).Store(0) // which a short transfer leaves alone
			}
			p.fifo.Free(chunk)
		default:
			if p.onGPU != nil {
				p.locate(chunk, request)
			}
			p.fifo.Publish(chunk, request.Size(), request.Tag())
		}
		chunk++
		x.finished.Add(1)
	}
	for i := range p.requests {
		p.requests[i].OnDone, p.requests[i].Steady, p.requests[i].Final = onDone, p.fifo.IsOwn(), byKernel
		if c.onGPU != nil && c.Sends {
			p.requests[i].Recall = func() ([]byte, error) { return x.recaller.recall(p, uint64(i)) }
		}
	}
	p.postAll() // before the pool has it, which may be asleep
	x.adding.Lock()
	defer x.adding.Unlock()
	p.polls = !slices.ContainsFunc(x.pumps(), func(earlier *pump) bool { return earlier.channel.PollsWith(p.channel) })
	all := append(slices.Clone(x.pumps()), p)
	x.all.Store(&all)
}

func (x *Proxy) pumps() []*pump {
	if all := x.all.Load(); all != nil {
		return *all
	}
	return nil
}

// Step posts what it can, and reports whether anything has moved since the last step.
func (x *Proxy) Step() bool {
	activity := x.finished.Load()
	for _, p := range x.pumps() {
		p.postAll()
		activity += p.posted
	}
	moved := activity != x.seen
	x.seen = activity
	return moved
}

func (p *pump) postAll() {
	for direct := p.onGPU != nil && p.steer(); p.post(direct); {
		p.posted++
	}
}

func (p *pump) post(direct bool) bool {
	var err error
	switch n, request := p.posted, &p.requests[p.posted%uint64(p.fifo.Slots)]; {
	case p.ended:
		return false
	case p.question != nil && p.fifo.Filled(n):
		if n > 0 && !p.question.Done() {
			return false
		}
		err = cmp.Or(p.channel.Receive(request, nil), p.channel.Send(p.question, nil, 0))
	case p.question == nil && p.Sends && p.fifo.Filled(n):
		chunk := p.fifo.Chunk(n)
		if p.onGPU != nil && p.fifo.Away(n).Load() != 0 {
			chunk = p.gpuSlot(n)[:len(chunk)]
		}
		err = p.channel.Send(request, chunk, p.fifo.Tag(n))
	case p.Sends || !p.fifo.HasRoom(n):
		return false
	case direct:
		err = p.channel.ReceiveOrAside(request, p.gpuSlot(n), p.fifo.Slot(n))
	default:
		err = p.channel.Receive(request, p.fifo.Slot(n))
	}
	p.ended = err != nil // whoever watches the channel reports it
	return !p.ended
}

// Poll reads the channels on this thread while hot, and hands them back after. Reading every connection
// of a link here would hasten a lone chunk, and slow longer calls.
func (x *Proxy) Poll(hot bool) {
	if !hot && !x.polling {
		return
	}
	for _, p := range x.pumps() {
		if p.polls && hot {
			p.channel.Poll()
		} else if p.polls {
			p.channel.Rest()
		}
	}
	x.polling = hot
}
