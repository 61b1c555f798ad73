package sched

import (
	"time"

	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/span"
)

// butterfly is the algorithm for short and middling calls: one launch, with no library, and a phase for each dimension of the cube or two.
//
// An all-reduce halves its part in the first dimensions, trades all that is left in the others, and doubles the part again. The variant
// is the number of halvings. With none it is recursive doubling, and with all it sends the fewest bytes. With those inside a host,
// each byte leaves the host once in a dimension, and every NIC has its share. A reduce and a broadcast have a tree in place of the trades.
// An all-gather only doubles and a reduce-scatter only halves; their variant 1 goes by way of the mirror.
type butterfly struct {
	*Topology
	Collective
	out    *Schedule
	whole  span.Span // of the buffer
	corner int
	fresh  bool // nothing has been added to this rank's input
}

func init() {
	register(algorithm{name: "butterfly", offer: offerButterfly, paths: cubePaths, scratch: butterflyScratch,
		build: func(s *Schedule, t *Topology, c Collective, variant int) {
			s.addButterfly(t, c, span.Of(0, c.Total), variant)
		}})
}

// butterflyScratch is the longest reduce or reduce-scatter. Few ranks do as well in their ring with a longer one.
func butterflyScratch(t *Topology) uint64 {
	if t.dims == 0 {
		return 0
	}
	return min(uint64(t.Stride), uint64(t.corners())*512<<10)
}

func offerButterfly(t *Topology, c Collective) (best int, cost time.Duration) {
	if cost = never; t.dims == 0 || c.Total == 0 || (!c.delivers() && c.Total > butterflyScratch(t)) {
		return 0, never
	}
	for variant := range t.butterflyVariants(&c) {
		if took := t.butterflyTime(&c, variant); took < cost {
			best, cost = variant, took
		}
	}
	return best, cost
}

func (t *Topology) butterflyVariants(c *Collective) int {
	switch {
	case !c.blocks():
		return t.dims + 1
	case t.mirrors:
		return 2
	}
	return 1
}

func (t *Topology) butterflyTime(c *Collective, variant int) (took time.Duration) {
	// No phase overlaps the next, and the FIFOs hold less than the ring's.
	step := func(e edges, bytes uint64) time.Duration { return t.stepTime(e, bytes+bytes/4) }
	if t.folded > 0 && c.blocks() {
		took = step(t.toFirst, c.Total/uint64(t.Size)) + step(t.toFirst, c.Total)
	} else if t.folded > 0 {
		took = c.passes() * step(t.toFirst, c.Total)
	}
	if c.blocks() && variant > 0 {
		took += step(t.toMirror, c.Total>>t.dims)
	} else if c.rooted() { // its root waits for a notice, and so cannot run ahead as it does in the ring
		took += 2 * time.Duration(t.Near.Latency)
	}
	for dim, e := range t.along {
		switch {
		case c.blocks() && variant == 0:
			took += step(e, c.Total>>(t.dims-dim))
		case c.blocks():
			took += step(e, c.Total>>(dim+1))
		case dim < variant:
			took += 2 * step(e, c.Total>>(dim+1))
		case c.rooted():
			took += step(min(e, 1<<variant), c.Total>>variant)
		default:
			took += step(e, c.Total>>variant)
		}
	}
	return took
}

// addButterfly starts a schedule. It does the call for a part of its buffer, or for all of it if that has blocks.
func (s *Schedule) addButterfly(t *Topology, c Collective, whole span.Span, variant int) {
	b := butterfly{Topology: t, Collective: c, out: s, whole: whole, corner: t.cornerOf(t.Rank), fresh: true}
	if s.openExchange(t, &c, cubePlane); !c.reduces() && c.Src != 0 && c.Dst != 0 && !c.inPlace() && (c.rooted() || !b.isSecond()) {
		b.copy(b.within(c.SrcStart, c.SrcLen))
	}
	switch {
	case b.isSecond():
		b.follow()
	case c.Kind == wire.AllReduce:
		b.allReduce(variant)
	case c.Kind == wire.Reduce:
		b.reduce(variant)
	case c.Kind == wire.Broadcast:
		b.broadcast(variant)
	case c.Kind == wire.AllGather:
		b.allGather(variant > 0)
	default:
		b.reduceScatter(variant > 0)
	}
	b.endPhase()
}

func (b *butterfly) isSecond() bool { return b.rankAt(b.corner) != b.Rank }

// second returns the corner's other rank, if it has one.
func (b *butterfly) second() (rank int, exists bool) { return b.Rank + 1, b.corner < b.folded }

func (b *butterfly) neighbour(dim int) int { return b.rankAt(b.corner ^ 1<<dim) }

// follow is all that a corner's second rank does.
func (b *butterfly) follow() {
	first := b.Rank - 1
	if b.Src != 0 {
		b.send(first, b.within(b.SrcStart, b.SrcLen))
		b.endPhase()
	}
	if b.Dst != 0 && (b.Kind != wire.Broadcast || b.Root != b.Rank) {
		b.receive(first, b.within(b.DstStart, b.DstLen))
	}
}

func (b *butterfly) within(start, size uint64) span.Span {
	return span.Span{Start: max(b.whole.Start, start), End: start + size}
}

// halves returns the part that this corner keeps after so many halvings, and the one that it gives up in the last.
func (b *butterfly) halves(halvings int) (own, other span.Span) {
	own = b.whole
	for dim := range halvings {
		middle := own.Start + cut(own.Size(), vector, 1, 2)
		if own, other = (span.Span{Start: own.Start, End: middle}), (span.Span{Start: middle, End: own.End}); b.corner>>dim&1 != 0 {
			own, other = other, own
		}
	}
	return own, other
}

