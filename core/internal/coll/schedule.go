package coll

import (
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// minPiece keeps the cost of each chunk small beside its bytes. Like all of
// this file it is part of the wire format, since ranks must cut alike.
const minPiece = 64 << 10

// place is a rank's place in the ring, from which it makes its plans.
type place struct {
	rank, size int
	wire.Geometry
}

// phase is a run of like steps.
type phase struct {
	steps int
	does  uint32
}

// allReduce is a reduce-scatter and then an all-gather, so each element is
// finalised on one rank and every rank gets the same bits.
func (pl place) allReduce(src, dst, count uint64, t wire.Type, op wire.Op) gpu.Plan {
	total := count * t.Size()
	p := gpu.Plan{
		Src: src, Dst: dst, SrcLen: total, DstLen: total, Total: total,
		Segment: roundUp(divideUp(total, uint64(pl.size)), 16), Segments: uint32(pl.size), First: uint32(pl.rank),
		Signature: wire.ReduceSignature(wire.AllReduce, count, t, op, 0),
	}
	if pl.reduces(&p, t, op); pl.size == 2 && total > 0 && total <= maxRoundTrip {
		pl.roundTrip(&p)
		return p
	}
	pl.lay(&p,
		phase{1, gpu.Load | gpu.Give},
		phase{pl.size - 2, gpu.Take | gpu.Load | gpu.Give},
		phase{1, gpu.Take | gpu.Load | gpu.Finish | gpu.Store | gpu.Give},
		phase{pl.size - 2, gpu.Take | gpu.Store | gpu.Give},
		phase{1, gpu.Take | gpu.Store})
	return p
}

// maxRoundTrip bytes cost less than a further chunk between two ranks.
const maxRoundTrip = 1 << 10

// roundTrip has rank 1 finalise everything, which spares rank 0 a chunk and the wait for its
// acknowledgement. Rank 1 still starts with an empty one, or ranks that disagree might both only wait.
func (pl place) roundTrip(p *gpu.Plan) {
	if p.Segment = roundUp(p.Total, 16); pl.rank == 0 {
		pl.lay(p, phase{1, gpu.Load | gpu.Give}, phase{1, gpu.Take}, phase{1, gpu.Take | gpu.Store})
	} else {
		pl.lay(p, phase{1, gpu.Give}, phase{1, gpu.Take | gpu.Load | gpu.Finish | gpu.Store | gpu.Give})
	}
}

func (pl place) reduces(p *gpu.Plan, t wire.Type, op wire.Op) {
	if pl.size == 1 && op != wire.PreMulSum {
		op = wire.Sum // which leaves every bit as it is
	}
	p.SetReduction(t, op, pl.size)
}

// reduceScatter starts each segment just after the rank that keeps it.
func (pl place) reduceScatter(src, dst, count uint64, t wire.Type, op wire.Op) gpu.Plan {
	bytes := count * t.Size()
	total := uint64(pl.size) * bytes
	p := gpu.Plan{
		Src: src, Dst: dst, SrcLen: total, DstStart: uint64(pl.rank) * bytes, DstLen: bytes, Total: total,
		Segment: bytes, Segments: uint32(pl.size), First: uint32(pl.prev()),
		Signature: wire.ReduceSignature(wire.ReduceScatter, count, t, op, 0),
	}
	pl.reduces(&p, t, op)
	pl.lay(&p,
		phase{1, gpu.Load | gpu.Give},
		phase{pl.size - 2, gpu.Take | gpu.Load | gpu.Give},
		phase{1, gpu.Take | gpu.Load | gpu.Finish | gpu.Store})
	return p
}

// reduce is a chain that ends at the root.
func (pl place) reduce(src, dst, count uint64, t wire.Type, op wire.Op, root int) gpu.Plan {
	bytes := count * t.Size()
	p := gpu.Plan{Src: src, SrcLen: bytes, Total: bytes, Segment: bytes, Segments: 1, Signature: wire.ReduceSignature(wire.Reduce, count, t, op, root)}
	pl.reduces(&p, t, op)
	does := uint32(gpu.Load | gpu.Give)
	if pl.rank == root {
		p.Dst, p.DstLen, does = dst, bytes, gpu.Load|gpu.Finish|gpu.Store
	}
	if pl.prev() != root {
		does |= gpu.Take
	}
	pl.chain(&p, does, (root+1)%pl.size)
	return p
}

func (pl place) allGather(src, dst, count uint64, t wire.Type) gpu.Plan {
	bytes := count * t.Size()
	p := gpu.Plan{
		Src: src, Dst: dst, SrcStart: uint64(pl.rank) * bytes, SrcLen: bytes, DstLen: uint64(pl.size) * bytes, Total: uint64(pl.size) * bytes,
		Segment: bytes, Segments: uint32(pl.size), First: uint32(pl.rank),
		Signature: wire.CopySignature(wire.AllGather, count, t, 0),
	}
	pl.lay(&p,
		phase{1, gpu.Load | gpu.Give | storeUnless(src == dst+p.SrcStart)},
		phase{pl.size - 2, gpu.Take | gpu.Store | gpu.Give},
		phase{1, gpu.Take | gpu.Store})
	return p
}

func (pl place) broadcast(src, dst, count uint64, t wire.Type, root int) gpu.Plan {
	bytes := count * t.Size()
	p := gpu.Plan{
		Dst: dst, DstLen: bytes, Total: bytes, Segment: bytes, Segments: 1,
		Signature: wire.CopySignature(wire.Broadcast, count, t, root),
	}
	does := uint32(gpu.Take | gpu.Store)
	if pl.rank == root {
		p.Src, p.SrcLen = src, bytes
		does = gpu.Load | storeUnless(src == dst || dst == 0)
	}
	if pl.next() != root {
		does |= gpu.Give
	}
	pl.chain(&p, does, root)
	return p
}

// chain lays a plan whose data starts at one rank and ends before it. The others would wait before they gave anything, and so begin with a notice.
func (pl place) chain(p *gpu.Plan, does uint32, first int) {
	switch pl.lay(p, phase{1, does}); {
	case pl.size == 1 || p.Total == 0:
	case pl.rank == first:
		p.Notices = gpu.OweNotice
	case pl.prev() == first:
		p.Notices = gpu.GiveNotice
	default:
		p.Notices = gpu.GiveNotice | gpu.TakeNotice
	}
	if p.Total > 0 && p.Gives == 0 { // the first rank has done its part, and can do without the notice
		p.Hasty = 1
	}
}

// notice turns a plan into one that only compares signatures. It keeps the buffers, so that the queue checks them.
func notice(p gpu.Plan) gpu.Plan {
	p.Total, p.Segment, p.Hasty = 0, 0, 1
	p.Items, p.Rounds, p.Width, p.Takes, p.Gives, p.Notices = 0, 1, 1, 0, 0, gpu.GiveNotice|gpu.TakeNotice
	return p
}

func storeUnless(inPlace bool) uint32 {
	if inPlace {
		return 0
	}
	return gpu.Store
}

// lay fills in the steps and cuts the segments into pieces.
func (pl place) lay(p *gpu.Plan, phases ...phase) {
	if p.Total == 0 { // it has no buffers and waits for nobody, but the others must have made it too
		if *p = (gpu.Plan{Signature: p.Signature, Rounds: 1, Width: 1}); pl.size > 1 {
			p.Notices = gpu.GiveNotice | gpu.OweNotice
		}
		return
	}
	if pl.size == 1 {
		phases = []phase{{1, gpu.Load | storeUnless(p.Dst == 0)}}
	}
	for i, ph := range phases {
		steps := uint32(ph.steps)
		p.Steps += steps
		p.Until[i], p.Does[i] = p.Steps, ph.does
		if ph.does&gpu.Take != 0 {
			p.Takes += steps
		}
		if ph.does&gpu.Give != 0 {
			p.Gives += steps
		}
	}
	// A round fills half the ring, so one step can drain while the next fills.
	width := uint64(pl.Slots / 2)
	pieces := max(divideUp(p.Segment, uint64(pl.SlotSize)), min(p.Segment/minPiece, width))
	rounds := divideUp(pieces, width)
	width = divideUp(pieces, rounds)
	p.Piece = roundUp(divideUp(p.Segment, rounds*width), wire.ChunkAlign)
	p.Rounds, p.Width = uint32(rounds), uint32(width)
	p.Items = p.Rounds * p.Steps * p.Width
}

func (pl place) next() int { return (pl.rank + 1) % pl.size }
func (pl place) prev() int { return (pl.rank + pl.size - 1) % pl.size }

func divideUp(a, b uint64) uint64 { return (a + b - 1) / b }
func roundUp(a, b uint64) uint64  { return divideUp(a, b) * b }
