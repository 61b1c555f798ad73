package coll

import (
	"cmp"
	"slices"

	"github.com/hetlink/hetlink/core/internal/fault"
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// Transfer is a send or a receive. One of no bytes does nothing, and needs no match.
type Transfer struct {
	Peer           int
	Sends          bool
	Address, Bytes uint64
}

func (t Transfer) way() gpu.Way { return gpu.WayOf(t.Peer, t.Sends) }

func (c *Communicator) checkTransfers(transfers []Transfer) error {
	for _, t := range transfers {
		switch {
		case t.Peer < 0 || t.Peer >= c.size:
			return fault.Argument.Errorf("peer %d is not one of the ranks 0 to %d", t.Peer, c.size-1)
		case t.Bytes > wire.MaxBytes:
			return fault.Argument.Errorf("%d bytes are too many: a buffer must be under 1 TiB", t.Bytes)
		case t.Bytes > 0 && t.Address == 0:
			return fault.Argument.Errorf("the buffer for peer %d is NULL", t.Peer)
		}
	}
	return nil
}

// turn is the nth send to the rank so far ahead, and the nth receive from the rank as far behind.
type turn struct {
	n, distance int
	legs        []gpu.Leg
}

// turns orders transfers alike on every rank: a send and its receive are in
// the same turn. So launches that each take whole turns cannot wait in a circle.
func (pl place) turns(transfers []Transfer) ([]*turn, error) {
	var ordered []*turn
	g, counts, index := pl.routeGeometry(), map[gpu.Way]int{}, map[[2]int]*turn{}
	for _, t := range transfers {
		if t.Bytes == 0 {
			continue
		}
		leg := gpu.Leg{Size: t.Bytes, Way: t.way(), Dst: t.Address}
		distance := (pl.rank - t.Peer + pl.size) % pl.size
		if t.Sends {
			leg.Src, leg.Dst, distance = t.Address, 0, (pl.size-distance)%pl.size
		}
		leg.Piece = uint32(min(max(roundUp(divideUp(t.Bytes, uint64(g.Slots/2)), wire.ChunkAlign), minPiece), uint64(g.SlotSize)))
		key := [2]int{counts[leg.Way], distance}
		if counts[leg.Way]++; index[key] == nil {
			index[key] = &turn{n: key[0], distance: distance}
			ordered = append(ordered, index[key])
		}
		index[key].legs = append(index[key].legs, leg)
	}
	for _, t := range ordered {
		if t.distance > 0 {
			continue
		}
		if len(t.legs) != 2 || t.legs[0].Size != t.legs[1].Size {
			return nil, fault.Usage.Errorf("a send to this rank itself needs a receive of the same size in its group, and a receive such a send")
		}
		l := t.legs[0]
		if l.Src, l.Dst, t.legs = l.Src|t.legs[1].Src, l.Dst|t.legs[1].Dst, nil; l.Src != l.Dst {
			t.legs = []gpu.Leg{l}
		}
	}
	slices.SortFunc(ordered, func(a, b *turn) int { return cmp.Or(a.n-b.n, a.distance-b.distance) })
	return ordered, nil
}

// pack moves as many turns into an exchange as fit, and returns the rest.
func (pl place) pack(x *gpu.Exchange, turns []*turn) []*turn {
	g := pl.routeGeometry()
	*x = gpu.Exchange{Signature: wire.CopySignature(wire.Transfer, 0, 0), Slots: g.Slots, SlotSize: g.SlotSize}
	for ; len(turns) > 0 && int(x.Count)+len(turns[0].legs) <= gpu.MaxLegs; turns = turns[1:] {
		for _, leg := range turns[0].legs {
			for _, earlier := range x.Legs[:x.Count] {
				if earlier.Way == leg.Way {
					leg.First += uint32(earlier.Chunks())
				}
			}
			x.Legs[x.Count] = leg
			x.Count++
		}
	}
	return turns
}

// Exchange runs transfers together, ordered with every one of the streams.
func (c *Communicator) Exchange(transfers []Transfer, streams []uintptr) error {
	c.calling.Lock()
	defer c.calling.Unlock()
	if err := c.checkTransfers(transfers); err != nil {
		return err
	}
	turns, err := c.turns(transfers)
	if err == nil {
		err = c.connect(transfers)
	}
	if err != nil || len(turns) == 0 {
		return err
	}
	// Launches follow each other whatever their streams, so empty ones tie the other streams in.
	tie := func() (err error) {
		for _, stream := range streams[1:] {
			c.pack(&c.exchange, nil)
			err = cmp.Or(err, c.launchExchange(stream))
		}
		return err
	}
	if err := tie(); err != nil {
		return err
	}
	for first := true; len(turns) > 0; first = false {
		turns = c.pack(&c.exchange, turns)
		if err := c.launchExchange(streams[0]); err != nil && first {
			return err
		} else if err != nil {
			return c.fail(c.own(err)) // the peers have had part of the group
		}
	}
	return tie()
}

func (c *Communicator) launchExchange(stream uintptr) error {
	x := &c.exchange
	for i := range x.Legs[:x.Count] {
		if l := &x.Legs[i]; l.Way.Peer() != c.rank {
			r := c.routes[l.Way]
			l.Ring, l.Data, l.Route = r.ring.Address, r.ring.Data, r.kind()
		}
	}
	c.plan = gpu.Plan{} // it needs no rank but its peers
	if err := c.admitExchange(); err != nil {
		return err
	}
	return c.launch(&x.Serial, func() error { return c.queue.Exchange(x, gpu.Stream{Handle: stream}) })
}

// admitExchange refuses a send that nobody will take. A receive may find what a peer sent before it left.
func (c *Communicator) admitExchange() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.diagnoseLocked(); err != nil {
		return err
	}
	for _, l := range c.exchange.Legs[:c.exchange.Count] {
		if l.Ring != 0 && l.Way.Sends() && c.routes[l.Way].gone != nil {
			return c.failLocked(c.routes[l.Way].gone)
		}
	}
	return nil
}
