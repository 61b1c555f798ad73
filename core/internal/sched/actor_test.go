package sched

import (
	"cmp"
	"slices"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/internal/span"
	"github.com/hetlink/hetlink/tests/reference"
)

// actor is a rank whose GPU runs one step at a time, on FIFOs that hold nothing except between neighbours in the ring,
// and for a send whose receive Follows it.
type actor struct {
	*Topology
	call               Collective
	t                  require.TestingT
	element            reference.Element
	op                 int
	scalar             uint64
	memory             map[uint64][]byte
	steps              []Step
	inbox              [][]byte            // chunks from the previous rank
	mail               map[work.Way][]byte // of such sends
	opened             bool                // the first step has given its notice
	item               uint32
	sent, kept         uint64         // bytes to other islands, and to its own, apart from the butterfly's
	sinceJoin          [2][][3]uint64 // from, to, 1 if written; by the library and by forks
	libraryWorkedAlong bool
}

func (a *actor) touch(side int, at, size, written uint64) {
	if at == 0 {
		return
	}
	for _, other := range a.sinceJoin[1-side] {
		a.libraryWorkedAlong = true
		require.False(a.t, written|other[2] != 0 && at < other[1] && other[0] < at+size, "the library and a fork race")
	}
	a.sinceJoin[side] = append(a.sinceJoin[side], [3]uint64{at, at + size, written})
}

// review checks what can be told from one rank's steps alone.
func (a *actor) review(paths []Path) {
	require.True(a.t, (a.steps[0].Ring.Rounds > 0 || a.steps[0].Transfers[work.FromPrev].Flags == work.OnRing) && a.steps[0].Signature == a.call.Signature, "nothing compares the ranks' calls")
	mates, launches, unvouched := uint64(len(a.Mates())), 0, false
	for i, step := range a.steps {
		if i == 0 || len(a.steps[i-1].Transfers) < work.MaxTransfers-1 { // or it only takes the rest
			launches++
		}
		if step.Parts == nil && step.Fork == work.NoFork {
			a.sinceJoin = [2][][3]uint64{}
		}
		for _, p := range step.Parts {
			unvouched = true
			if a.intel {
				before := a.steps[i-1].Transfers
				require.Equal(a.t, barrierPlane, a.pathOf(before[len(before)-1]).Plane, "oneCCL may wait for a late rank")
			}
			a.touch(0, p.Send, p.Bytes*cmp.Or(map[Verb]uint64{ReduceScatter: mates}[p.Verb], 1), 0)
			a.touch(0, p.Receive, p.Bytes*cmp.Or(map[Verb]uint64{AllGather: mates}[p.Verb], 1), 1)
		}
		if step.Ring.Rounds == 0 {
			a.reviewPhases(step.Transfers)
		}
		for _, x := range step.Transfers {
			p := a.pathOf(x)
			if unvouched = unvouched && p.Plane != barrierPlane; p.Plane != RingPlane && p.Peer != a.Rank {
				require.Contains(a.t, paths, p)
				require.Equal(a.t, a.GeometryOf(p.Plane), step.Geometry)
			}
			if step.Fork != work.NoFork {
				a.touch(1, x.Src, x.Size, 0)
				a.touch(1, x.Dst, x.Size, 1)
			}
		}
	}
	require.False(a.t, unvouched, "nobody vouches for the library's last work")
	require.LessOrEqual(a.t, launches, maxLaunches+16)
}

func (t *Topology) pathOf(x work.Transfer) Path {
	return Path{Plane(x.Way.Peer() / t.Size), x.Way.Peer() % t.Size, x.Way.Sends()}
}

// reviewPhases looks for transfers that run together although one writes what the other uses.
func (a *actor) reviewPhases(transfers []work.Transfer) {
	require.LessOrEqual(a.t, len(transfers), work.MaxTransfers)
	meet := func(at uint64, x work.Transfer, other uint64, y work.Transfer) bool {
		return at != 0 && other != 0 && span.Of(at, x.Bytes()).Overlaps(span.Of(other, y.Bytes()))
	}
	for i, x := range transfers {
		for k := i + 1; k < len(transfers) && transfers[k].Flags&work.Waits == 0; k++ {
			if y := transfers[k]; k == i+1 && y.Flags&work.Follows != 0 {
				require.Equal(a.t, [3]uint64{x.Src, x.Size, uint64(x.Piece)}, [3]uint64{y.Dst, y.Size, uint64(y.Piece)})
			} else {
				require.False(a.t, meet(x.Dst, x, y.Src, y) || meet(x.Src, x, y.Dst, y) || meet(x.Dst, x, y.Dst, y), "transfers %d and %d of a phase race", i, k)
			}
		}
	}
}

