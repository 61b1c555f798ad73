package coll

import (
	"cmp"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/mem"
)

// relay carries chunks between this rank's rings and channels, for each
// neighbour that shares no memory with it. It knows nothing of collectives:
// filled slots are sent, and free ones are offered as credit. One goroutine
// drives it at a time.
type relay struct {
	all      atomic.Pointer[[]*leg] // a call may add to them while the engine runs
	adding   sync.Mutex
	finished atomic.Uint64 // requests
	seen     uint64
	polling  bool
}

// leg is one ring and its channel.
type leg struct {
	channel  *link.Channel
	ring     mem.Ring
	outbound bool
	requests []link.Request // one for each slot
	question *link.Request  // if the requests are for the answers
	posted   uint64
	ended    bool
}

func (r *relay) add(n neighbour, outbound bool) {
	if n.shared {
		return
	}
	l := &leg{channel: n.channel, ring: n.ring.Ring, outbound: outbound, requests: make([]link.Request, n.ring.Slots)}
	if n.asks {
		l.question = &link.Request{Eager: true}
	}
	// Until the channel ends, and without the flags, which no peer may reach.
	if slots := l.ring.Bytes[l.ring.DataOffset():]; l.ring.SlotSize != noticeSlot {
		_, _ = l.channel.Enroll(link.Buffer{Address: gpu.AddressOf(slots), Size: uint64(len(slots)), Receives: !outbound})
	}
	// The link's own threads raise the flags, so a chunk waits for no poller.
	var chunk uint64
	onDone := func(request *link.Request) {
		switch {
		case request.Err() != nil:
			return
		case outbound:
			l.ring.Free(chunk)
		default:
			l.ring.Publish(chunk, request.Size(), request.Tag())
		}
		chunk++
		r.finished.Add(1)
	}
	for i := range l.requests {
		l.requests[i].OnDone, l.requests[i].Steady = onDone, l.ring.IsOwn()
	}
	l.postAll() // before the engine has it, which may be asleep
	r.adding.Lock()
	defer r.adding.Unlock()
	all := append(slices.Clone(r.legs()), l)
	r.all.Store(&all)
}

func (r *relay) legs() []*leg {
	if all := r.all.Load(); all != nil {
		return *all
	}
	return nil
}

// step posts what it can, and reports whether anything has moved since the last step.
func (r *relay) step() bool {
	activity := r.finished.Load()
	for _, l := range r.legs() {
		l.postAll()
		activity += l.posted
	}
	moved := activity != r.seen
	r.seen = activity
	return moved
}

func (l *leg) postAll() {
	for l.post() {
		l.posted++
	}
}

func (l *leg) post() bool {
	var err error
	switch n, request := l.posted, &l.requests[l.posted%uint64(l.ring.Slots)]; {
	case l.ended:
		return false
	case l.question != nil && l.ring.Filled(n):
		if n > 0 && !l.question.Done() {
			return false
		}
		err = cmp.Or(l.channel.Receive(request, nil), l.channel.Send(l.question, nil, 0))
	case l.question == nil && l.outbound && l.ring.Filled(n):
		err = l.channel.Send(request, l.ring.Chunk(n), l.ring.Tag(n))
	case !l.outbound && l.ring.HasRoom(n):
		err = l.channel.Receive(request, l.ring.Slot(n))
	default:
		return false
	}
	l.ended = err != nil // whoever watches the channel reports it
	return !l.ended
}

// poll reads the channels on this thread while hot, and hands them back after.
func (r *relay) poll(hot bool) {
	for _, l := range r.legs() {
		if hot {
			l.channel.Poll()
		} else if r.polling {
			l.channel.Rest()
		}
	}
	r.polling = hot
}