// halve starts a reduction, and returns the part that is left to this corner.
func (b *butterfly) halve(halvings int) span.Span {
	if second, exists := b.second(); exists {
		b.add(second, b.whole, false)
	}
	own := b.whole
	for dim := range halvings {
		var other span.Span
		own, other = b.halves(dim + 1)
		b.send(b.neighbour(dim), other)
		b.add(b.neighbour(dim), own, dim == b.dims-1)
	}
	return own
}

func (b *butterfly) allReduce(halvings int) {
	own := b.halve(halvings)
	if b.fresh && !b.addsAsItSends() {
		b.copy(own)
		b.endPhase()
		b.fresh = false
	}
	for dim := halvings; dim < b.dims; dim++ { // both ends compute the same sum
		b.send(b.neighbour(dim), own)
		b.add(b.neighbour(dim), own, dim == b.dims-1)
	}
	for dim := halvings - 1; dim >= 0; dim-- {
		own, other := b.halves(dim + 1)
		b.send(b.neighbour(dim), own)
		b.receive(b.neighbour(dim), other)
		b.endPhase()
	}
	if second, exists := b.second(); exists {
		b.send(second, b.whole)
	}
}

func (b *butterfly) reduce(halvings int) {
	own, away := b.halve(halvings), b.corner^b.cornerOf(b.Root)
	for dim := halvings; dim < b.dims; dim++ {
		if away>>dim&1 != 0 {
			b.send(b.neighbour(dim), own)
			return
		}
		b.add(b.neighbour(dim), own, dim == b.dims-1)
	}
	for dim := halvings - 1; dim >= 0; dim-- {
		own, other := b.halves(dim + 1)
		if away>>dim&1 != 0 {
			b.send(b.neighbour(dim), own)
			return
		}
		b.receive(b.neighbour(dim), other)
		b.endPhase()
	}
	if b.Root != b.Rank {
		b.send(b.Root, b.whole)
	}
}

// broadcast is reduce backwards.
func (b *butterfly) broadcast(halvings int) {
	away := b.corner ^ b.cornerOf(b.Root)
	pass := func(dim int, own, other span.Span) {
		if away>>dim&1 == 0 {
			b.send(b.neighbour(dim), other)
		} else {
			b.receive(b.neighbour(dim), own)
		}
		// Short sends may go together. A long one has the bus to itself, since most ranks wait for the first.
		if away>>dim&1 != 0 || other.Size() >= uint64(b.MinChunk) {
			b.endPhase()
		}
	}
	if away == 0 && b.Root != b.Rank {
		b.receive(b.Root, b.whole)
		b.endPhase()
	}
	for dim := range halvings {
		if own, other := b.halves(dim + 1); away>>(dim+1) == 0 {
			pass(dim, own, other)
		}
	}
	for dim := b.dims - 1; dim >= halvings; dim-- {
		if own, _ := b.halves(halvings); away&(1<<dim-1)>>halvings == 0 {
			pass(dim, own, own)
		}
	}
	for dim := halvings - 1; dim >= 0; dim-- { // those who have given out a half still have it
		own, other := b.halves(dim + 1)
		if away>>dim != 1 {
			b.send(b.neighbour(dim), own)
		}
		if away>>dim != 0 {
			b.receive(b.neighbour(dim), other)
			b.endPhase()
		}
	}
	if second, exists := b.second(); exists && second != b.Root {
		b.send(second, b.whole)
	}
}

// blocksAt returns those of the ranks on 2^level corners, among which is this one.
func (b *butterfly) blocksAt(corner, level int) span.Span {
	block, first := b.Total/uint64(b.Size), corner>>level<<level
	return span.Span{Start: uint64(b.rankAt(first)) * block, End: uint64(b.rankAt(first+1<<level)) * block}
}

// place returns the corner whose blocks this one starts from or ends with, and the dimension that joins groups of 2^level such.
func (b *butterfly) place(mirrored bool, level int) (corner, dim int) {
	if mirrored {
		return b.mirror(b.corner), b.dims - 1 - level
	}
	return b.corner, level
}

// swap trades blocks with another corner, unless that is this one.
func (b *butterfly) swap(corner int, given, taken span.Span) {
	if corner != b.corner {
		b.send(b.rankAt(corner), given)
		b.receive(b.rankAt(corner), taken)
		b.endPhase()
	}
}

func (b *butterfly) allGather(mirrored bool) {
	second, exists := b.second()
	if exists {
		b.receive(second, span.Of(b.SrcStart+b.SrcLen, b.SrcLen))
		b.endPhase()
	}
	place, _ := b.place(mirrored, 0)
	b.swap(place, b.blocksAt(b.corner, 0), b.blocksAt(place, 0))
	for level := range b.dims {
		_, dim := b.place(mirrored, level)
		b.swap(b.corner^1<<dim, b.blocksAt(place, level), b.blocksAt(place^1<<level, level))
	}
	if exists {
		b.send(second, b.whole)
	}
}

func (b *butterfly) reduceScatter(mirrored bool) {
	b.halve(0)
	place, _ := b.place(mirrored, 0)
	for level := b.dims - 1; level >= 0; level-- {
		_, dim := b.place(mirrored, level)
		b.send(b.neighbour(dim), b.blocksAt(place^1<<level, level))
		b.add(b.neighbour(dim), b.blocksAt(place, level), level == 0)
	}
	b.swap(place, b.blocksAt(place, 0), b.blocksAt(b.corner, 0))
	if second, exists := b.second(); exists {
		b.copy(span.Of(b.DstStart, b.DstLen))
		b.send(second, span.Of(b.DstStart+b.DstLen, b.DstLen))
	}
}