// turn runs as much of a Ring as it can.
func (a *actor) turn(next *actor) (moved bool) {
	if len(a.steps) == 0 || a.steps[0].Ring.Rounds == 0 {
		return false
	}
	r, src, dst := &a.steps[0].Ring, a.steps[0].Transfers[work.ToNext].Src, a.steps[0].Transfers[work.FromPrev].Dst
	if !a.opened && r.Notices&work.GiveNotice != 0 {
		next.inbox, moved = append(next.inbox, nil), true
	}
	if a.opened = true; r.Notices&(work.TakeNotice|work.OweNotice) != 0 {
		if len(a.inbox) == 0 {
			return moved
		}
		require.Empty(a.t, a.inbox[0])
		a.inbox, r.Notices = a.inbox[1:], 0
	}
	for ; a.item < r.Items; a.item, moved = a.item+1, true {
		var data []byte
		it := r.Item(a.item)
		if it.Does&take != 0 {
			if len(a.inbox) == 0 {
				return moved
			}
			data, a.inbox = a.inbox[0], a.inbox[1:]
		}
		if it.Does&load != 0 && it.Size > 0 {
			if own := a.load(src+it.Offset-r.SrcStart, it.Size, int(a.call.Op)); it.Does&take != 0 {
				a.add(data, own, it.Does&finish != 0)
			} else {
				data = own
			}
		}
		if it.Does&store != 0 && it.Size > 0 {
			copy(a.at(dst+it.Offset-r.DstStart, it.Size), data)
		}
		if it.Does&give != 0 {
			next.inbox = append(next.inbox, slices.Clone(data))
		}
	}
	a.steps, a.opened, a.item = a.steps[1:], false, 0
	return true
}

func (a *actor) at(address, size uint64) []byte {
	buffer, offset := a.memory[address>>40<<40], address%(1<<40)
	require.LessOrEqual(a.t, offset+size, uint64(len(buffer)), "%#x is out of bounds", address)
	return buffer[offset : offset+size]
}

// load returns a copy of the rank's elements, scaled if the operation does that.
func (a *actor) load(address, size uint64, op int) []byte {
	own, e := slices.Clone(a.at(address, size)), a.element
	for i := 0; (op == reference.PreMulSum || (op == reference.Avg && e.IsFloat())) && i < len(own)/e.Size; i++ {
		copy(own[i*e.Size:], e.Append(nil, e.Reduce(reference.Prod, e.At(own, i), a.scalar)))
	}
	return own
}

func (a *actor) add(total, part []byte, finishes bool) []byte {
	e := a.element
	require.Zero(a.t, len(total)%e.Size, "an element was split")
	for i := range len(total) / e.Size {
		op, parts := a.op, []uint64{e.At(total, i), e.At(part, i)}
		if op == reference.Avg && finishes && !e.IsFloat() {
			parts = append(parts, make([]uint64, a.Size-2)...)
		} else if op >= reference.Avg {
			op = reference.Sum
		}
		copy(total[i*e.Size:], e.Append(nil, e.Reduce(op, parts...)))
	}
	return total
}

