package coll

import (
	"context"
	"iter"
	"time"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/logging"
	"github.com/hetlink/hetlink/core/internal/spin"
	"github.com/hetlink/hetlink/internal/awake"
)

// An abort lets a library's queued work run on, with undefined data, and its other ranks take that for a
// result. A rank therefore stops its own queue and ends its channels before it aborts its library, and
// nobody uses what a library delivers until those who made it have since shown that they had not aborted:
//
//	a collective   the island's ranks meet in a barrier, before the last chunk leaves the island and at the end
//	a receive      the receiver asks for a receipt. The sender's host gives it, since its stream may be held up by others

// vouchRadix ranks meet in one round.
const vouchRadix = 8

// vouchers yields the routes of the barrier's round in which ranks meet those a multiple of stride away.
func (a *archipelago) vouchers(stride int) iter.Seq[path] {
	return func(yield func(path) bool) {
		mates := a.mates()
		for ahead := stride; ahead < min(vouchRadix*stride, len(mates)); ahead += stride {
			if !yield(path{vouchPlane, mates[(a.index+ahead)%len(mates)], true}) ||
				!yield(path{vouchPlane, mates[(a.index+len(mates)-ahead)%len(mates)], false}) {
				return
			}
		}
	}
}

func (p *performance) vouch() {
	c := p.c
	for stride := 1; stride < len(c.script.mates()); stride *= vouchRadix {
		c.sorter.receipts = c.sorter.receipts[:0]
		for route := range c.script.vouchers(stride) {
			c.sorter.receipts = append(c.sorter.receipts, noticeOn(route.way(c.size)))
		}
		p.across(vouchPlane, c.sorter.receipts, gpu.NoFork)
	}
}

// noticeOn returns a notice with a turn of its own.
func noticeOn(way gpu.Way) move { return move{Leg: gpu.Leg{Size: 1, Way: way}, turn: uint64(way)} }

// giveReceipts answers a rank that has received from this one through the library, until the channel ends.
func (c *Communicator) giveReceipts(peer int, r *route) {
	var question, answer link.Request
	for answer.Eager = true; ; r.receipts.Add(1) {
		_, _, err := r.channel.HearInto(context.Background(), &question, nil)
		if err == nil && c.failure() == nil && r.channel.Send(&answer, nil, 0) == nil && answer.Sleep(context.Background()) == nil {
			continue
		}
		<-r.channel.Done()
		break
	}
	// The library need not notice that its peer has gone.
	c.mu.Lock()
	defer c.mu.Unlock()
	if sent := c.routes[gpu.WayOf(peer, true)]; !c.left && c.pending() && r.receipts.Load() < c.journal.dueOn(sent) {
		_ = c.failLocked(blame(c.name(peer), r.channel.Err()))
	}
}

// awaitReceipts keeps a rank until its island has what it sent, which the library may still hold
// when the send has ended. It first says that it will ask for none, or two such ranks would wait for each other.
func (c *Communicator) awaitReceipts() {
	giving := map[int]*route{}
	for way, r := range c.routes {
		switch {
		case !r.asks || r.channel == nil:
		case way.Sends():
			_ = r.channel.Close(c.alive) // it has nothing to deliver
		default:
			giving[way.Peer()%c.size] = r
		}
	}
	var backoff spin.Backoff
	defer backoff.Reset()
	for mate, r := range giving {
		due := c.journal.dueOn(c.routes[gpu.WayOf(mate, true)])
		stop := awake.Remind(c.timeout, func(waited time.Duration) {
			logging.Log.Warn("still waiting for a peer to receive what was sent, before closing", "rank", c.rank, "peer", c.name(mate), "after", waited)
		})
		for r.receipts.Load() < due && r.channel.Err() == nil && c.diagnose() == nil {
			backoff.Pause()
		}
		stop()
	}
}
