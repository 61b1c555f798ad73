package coll

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/tests/reference"
)

const srcAt, dstAt, scratchAt = 1 << 40, 2 << 40, 3 << 40

// act is one launch, or one group of the library's.
type act struct {
	parts []Part
	legs  []gpu.Leg
}

// actor is a rank whose GPU runs one act at a time, on rings that hold nothing.
type actor struct {
	script
	t                  require.TestingT
	element            reference.Element
	op                 int
	scalar             uint64
	memory             map[uint64][]byte
	acts               []act
	sent               uint64
	launches           int
	vouched            int            // acts before the last barrier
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

func (a *actor) inside(parts []Part) {
	a.acts, a.launches = append(a.acts, act{parts: slices.Clone(parts)}), a.launches+1
	for _, p := range parts {
		n := uint64(len(a.mates()))
		a.touch(0, p.Send, p.Bytes*cmp.Or(map[Verb]uint64{ReduceScatter: n}[p.Verb], 1), 0)
		a.touch(0, p.Receive, p.Bytes*cmp.Or(map[Verb]uint64{AllGather: n}[p.Verb], 1), 1)
	}
}

func (a *actor) across(on plane, moves []move, fork gpu.Fork) {
	for a.launches++; len(moves) > 0; {
		x := new(gpu.Exchange)
		moves = pack(x, geometry, moves)
		a.acts = append(a.acts, act{legs: x.Legs[:x.Count]})
		for _, l := range x.Legs[:x.Count] {
			if l.Way.Peer() >= a.ranks {
				require.Contains(a.t, a.routes(), path{on, l.Way.Peer() % a.ranks, l.Way.Sends()})
			}
			if fork != gpu.NoFork {
				a.touch(1, l.Src, l.Size, 0)
				a.touch(1, l.Dst, l.Size, 1)
			}
		}
	}
}

func (a *actor) join() { a.sinceJoin, a.launches = [2][][3]uint64{}, a.launches+1 }

func (a *actor) vouch() {
	a.join()
	a.vouched = len(a.acts)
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
			parts = append(parts, make([]uint64, a.ranks-2)...)
		} else if op >= reference.Avg {
			op = reference.Sum
		}
		copy(total[i*e.Size:], e.Append(nil, e.Reduce(op, parts...)))
	}
	return total
}

