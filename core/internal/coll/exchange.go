package coll

import (
	"cmp"
	"slices"

	"github.com/hetlink/hetlink/core/internal/fault"
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// Transfer is a send or a receive. One of no bytes does nothing, and needs no match.
type Transfer struct {
	Peer           int
	Sends          bool
	Address, Bytes uint64
}

func (t Transfer) path() path { return path{userPlane, t.Peer, t.Sends} }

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

// move is a leg, and when it is due. Its other end has the same turn, so
// launches that take moves in that order cannot wait in a circle.
type move struct {
	gpu.Leg
	turn uint64
}

// sorter holds what sorting a group's transfers needs, from one call to the next.
type sorter struct {
	moves  []move
	parts  []Part
	counts map[gpu.Way]uint64
}

// sort gives the library the transfers with its other ranks. Of the rest, a turn
// is the nth send to the rank so far ahead, and the nth receive from the rank as far behind.
func (s *sorter) sort(pl place, mates []int, transfers []Transfer) error {
	s.moves, s.parts = s.moves[:0], s.parts[:0]
	clear(s.counts)
	for _, t := range transfers {
		if t.Bytes == 0 {
			continue
		}
		leg, part := gpu.Leg{Size: t.Bytes, Way: t.path().way(pl.size)}, Part{Bytes: t.Bytes}
		distance := (pl.rank - t.Peer + pl.size) % pl.size
		if t.Sends {
			leg.Src, part.Send, part.Verb, distance = t.Address, t.Address, Send, (pl.size-distance)%pl.size
		} else {
			leg.Dst, part.Receive, part.Verb = t.Address, t.Address, Receive
		}
		var inside bool
		if part.Peer, inside = slices.BinarySearch(mates, t.Peer); inside && distance > 0 {
			s.parts = append(s.parts, part)
			continue
		}
		s.moves = append(s.moves, move{leg, s.counts[leg.Way]<<32 | uint64(distance)})
		s.counts[leg.Way]++
	}
	slices.SortFunc(s.moves, func(a, b move) int { return cmp.Or(cmp.Compare(a.turn, b.turn), cmp.Compare(a.Way, b.Way)) })
	return s.pairCopies(pl.rank)
}

// pairCopies makes one leg of a send to this rank itself and its receive.
func (s *sorter) pairCopies(rank int) error {
	kept := s.moves[:0]
	for i := 0; i < len(s.moves); i++ {
		m := s.moves[i]
		if m.Way.Peer() == rank {
			if i++; i == len(s.moves) || s.moves[i].turn != m.turn || s.moves[i].Size != m.Size {
				return fault.Usage.Errorf("a send to this rank itself needs a receive of the same size in its group, and a receive such a send")
			}
			m.Dst = s.moves[i].Dst
		}
		if m.Src != m.Dst {
			kept = append(kept, m)
		}
	}
	s.moves = kept
	return nil
}

// pack puts as many moves in an exchange as fit without parting a turn's two, and returns the rest.
func pack(x *gpu.Exchange, g wire.Geometry, moves []move) []move {
	count := min(len(moves), gpu.MaxLegs)
	if count < len(moves) && moves[count].turn == moves[count-1].turn {
		count--
	}
	x.Count, x.Slots, x.SlotSize = uint32(count), g.Slots, g.SlotSize
	for i, m := range moves[:count] {
		m.Piece = uint32(min(max(roundUp(divideUp(m.Size, uint64(g.Slots/2)), wire.ChunkAlign), minPiece), uint64(g.SlotSize)))
		for _, earlier := range x.Legs[:i] {
			if earlier.Way == m.Way {
				m.First += uint32(earlier.Chunks())
			}
		}
		x.Legs[i] = m.Leg
	}
	return moves[count:]
}

// Connect makes the routes that the transfers lack. That waits for each such
// peer to make its matching call, as it does in NCCL.
func (c *Communicator) Connect(transfers []Transfer) error {
	c.calling.Lock()
	defer c.calling.Unlock()
	c.begin(metrics.Exchange, 0)
	defer c.end()
	return c.prepare(transfers)
}

func (c *Communicator) prepare(transfers []Transfer) error {
	var mates []int
	if c.script.archipelago != nil {
		mates = c.script.mates()
	}
	if err := c.checkTransfers(transfers); err != nil {
		return err
	}
	if err := c.sorter.sort(c.place, mates, transfers); err != nil {
		return err
	}
	var lacking []path
	for _, m := range c.sorter.moves {
		if m.Way.Peer() != c.rank && c.routes[m.Way] == nil {
			if lacking = append(lacking, path{userPlane, m.Way.Peer(), m.Way.Sends()}); m.Way == c.fromPrev() && m.turn>>32 == 0 {
				c.awaited = wire.CopySignature(wire.Transfer, m.Size, 0)
			}
		}
	}
	return c.connect(lacking)
}

func (pl place) fromPrev() gpu.Way { return gpu.WayOf(pl.prev(), false) }

// Exchange runs transfers together, ordered with every one of the streams.
func (c *Communicator) Exchange(transfers []Transfer, streams []uintptr) error {
	c.calling.Lock()
	defer c.calling.Unlock()
	c.begin(metrics.Exchange, 0)
	defer c.end()
	if c.streamless != nil {
		return c.exchangeStreamless(transfers)
	}
	return c.exchangeOn(gpu.Stream{Handle: streams[0]}, streams[1:], transfers)
}

func (c *Communicator) exchangeOn(first gpu.Stream, others []uintptr, transfers []Transfer) error {
	s := &c.sorter
	if err := c.prepare(transfers); err != nil || len(s.moves)+len(s.parts) == 0 {
		return err
	}
	c.exchange = gpu.Exchange{Signature: wire.CopySignature(wire.Transfer, 0, 0), Sized: 1, FromPrev: c.fromPrev()}
	c.needsEveryRank = false
	p := c.perform(first)
	// Launches follow each other whatever their streams, so empty ones tie the other streams in.
	tie := func() {
		for _, stream := range others {
			p.joinOn(gpu.Stream{Handle: stream})
		}
	}
	if tie(); len(s.parts) == 0 {
		p.across(userPlane, s.moves, gpu.NoFork)
	} else {
		p.check(s.parts)
		p.join()
		p.across(userPlane, s.moves, gpu.ForkForProgress)
		p.inside(s.parts)
		p.join()
	}
	tie()
	return p.outcome()
}

func (c *Communicator) launchExchange(stream gpu.Stream) error {
	x := &c.exchange
	for i := range x.Legs[:x.Count] {
		l := &x.Legs[i]
		if r := c.routes[l.Way]; r != nil {
			l.Ring, l.Data, l.Route = r.ring.Address, r.ring.Data, uint8(r.kind())
		}
	}
	if err := c.admitExchange(); err != nil {
		return err
	}
	before := c.launched.Load()
	c.enterDues(false) // first, because a host rank stays in the launch
	err := c.launch(&x.Serial, func() error { return c.queue.Exchange(x, stream) })
	if c.launched.Load() == before {
		c.enterDues(true)
	}
	return err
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
