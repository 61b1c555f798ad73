package coll

import (
	"cmp"

	"github.com/hetlink/hetlink/core/internal/fault"
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// Pattern is the collective that some transfers make up. The zero value is none.
type Pattern struct {
	Kind  wire.Collective // Gather, Scatter or AllToAll
	Count uint64
	Type  wire.Type
	Root  int
}

// Transfer is a send or a receive. One of no bytes does nothing, and needs no match.
type Transfer struct {
	Peer           int
	Sends          bool
	Address, Bytes uint64
}

func (t Transfer) path() path { return path{userPlane, t.Peer, t.Sends} }

// leg has no buffer if the transfer has no bytes.
func (t Transfer) leg() gpu.Leg {
	switch {
	case t.Bytes == 0:
		return gpu.Leg{}
	case t.Sends:
		return gpu.Leg{Src: t.Address, Size: t.Bytes}
	}
	return gpu.Leg{Dst: t.Address, Size: t.Bytes}
}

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

// Connect makes the routes that the transfers lack. That waits for each such
// peer to make its matching call, as it does in NCCL.
func (c *Communicator) Connect(transfers []Transfer) error {
	c.calling.Lock()
	defer c.calling.Unlock()
	c.begin(metrics.Exchange, 0)
	defer c.end()
	if err := c.arrange(transfers); err != nil {
		return err
	}
	return c.connect(c.lackingRoutes(0))
}

// arrange sorts the transfers, unless it refuses them.
func (c *Communicator) arrange(transfers []Transfer) error {
	if err := c.checkTransfers(transfers); err != nil {
		return err
	}
	return c.sorter.sort(c.place, c.script.archipelago, transfers)
}

// stageOverlaps readies the sorted transfers for their launch.
func (c *Communicator) stageOverlaps(pattern Pattern) error {
	aside, err := c.scratch.reserve(c.self.Device, c.sorter.untangle(pattern.Kind == wire.AllToAll))
	if err != nil {
		return fault.KindOf(err).Errorf("a receive overlaps a send, which must then go from a copy: %w", err)
	}
	c.sorter.copyAside(c.rank, aside)
	c.sorter.handOver(c.script.archipelago)
	return nil
}

// lackingRoutes returns those that the sorted transfers need.
func (c *Communicator) lackingRoutes(signature wire.Signature) (lacking []path) {
	for _, m := range c.sorter.moves {
		peer, sends := m.Way.Peer(), m.Way.Sends()
		if peer == c.rank || c.routes[m.Way] != nil {
			continue
		}
		if lacking = append(lacking, path{userPlane, peer, sends}); m.inside {
			lacking = append(lacking, path{receiptPlane, peer, !sends})
		}
		if m.Way == c.fromPrev() && m.turn>>32 == 0 {
			c.awaited = signature | wire.TransferSignature(m.Size)
		}
	}
	return lacking
}

func (pl place) fromPrev() gpu.Way { return gpu.WayOf(pl.prev(), false) }

// Exchange runs transfers together, ordered with every one of the streams.
func (c *Communicator) Exchange(pattern Pattern, transfers []Transfer, streams []uintptr) error {
	c.calling.Lock()
	defer c.calling.Unlock()
	c.begin(metrics.Exchange, 0)
	defer c.end()
	if c.streamless != nil {
		return c.exchangeStreamless(pattern, transfers)
	}
	return c.exchangeOn(gpu.Stream{Handle: streams[0]}, streams[1:], pattern, transfers)
}

// enterPattern tells the audit of a call before it waits for any peer, and returns the signature of its transfers.
func (c *Communicator) enterPattern(pattern Pattern, transfers []Transfer, stream gpu.Stream) (wire.Signature, error) {
	if pattern.Kind == wire.Transfer {
		c.audit.loseTrack(false)
		return 0, nil
	}
	// A call that is refused has no position, so its two buffers are checked first.
	var buffers [2]extent
	for _, t := range transfers {
		b := &buffers[t.path().way(c.size)%2]
		b.start, b.end = min(cmp.Or(b.start, t.Address), t.Address), max(b.end, t.Address+t.Bytes)
	}
	for i, b := range buffers {
		if capturing, err := c.queue.Check(Transfer{Sends: i == 0, Address: b.start, Bytes: b.end - b.start}.leg(), stream); err != nil {
			return 0, err
		} else if capturing {
			c.audit.loseTrack(true)
		}
	}
	signature := wire.CopySignature(pattern.Kind, pattern.Count, pattern.Type, pattern.Root)
	numbered := c.audit.number(signature)
	c.enterCall(signature, false)
	return numbered.Uncounted(), nil
}

func (c *Communicator) exchangeOn(first gpu.Stream, others []uintptr, pattern Pattern, transfers []Transfer) error {
	s := &c.sorter
	if err := c.arrange(transfers); err != nil {
		return err
	}
	if err := c.stageOverlaps(pattern); err != nil {
		return err
	}
	signature, err := c.enterPattern(pattern, transfers, first)
	if err != nil {
		return err
	}
	lacking := c.lackingRoutes(signature)
	// A bad buffer must neither wait for a peer nor reach the library, where it would end the job.
	for i := 0; i < len(transfers) && len(lacking)+len(s.parts) > 0; i++ {
		if _, err := c.queue.Check(transfers[i].leg(), first); err != nil {
			return err
		}
	}
	if err := c.connect(lacking); err != nil || len(s.moves) == 0 {
		return err
	}
	c.exchange = gpu.Exchange{Signature: signature, Sized: 1, FromPrev: c.fromPrev()}
	c.needsEveryRank = false
	p := c.perform(first)
	// Launches follow each other whatever their streams, so empty ones tie the other streams in.
	tie := func() {
		for _, stream := range others {
			p.joinOn(gpu.Stream{Handle: stream})
		}
	}
	tie()
	p.across(userPlane, s.copies, gpu.NoFork)
	if p.begun = false; len(s.parts) == 0 { // no peer has had any of that
		p.across(userPlane, s.moves, gpu.NoFork)
	} else {
		p.join()
		p.across(userPlane, s.moves, gpu.ForkForProgress)
		if p.inside(s.parts); len(s.receipts) == 0 {
			p.join()
		}
		p.across(receiptPlane, s.receipts, gpu.NoFork)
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
		if r := c.routes[l.Way]; l.Ring != 0 && l.Way.Sends() && r.gone != nil && !r.asks {
			return c.failLocked(r.gone)
		}
	}
	return nil
}