// runInside needs the same group from all of an island's ranks.
func runInside(mates []*actor) bool {
	if slices.ContainsFunc(mates, func(a *actor) bool { return len(a.acts) == 0 || a.acts[0].parts == nil }) {
		return false
	}
	for i, p := range mates[0].acts[0].parts {
		part := func(m int) Part { return mates[m].acts[0].parts[i] }
		for m, a := range mates {
			require.Len(a.t, a.acts[0].parts, len(mates[0].acts[0].parts))
			require.Equal(a.t, Part{Verb: p.Verb, Bytes: p.Bytes, Peer: p.Peer}, Part{Verb: part(m).Verb, Bytes: part(m).Bytes, Peer: part(m).Peer})
		}
		for root, owner := range mates {
			offset := uint64(root) * p.Bytes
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
		a.acts = a.acts[1:]
	}
	return true
}

// send runs the first of a rank's running sends whose receive is running too.
func (a *actor) send(rank int, all []*actor) bool {
	for i := 0; len(a.acts) > 0 && i < len(a.acts[0].legs); i++ {
		l := a.acts[0].legs[i]
		if !l.Way.Sends() || slices.IndexFunc(a.acts[0].legs, func(m gpu.Leg) bool { return m.Way == l.Way }) != i {
			continue
		}
		data, peer := a.load(l.Src, l.Size, int(l.Op)), all[l.Way.Peer()%len(all)]
		if peer == a {
			copy(a.at(l.Dst, l.Size), data)
			a.finish(i)
			return true
		}
		back := path{plane(l.Way.Peer() / len(all)), rank, false}.way(len(all))
		for k := 0; len(peer.acts) > 0 && k < len(peer.acts[0].legs); k++ {
			if m := peer.acts[0].legs[k]; m.Way == back {
				require.Equal(a.t, l.Size, m.Size)
				require.NotEqual(a.t, a.home, peer.home)
				if m.Src != 0 {
					peer.add(data, peer.load(m.Src, m.Size, int(m.Op)), m.Finishes)
				}
				a.sent += uint64(copy(peer.at(m.Dst, m.Size), data))
				a.finish(i)
				peer.finish(k)
				return true
			}
		}
	}
	return false
}

func (a *actor) finish(leg int) {
	if a.acts[0].legs = slices.Delete(a.acts[0].legs, leg, leg+1); len(a.acts[0].legs) == 0 {
		a.acts = a.acts[1:]
	}
}

// trial is one collective among islands.
type trial struct {
	islands         [][]int
	shape           shape
	element         reference.Element
	op, count       int
	inPlace         bool
	small, room     uint64
	actors          []*actor
	inputs, outputs [][]byte
}

// expect works out the result from the definitions, for ranks that scale by their number plus one.
func (c *trial) expect(ranks int) (scalars []uint64) {
	e, sh, length := c.element, c.shape, c.count
	if sh == reduceScatterShape {
		length *= ranks
	}
	rng := rand.New(rand.NewPCG(uint64(c.count), uint64(ranks)))
	c.inputs, c.outputs, scalars = make([][]byte, ranks), make([][]byte, ranks), make([]uint64, ranks)
	var result []byte
	for range length {
		parts := make([]uint64, ranks)
		for r := range parts {
			if parts[r], scalars[r] = e.Exact(rng, c.op), uint64(r+1); e.IsFloat() { // 1/16 stands for 1/N, so that no order rounds
				scalars[r] = e.Encode(map[bool]float64{true: 1.0 / 16, false: float64(r + 1)}[c.op == reference.Avg])
			}
			if c.inputs[r] = e.Append(c.inputs[r], parts[r]); c.op == reference.PreMulSum || (c.op == reference.Avg && e.IsFloat()) {
				parts[r] = e.Reduce(reference.Prod, parts[r], scalars[r])
			}
		}
		if c.op == reference.PreMulSum || (c.op == reference.Avg && e.IsFloat()) {
			result = e.Append(result, e.Reduce(reference.Sum, parts...))
		} else {
			result = e.Append(result, e.Reduce(c.op, parts...))
		}
	}
	for r := range ranks {
		switch {
		case sh == allGatherShape:
			c.outputs[r] = slices.Concat(c.inputs...)
		case sh == reduceScatterShape:
			c.outputs[r] = result[r*c.count*e.Size:][:c.count*e.Size]
		case !sh.reduces:
			c.outputs[r] = c.inputs[sh.root]
		case sh.delivers || r == sh.root:
			c.outputs[r] = result
		}
	}
	return scalars
}

func (c *trial) plan(pl place, src, dst uint64) gpu.Plan {
	t, op, count := wire.Type(c.element.Code), wire.Op(c.op), uint64(c.count)
	switch sh := c.shape; {
	case sh == allReduceShape:
		return pl.allReduce(src, dst, count, t, op)
	case sh == reduceScatterShape:
		return pl.reduceScatter(src, dst, count, t, op)
	case sh == allGatherShape:
		return pl.allGather(src, dst, count, t)
	case sh.reduces:
		return pl.reduce(src, dst, count, t, op, sh.root)
	}
	return pl.broadcast(src, dst, count, t, c.shape.root)
}

// cast writes every rank's script, unless they all choose the ring.
func (c *trial) cast(t require.TestingT) bool {
	ranks := len(slices.Concat(c.islands...))
	scalars := c.expect(ranks)
	for r := range ranks {
		a := &actor{t: t, element: c.element, op: c.op, scalar: scalars[r]}
		a.script = script{archipelago: newArchipelago(c.islands, r, c.small, c.room), stage: a, scratch: scratchAt}
		a.memory = map[uint64][]byte{srcAt: slices.Clone(c.inputs[r]), dstAt: make([]byte, len(c.outputs[r])), scratchAt: make([]byte, a.scratchSize())}
		src, dst, block := uint64(srcAt), uint64(dstAt), uint64(r*c.count*c.element.Size)
		if c.inPlace && c.shape == allGatherShape {
			src = dst + block
			copy(a.memory[dstAt][block:], c.inputs[r])
		} else if c.inPlace {
			dst = src + map[bool]uint64{true: block}[c.shape.blocks]
		}
		if p := c.plan(place{r, ranks, geometry}, src, dst); a.cast(c.shape, &p) {
			a.play()
			require.False(t, slices.ContainsFunc(a.acts[a.vouched:], func(x act) bool { return x.parts != nil }), "nobody vouches for the library's last work")
			c.actors = append(c.actors, a)
		}
	}
	require.Contains(t, []int{0, ranks}, len(c.actors), "ranks chose different schedules")
	return len(c.actors) > 0
}

// run returns the bytes that crossed between islands.
func (c *trial) run(t require.TestingT) (crossed uint64) {
	for moved := true; moved; {
		moved = false
		for r, a := range c.actors {
			var mates []*actor
			for _, m := range a.mates() {
				mates = append(mates, c.actors[m])
			}
			moved = runInside(mates) || a.send(r, c.actors) || moved
		}
	}
	for r, a := range c.actors {
		require.Empty(t, a.acts, "rank %d is deadlocked", r)
		if c.outputs[r] != nil {
			require.True(t, slices.Equal(c.outputs[r], a.at(a.Dst, uint64(len(c.outputs[r])))), "rank %d has a wrong result", r)
		}
		if !c.inPlace {
			require.Equal(t, c.inputs[r], a.memory[srcAt], "rank %d changed its input", r)
		}
		require.LessOrEqual(t, a.launches, maxLaunches+16)
		crossed += a.sent
	}
	return crossed
}

func drawIslands(t *rapid.T) [][]int {
	ranks := rapid.IntRange(1, 16).Draw(t, "ranks")
	labels := rapid.SliceOfN(rapid.IntRange(0, rapid.IntRange(1, 24).Draw(t, "kinds")), ranks, ranks).Draw(t, "islands")
	if rapid.Bool().Draw(t, "consecutive") {
		slices.Sort(labels)
	}
	members := make([]wire.Member, ranks)
	for r, label := range labels {
		members[r] = wire.Member{Vendor: wire.CUDA, Library: "NCCL", Island: fmt.Sprint(label), GPU: [16]byte{byte(r)}}
	}
	return findIslands(members)
}

func TestScriptsMatchTheReferenceInAnyIslands(t *testing.T) {
	played, pipelined := 0, 0
	for range 5 {
		rapid.Check(t, func(t *rapid.T) {
			c := trial{
				islands: drawIslands(t), inPlace: rapid.Bool().Draw(t, "in place"), op: rapid.IntRange(0, reference.PreMulSum).Draw(t, "operation"),
				element: reference.Elements[rapid.SampledFrom([]int{0, 2, 5, 8}).Draw(t, "type")],
				count:   rapid.IntRange(1, 40).Draw(t, "count") * rapid.SampledFrom([]int{1, 7, 12}).Draw(t, "times"),
				small:   256, room: 256 << rapid.IntRange(0, 6).Draw(t, "room"),
			}
			ranks := len(slices.Concat(c.islands...))
			root := rapid.IntRange(0, ranks-1).Draw(t, "root")
			c.shape = rapid.SampledFrom([]shape{allReduceShape, reduceScatterShape, allGatherShape, reduceShape(root), broadcastShape(root)}).Draw(t, "collective")
			if len(c.islands) == 1 || !c.cast(t) { // the vendor or the ring has it
				return
			}
			// Each byte enters or leaves each other island once, and both if it is reduced and delivered.
			least := c.actors[0].Total * uint64(len(c.islands)-1)
			if c.shape == allReduceShape {
				least *= 2
			}
			require.Equal(t, least, c.run(t))
			if played++; slices.ContainsFunc(c.actors, func(a *actor) bool { return a.libraryWorkedAlong }) {
				pipelined++
			}
		})
	}
	require.Greater(t, played, 200)
	require.Greater(t, pipelined, 50)
}

func span(from, to int) (ranks []int) {
	for ; from < to; from++ {
		ranks = append(ranks, from)
	}
	return ranks
}

// The lone rank has more partners than a launch has legs.
func TestScriptsOfVeryUnevenIslands(t *testing.T) {
	for _, sh := range []shape{allReduceShape, reduceScatterShape, allGatherShape} {
		c := trial{islands: [][]int{span(0, 40), {40}, span(41, 78)}, shape: sh, element: reference.Elements[2], count: 1003, small: 256, room: 1 << 20}
		require.True(t, c.cast(t))
		c.run(t)
	}
}

func TestEveryRankOfALargeCallTakesItsShare(t *testing.T) {
	c := trial{islands: [][]int{{0, 2, 5}, {1}, {3, 4}}, shape: allReduceShape, element: reference.Elements[2], count: 72 * 100, small: 512, room: 4096}
	require.True(t, c.cast(t))
	crossed := c.run(t)
	for _, a := range c.actors {
		require.Equal(t, crossed/3/uint64(len(a.mates())), a.sent)
	}
}

// Ranks of different releases must cut alike.
func TestScriptIsPinned(t *testing.T) {
	for _, want := range []struct {
		shape      shape
		count      int
		step, tail uint64
	}{
		{allReduceShape, 16 << 10, 1, 64 << 10}, {allReduceShape, 10_000_019, 13_333_536, 44}, {broadcastShape(1), 1 << 30, 390_451_680, 256},
		{reduceScatterShape, 10_000_019, 2_666_672, 0}, {reduceShape(1), 10_000_019, 13_333_536, 44}, {reduceShape(1), 1 << 30, 0, 0},
	} {
		s := script{archipelago: newArchipelago([][]int{{0, 2, 5}, {1}, {3, 4}}, 0, smallBytes, chunkRoom)}
		c := trial{shape: want.shape, count: want.count, element: reference.Elements[2]}
		p := c.plan(place{0, 6, geometry}, srcAt, dstAt)
		if played := s.cast(want.shape, &p); played || want.step != 0 {
			require.Equal(t, [2]uint64{want.step, want.tail}, [2]uint64{s.step, s.tail}, "%+v", want)
		}
	}
}

func TestIslandsAreFoundFromTheRoster(t *testing.T) {
	nccl := func(gpu byte) wire.Member {
		return wire.Member{Vendor: wire.CUDA, Library: "NCCL 1", GPU: [16]byte{gpu}}
	}
	members := []wire.Member{nccl(0), nccl(0), nccl(1), nccl(1), nccl(2), nccl(3), nccl(0), {Vendor: wire.Host}, {Vendor: wire.XPU}, {Vendor: wire.XPU}, nccl(4)}
	members[4].Library, members[5].Island, members[6].Machine, members[10].Vendor = "NCCL 2", "b", "another", wire.ROCm
	require.Equal(t, [][]int{{0, 2, 6}, {1, 3}, {4}, {5}, {7}, {8}, {9}, {10}}, findIslands(members))
}
