package tagged

import (
	"context"
	"slices"
	"time"

	"github.com/hetlink/hetlink/core/endpoint"
	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/fault"
)

// queues are what has yet to match under one tag, oldest first.
type queues struct {
	posted  []Message
	arrived []*offer
}

// offer is a peer's send.
type offer struct {
	endpoint.Ticket
	peer int
	end  *endpoint.Endpoint

	overdue *time.Timer
	matched bool
	early   *early
}

func (m Message) takes(o *offer) bool { return m.Peer == o.peer || m.Peer == Any }

// edit keeps only the tags that have something waiting. The caller holds mu.
func (t *Table) edit(tag uint64, f func(*queues)) {
	if t.byTag[tag] == nil {
		t.byTag[tag] = new(queues)
	}
	q := t.byTag[tag]
	if f(q); len(q.posted)+len(q.arrived) == 0 {
		delete(t.byTag, tag)
	}
}

// Receive returns at once. It takes the peer's oldest send with the tag, which may be shorter than the buffer.
func (t *Table) Receive(m Message) (err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if err := t.refusal(m.Peer, Any); err != nil {
		return err
	}
	if m.Peer != Any {
		t.listenTo(m.Peer)
	}
	for peer := 0; m.Peer == Any && peer < len(t.peers.Members); peer++ {
		t.listenTo(peer)
	}
	t.edit(m.Tag, func(q *queues) {
		if i := slices.IndexFunc(q.arrived, m.takes); i >= 0 {
			t.take(m, q.arrived[i])
			q.arrived = slices.Delete(q.arrived, i, i+1)
		} else if err = t.silence(m); err == nil {
			q.posted = append(q.posted, m)
		}
	})
	return err
}

// silence returns why no rank that could send the message ever will. The caller holds mu.
func (t *Table) silence(m Message) (cause error) {
	if m.Peer != Any {
		return t.sources[m.Peer]
	}
	for peer, gone := range t.sources {
		if peer != t.rank {
			if cause = gone; gone == nil {
				break
			}
		}
	}
	return cause
}

// listenTo is for a caller that holds mu. Waiting for the peer's endpoint also shows if the peer goes before it sends.
func (t *Table) listenTo(peer int) {
	if _, listening := t.sources[peer]; listening {
		return
	}
	t.sources[peer] = nil
	t.running.Go(func() {
		v, err := t.peers.Await(t.receiving, peer, wire.TagMessages)
		if err == nil {
			end := endpoint.Over(t.peers.Node, v.Channel, true)
			t.endWith(t.receiving, end)
			err = t.hear(peer, end)
		}
		t.mu.Lock()
		defer t.mu.Unlock()
		t.sources[peer] = t.blame(t.receiving, peer, err)
		for tag := range t.byTag {
			t.edit(tag, func(q *queues) {
				gap := false // after which no message may take an earlier one's place
				q.arrived = slices.DeleteFunc(q.arrived, func(o *offer) bool {
					gap = gap || (o.peer == peer && o.early == nil)
					return gap && o.peer == peer
				})
			})
		}
		t.failReceives(t.silence)
	})
}

// hear matches a peer's sends as they come, and returns why there are no more.
func (t *Table) hear(peer int, end *endpoint.Endpoint) error {
	var request link.Request
	for room := make([]byte, wire.TicketSize); ; {
		tag, raw, err := end.Messages().HearInto(context.Background(), &request, room)
		if err != nil {
			return err
		}
		o := &offer{peer: peer, end: end}
		if o.Ticket, err = wire.ParseTicket(raw); err != nil {
			end.Fail(err)
			return err
		}
		t.mu.Lock()
		t.edit(tag, func(q *queues) {
			if i := slices.IndexFunc(q.posted, func(m Message) bool { return m.takes(o) }); i >= 0 {
				t.take(q.posted[i], o)
				q.posted = slices.Delete(q.posted, i, i+1)
			} else {
				q.arrived = append(q.arrived, o)
				t.keepLater(o)
			}
		})
		t.mu.Unlock()
	}
}

// take is for a caller that holds mu.
func (t *Table) take(m Message, o *offer) {
	if o.matched = true; o.early != nil {
		t.kept[o.peer] -= o.room()
	} else if o.overdue != nil {
		o.overdue.Stop()
	}
	if o.Size > m.Size {
		err := fault.Usage.Errorf("%s sends %d bytes with tag %d, but %s receives %d", t.peers.Name(o.peer), o.Size, m.Tag, t.peers.Name(t.rank), m.Size)
		o.end.Fail(err)
		m.Done(o.peer, 0, err)
		return
	}
	m.Size = o.Size
	done := func(err error) { m.Done(o.peer, o.Size, t.blame(t.sending, o.peer, err)) }
	if o.early != nil {
		t.handOver(o, m.Buffer, done)
	} else {
		t.fetch(o, m.Buffer, done)
	}
}

// fetch is for a caller that holds mu.
func (t *Table) fetch(o *offer, to endpoint.Buffer, done func(error)) {
	r := new(endpoint.Request)
	end := func(err error) {
		done(err)
		t.takes.Done()
	}
	endpoint.OnDone(r, func() { end(r.Err()) })
	t.takes.Add(1)
	if err := o.end.Take(r, to, o.Ticket); err != nil {
		end(err)
	}
}

// failReceives ends those without a match for which there is a cause. The caller holds mu.
func (t *Table) failReceives(cause func(Message) error) {
	for tag := range t.byTag {
		t.edit(tag, func(q *queues) {
			q.posted = slices.DeleteFunc(q.posted, func(m Message) bool {
				err := cause(m)
				if err != nil {
					m.Done(m.Peer, 0, err)
				}
				return err != nil
			})
		})
	}
}
