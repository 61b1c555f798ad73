package coll

import (
	"cmp"
	"context"
	"math/bits"
	"sync"
	"time"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/logging"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// route is the ring for sends to one peer, or for receives from it.
type route struct {
	neighbour
	gone error // guarded by health's mu
}

// routeGeometry lets a rank's routes pin 64 MiB each way, up to 1,025 ranks. It is part of the wire format.
func (pl place) routeGeometry() wire.Geometry {
	g := pl.Geometry
	for halvings := bits.Len(uint(max(pl.size-2, 0))) - 2; halvings > 0; halvings-- {
		if g.Slots > 8 || (g.SlotSize <= 16<<10 && g.Slots > 4) {
			g.Slots /= 2
		} else if g.SlotSize > 16<<10 {
			g.SlotSize /= 2
		}
	}
	return g
}

// Connect makes the routes that the transfers lack. That waits for each such
// peer to make its matching call, as it does in NCCL.
func (c *Communicator) Connect(transfers []Transfer) error {
	c.calling.Lock()
	defer c.calling.Unlock()
	if err := c.checkTransfers(transfers); err != nil {
		return err
	}
	return c.connect(transfers)
}

func (c *Communicator) connect(transfers []Transfer) error {
	if err := c.diagnose(); err != nil {
		return err
	}
	var making sync.WaitGroup
	for _, t := range transfers {
		if way := t.way(); t.Peer != c.rank && t.Bytes > 0 && c.routes[way] == nil {
			r := new(route)
			r.ring.Geometry = c.routeGeometry()
			c.mu.Lock()
			c.routes[way] = r
			c.mu.Unlock()
			making.Go(func() {
				if err := c.makeRoute(way, r); err != nil {
					_ = c.fail(c.own(blame(c.name(way.Peer()), err)))
				}
			})
		}
	}
	making.Wait()
	return c.diagnose()
}

// makeRoute puts the route to work at once, since its peer does not wait for the others.
func (c *Communicator) makeRoute(way gpu.Way, r *route) (err error) {
	late := time.AfterFunc(c.timeout, func() {
		logging.Log.Warn("still waiting for a peer's first send or receive", "rank", c.rank, "peer", c.name(way.Peer()), "sending", way.Sends())
	})
	defer late.Stop()
	var channel *link.Channel
	if way.Sends() {
		channel, err = c.visit(c.alive, way.Peer(), wire.TagRoute, wire.Visit{})
	} else {
		var v visitor
		v, err = c.await(c.alive, way.Peer(), wire.TagRoute)
		channel = v.channel
	}
	if err != nil {
		return err
	}
	c.mu.Lock()
	r.channel = channel
	c.mu.Unlock()
	e := c.edge(&r.neighbour, way.Peer(), way.Sends())
	// What follows has time limits, so first wait for the peer's call.
	if _, failed, err := e.agree(c.alive, nil, nil); failed != nil || err != nil {
		return cmp.Or(failed, err)
	}
	if err = e.makeRing(c.alive); err != nil {
		channel.Abort(cmp.Or(context.Cause(c.alive), c.own(err)))
		return err
	}
	c.relay.add(r.neighbour, way.Sends())
	go c.watchRoute(way, r)
	return nil
}

// watchRoute runs until the route's channel ends.
func (c *Communicator) watchRoute(way gpu.Way, r *route) {
	c.watch(r.channel, way.Peer(), &r.gone)
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.left {
		r.ring.Cut(way.Sends())
	}
}
