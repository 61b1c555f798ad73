package coll

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/logging"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/awake"
)

// route is the ring for sends to one peer, or for receives from it.
type route struct {
	neighbour
	gone   error  // guarded by health's mu
	stands bool   // likewise
	due    uint64 // chunks that have been launched, outside graphs; under the journal's mu

	receipts atomic.Uint64 // that this rank has given on it
}

// plane is a use for routes. Each has its own, so that a send may wait in its ring while a collective passes.
type plane int

const (
	userPlane plane = iota
	slicePlane
	treePlane
	vouchPlane
	receiptPlane // its sends are questions, and its receives have no ring
	planes       // their number
)

var planeTags = [planes]uint64{wire.TagRoute, wire.TagSlices, wire.TagTree, wire.TagVouch, wire.TagReceipt}

// path names a route.
type path struct {
	plane plane
	peer  int
	sends bool
}

func (p path) way(ranks int) gpu.Way { return gpu.WayOf(int(p.plane)*ranks+p.peer, p.sends) }

func (c *Communicator) connect(paths []path) error {
	if err := c.diagnose(); err != nil || len(paths) == 0 {
		return err
	}
	var making sync.WaitGroup
	for _, p := range paths {
		if way := p.way(c.size); c.routes[way] == nil {
			r := new(route)
			if r.ring.Geometry, r.asks = c.geometryOf(p.plane), p.plane == receiptPlane; c.script.isMate(p.peer) {
				r.ring.SlotSize = noticeSlot
			}
			c.mu.Lock()
			c.routes[way] = r
			c.mu.Unlock()
			making.Go(func() {
				if err := c.makeRoute(p, r); err != nil {
					_ = c.fail(c.own(blame(c.name(p.peer), err)))
				}
			})
		}
	}
	making.Wait()
	return c.diagnose()
}

// makeRoute puts the route to work at once, since its peer does not wait for the others.
func (c *Communicator) makeRoute(p path, r *route) (err error) {
	defer awake.AfterFunc(c.timeout, func() {
		logging.Log.Warn("still waiting for a peer's first send or receive", "rank", c.rank, "peer", c.name(p.peer), "sending", p.sends)
	})()
	var channel *link.Channel
	if p.sends {
		channel, err = c.visit(c.alive, p.peer, planeTags[p.plane], wire.Visit{})
	} else {
		channel, err = c.awaitRoute(p)
	}
	if err != nil {
		return err
	}
	c.mu.Lock()
	r.channel = channel
	c.mu.Unlock()
	e := c.edge(&r.neighbour, p.peer, p.sends)
	// What follows has time limits, so first wait for the peer's call.
	if _, failed, err := e.agree(c.alive, nil, nil); failed != nil || err != nil {
		return cmp.Or(failed, err)
	}
	if r.asks && !p.sends {
		go c.giveReceipts(p.peer, r)
		return nil
	}
	if err = e.makeRing(c.alive); err != nil {
		channel.Abort(cmp.Or(context.Cause(c.alive), c.own(err)))
		return err
	}
	c.mu.Lock()
	r.stands = true
	c.mu.Unlock()
	if !c.script.isMate(p.peer) {
		c.journal.addPeer(&r.neighbour)
	}
	c.relay.add(r.neighbour, p.sends)
	go c.watchRoute(p, r)
	return nil
}

// awaitRoute looks out for a previous rank that has made a collective in place of its first send, as the queue does for later ones.
func (c *Communicator) awaitRoute(p path) (*link.Channel, error) {
	if p.way(c.size) == c.fromPrev() {
		var looking sync.WaitGroup
		ctx, stop := context.WithCancel(c.alive)
		defer looking.Wait()
		defer stop()
		looking.Go(func() {
			for c.diagnose() == nil {
				select {
				case <-ctx.Done():
					return
				case <-time.After(punctual):
				}
				if !c.pending() && !c.queue.Replayable() && c.queue.Idle() {
					c.status.Awaited.Store(uint64(c.awaited))
					for n := range c.from.ring.Unconsumed {
						if tag := c.from.ring.Tag(n); c.status.Owed[n%gpu.MaxOwed].Chunk.Load() != n+1 && wire.Signature(tag).Needs(c.prev(), c.rank) {
							c.status.Instead.Store(tag)
						}
					}
				}
			}
		})
	}
	v, err := c.await(c.alive, p.peer, planeTags[p.plane])
	return v.channel, err
}

// watchRoute runs until the route's channel ends.
func (c *Communicator) watchRoute(p path, r *route) {
	if <-r.channel.Done(); errors.Is(r.channel.Err(), link.ErrClosed) { // by this rank, which is leaving
		return
	}
	c.watch(r.channel, p.peer, &r.gone)
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.left:
	case !r.asks:
		r.ring.Cut(p.sends)
	case errors.Is(r.channel.Err(), link.ErrPeerClosed): // only a goodbye stands for the receipts
		r.ring.FreeForGood()
	}
}