// runInside needs the same group from all of an island's ranks.
func runInside(mates []*actor) bool {
	if slices.ContainsFunc(mates, func(a *actor) bool { return len(a.steps) == 0 || a.steps[0].Parts == nil }) {
		return false
	}
	for i, p := range mates[0].steps[0].Parts {
		part := func(m int) Part { return mates[m].steps[0].Parts[i] }
		for m, a := range mates {
			require.Len(a.t, a.steps[0].Parts, len(mates[0].steps[0].Parts))
			require.Equal(a.t, Part{Verb: p.Verb, Bytes: p.Bytes, Peer: p.Peer}, Part{Verb: part(m).Verb, Bytes: part(m).Bytes, Peer: part(m).Peer})
		}
		for root, owner := range mates {
			offset := uint64(root) * p.Bytes
			if p.Verb == AllReduce {
				if offset = 0; root > 0 {
					copy(owner.at(part(root).Receive, p.Bytes), mates[0].at(part(0).Receive, p.Bytes))
					continue
				}
			}
			if p.Verb == Reduce || p.Verb == Broadcast {
				if offset = 0; root != p.Peer {
					continue
				}
			}
			if p.Verb == Broadcast || p.Verb == AllGather {
				for m, a := range mates {
					copy(a.at(part(m).Receive+offset, p.Bytes), owner.at(part(root).Send, p.Bytes))
				}
				continue
			}
			total := mates[0].load(part(0).Send+offset, p.Bytes, owner.op)
			for m, a := range mates[1:] {
				a.add(total, a.load(part(m+1).Send+offset, p.Bytes, a.op), false)
			}
			copy(owner.at(part(root).Receive, p.Bytes), total)
		}
	}
	for _, a := range mates {
		a.steps = a.steps[1:]
	}
	return true
}

// running returns the transfers that may move: the ring's notices and those of the first phase that has not ended.
func (a *actor) running() []work.Transfer {
	if len(a.steps) == 0 || a.steps[0].Ring.Rounds > 0 {
		return nil
	}
	all := a.steps[0].Transfers
	for i := 1; i < len(all); i++ {
		if all[i].Flags&work.Waits != 0 && all[i-1].Flags&work.OnRing == 0 {
			return all[:i]
		}
	}
	return all
}

func (a *actor) firstOn(way work.Way) int {
	return slices.IndexFunc(a.running(), func(x work.Transfer) bool { return x.Way == way })
}

func (a *actor) receive(transfer int, data []byte) {
	x := a.running()[transfer]
	require.Len(a.t, data, int(x.Bytes()))
	if len(data) > 0 && x.Src != 0 {
		a.add(data, a.load(x.Src, x.Size, int(x.Op)), x.Flags&work.Finishes != 0)
	}
	copy(a.at(x.Dst, x.Bytes()), data)
	a.finish(transfer)
}

// exchange runs the first of a rank's running transfers that can end.
func (a *actor) exchange(all []*actor) bool {
	running := a.running()
	for i, x := range running {
		p := a.pathOf(x)
		peer, back := all[p.Peer], a.Way(Path{p.Plane, a.Rank, !p.Sends})
		data, mailed := a.mail[x.Way]
		switch k := peer.firstOn(back); {
		case a.firstOn(x.Way) != i || (!p.Sends && (!mailed || (x.Flags&work.Follows != 0 && a.firstOn(x.Way-1) >= 0))):
			continue
		case !p.Sends:
			delete(a.mail, x.Way)
			a.receive(i, data)
			return true
		case peer == a:
			copy(a.at(x.Dst, x.Size), a.load(x.Src, x.Size, int(x.Op)))
		case peer.mail[back] != nil:
			continue
		case k >= 0 && peer.running()[k].Flags&work.Follows == 0:
			peer.receive(k, a.load(x.Src, x.Bytes(), int(x.Op)))
		case i+1 < len(running) && running[i+1].Flags&work.Follows != 0, k >= 0:
			peer.mail[back] = a.load(x.Src, x.Size, int(x.Op))
		default:
			continue
		}
		if peer != a {
			a.count(p, x.Bytes())
		}
		a.finish(i)
		return true
	}
	return false
}

func (a *actor) count(p Path, bytes uint64) {
	require.False(a.t, a.IsShort(p) && bytes > 0, "a FIFO for notices has data")
	switch {
	case p.Plane == cubePlane || p.Plane == RingPlane:
	case a.IsMate(p.Peer):
		a.kept += bytes
	default:
		require.NotZero(a.t, bytes, "a notice has left its island")
		a.sent += bytes
	}
}

func (a *actor) finish(transfer int) {
	if a.steps[0].Transfers = slices.Delete(a.steps[0].Transfers, transfer, transfer+1); len(a.steps[0].Transfers) == 0 {
		a.steps = a.steps[1:]
	}
}
