package sched

import (
	"cmp"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/tests/reference"
)

const srcAt, dstAt, scratchAt = 1 << 40, 2 << 40, 3 << 40

var kinds = []wire.Collective{wire.AllReduce, wire.ReduceScatter, wire.AllGather, wire.Reduce, wire.Broadcast}

// actor is a rank whose GPU runs one step at a time, on FIFOs that hold nothing except between neighbours in the ring.
type actor struct {
	*Topology
	call               Collective
	t                  require.TestingT
	element            reference.Element
	op                 int
	scalar             uint64
	memory             map[uint64][]byte
	steps              []Step
	inbox              [][]byte // chunks from the previous rank
	opened             bool     // the first step has given its notice
	item               uint32
	sent, kept         uint64         // bytes to other islands, and to its own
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
func (a *actor) review(needs Needs) {
	require.True(a.t, a.steps[0].Ring.Rounds > 0 && a.steps[0].Signature == a.call.Signature, "nothing compares the ranks' calls")
	paths, mates, launches, unvouched := needs.Paths, uint64(len(a.Mates())), 0, false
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
				require.Equal(a.t, a.GeometryOf(barrierPlane), a.steps[i-1].Geometry, "oneCCL may wait for a late rank")
			}
			a.touch(0, p.Send, p.Bytes*cmp.Or(map[Verb]uint64{ReduceScatter: mates}[p.Verb], 1), 0)
			a.touch(0, p.Receive, p.Bytes*cmp.Or(map[Verb]uint64{AllGather: mates}[p.Verb], 1), 1)
		}
		for _, x := range step.Transfers {
			p := Path{Plane(x.Way.Peer() / a.Size), x.Way.Peer() % a.Size, x.Way.Sends()}
			if unvouched = unvouched && p.Plane != barrierPlane; p.Plane != RingPlane && p.Plane != UserPlane {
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

// send runs the first of a rank's running sends whose receive is running too.
func (a *actor) send(rank int, all []*actor) bool {
	for i := 0; len(a.steps) > 0 && a.steps[0].Ring.Rounds == 0 && i < len(a.steps[0].Transfers); i++ {
		l := a.steps[0].Transfers[i]
		if !l.Way.Sends() || slices.IndexFunc(a.steps[0].Transfers, func(m work.Transfer) bool { return m.Way == l.Way }) != i {
			continue
		}
		data, peer := a.load(l.Src, l.Bytes(), int(l.Op)), all[l.Way.Peer()%len(all)]
		if peer == a {
			copy(a.at(l.Dst, l.Size), data)
			a.finish(i)
			return true
		}
		back := a.Way(Path{Plane(l.Way.Peer() / len(all)), rank, false})
		for k := 0; len(peer.steps) > 0 && k < len(peer.steps[0].Transfers); k++ {
			if m := peer.steps[0].Transfers[k]; m.Way == back {
				require.Equal(a.t, l.Size, m.Size)
				if a.IsShort(Path{Plane(l.Way.Peer() / len(all)), peer.Rank, true}) {
					require.LessOrEqual(a.t, l.Bytes(), uint64(NoticeSlot))
				}
				if a.home == peer.home {
					a.kept += l.Bytes()
				} else {
					require.NotZero(a.t, l.Bytes(), "a notice has left its island")
				}
				if m.Src != 0 {
					peer.add(data, peer.load(m.Src, m.Size, int(m.Op)), m.Flags&work.Finishes != 0)
				}
				if size := copy(peer.at(m.Dst, m.Bytes()), data); a.home != peer.home {
					a.sent += uint64(size)
				}
				a.finish(i)
				peer.finish(k)
				return true
			}
		}
	}
	return false
}

func (a *actor) finish(transfer int) {
	if a.steps[0].Transfers = slices.Delete(a.steps[0].Transfers, transfer, transfer+1); len(a.steps[0].Transfers) == 0 {
		a.steps = a.steps[1:]
	}
}

// trial is one collective among islands.
type trial struct {
	islands         [][]int
	kind            wire.Collective
	element         reference.Element
	op, count, root int
	inPlace, intel  bool
	asFound         bool // a few single ranks have only their ring, as in a real communicator
	sizes           wire.Sizes
	actors          []*actor
	inputs, outputs [][]byte
}

// expect works out the result from the definitions, for ranks that scale by their number plus one.
func (c *trial) expect(ranks int) (scalars []uint64) {
	e, sh, length := c.element, c.kind, c.count
	if sh == wire.ReduceScatter {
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
		case sh == wire.AllGather:
			c.outputs[r] = slices.Concat(c.inputs...)
		case sh == wire.ReduceScatter:
			c.outputs[r] = result[r*c.count*e.Size:][:c.count*e.Size]
		case sh == wire.Broadcast:
			c.outputs[r] = c.inputs[c.root]
		case sh == wire.AllReduce || r == c.root:
			c.outputs[r] = result
		}
	}
	return scalars
}

func (c *trial) call(src, dst uint64) Call {
	return Call{Kind: c.kind, Src: src, Dst: dst, Count: uint64(c.count), Type: wire.Type(c.element.Code), Op: wire.Op(c.op), Root: c.root}
}

// cast writes every rank's schedule, unless they all find that the algorithm does not suit the call.
func (c *trial) cast(t require.TestingT, by *algorithm) bool {
	ranks := len(slices.Concat(c.islands...))
	scalars := c.expect(ranks)
	for r := range ranks {
		a := &actor{Topology: amongIslands(c.islands, r, c.sizes), t: t, element: c.element, op: c.op, scalar: scalars[r]}
		if c.asFound {
			a.Topology = among(c.islands, r, c.sizes)
		}
		a.intel = c.intel && a.home%2 == 0
		var needs Needs // its own, not what another algorithm happens to make
		if by.needs != nil {
			needs = by.needs(a.Topology)
		}
		a.memory = map[uint64][]byte{srcAt: slices.Clone(c.inputs[r]), dstAt: make([]byte, len(c.outputs[r])), scratchAt: make([]byte, needs.Scratch)}
		src, dst, block := uint64(srcAt), uint64(dstAt), uint64(r*c.count*c.element.Size)
		if c.inPlace && c.kind == wire.AllGather {
			src = dst + block
			copy(a.memory[dstAt][block:], c.inputs[r])
		} else if c.inPlace {
			dst = src + map[bool]uint64{true: block}[c.kind == wire.ReduceScatter]
		}
		var err error
		a.call, err = a.Check(c.call(src, dst))
		require.NoError(t, err)
		a.call.Scratch = scratchAt
		if s := new(Schedule); s.try(by, a.Topology, a.call) {
			a.steps, c.actors = s.Steps, append(c.actors, a)
			a.review(needs)
		} else {
			require.Empty(t, s.Steps)
		}
	}
	require.Contains(t, []int{0, ranks}, len(c.actors), "ranks chose different algorithms")
	return len(c.actors) > 0
}

func named(name string) *algorithm {
	return &algorithms[slices.IndexFunc(algorithms, func(a algorithm) bool { return a.name == name })]
}

func sizes(small, stride uint32) wire.Sizes {
	s := defaults
	s.Small, s.Stride = small, stride
	return s
}

// run returns the bytes that crossed between islands.
func (c *trial) run(t require.TestingT) (crossed uint64) {
	for moved := true; moved; {
		moved = false
		for r, a := range c.actors {
			var mates []*actor
			for _, m := range a.Mates() {
				mates = append(mates, c.actors[m])
			}
			moved = a.turn(c.actors[a.Next()]) || runInside(mates) || a.send(r, c.actors) || moved
		}
	}
	for r, a := range c.actors {
		require.Empty(t, a.steps, "rank %d is deadlocked", r)
		if c.outputs[r] != nil {
			require.True(t, slices.Equal(c.outputs[r], a.at(a.call.Dst, uint64(len(c.outputs[r])))), "rank %d has a wrong result", r)
		}
		if !c.inPlace {
			require.Equal(t, c.inputs[r], a.memory[srcAt], "rank %d changed its input", r)
		}
		require.Empty(t, a.inbox)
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

func TestEveryAlgorithmMatchesTheReferenceInAnyIslands(t *testing.T) {
	seed := flag.Lookup("rapid.seed").Value.(flag.Getter).Get().(uint64)
	defer func() { require.NoError(t, flag.Set("rapid.seed", fmt.Sprint(seed))) }()
	for _, by := range algorithms {
		t.Run(by.name, func(t *testing.T) {
			played, pipelined := 0, 0
			enough := func() bool { return played > 200 && (by.name != "hierarchical" || pipelined > 50) }
			for round := range 500 { // some algorithms take few of the calls
				if round >= 5 && enough() {
					break
				}
				require.NoError(t, flag.Set("rapid.seed", fmt.Sprint(seed+uint64(round)<<32)))
				rapid.Check(t, func(t *rapid.T) {
					c := drawTrial(t)
					if len(slices.Concat(c.islands...)) == 1 || !c.cast(t, &by) { // another algorithm has it
						return
					}
					// Each byte enters or leaves each other island once, and both if it is reduced and delivered.
					least := c.actors[0].call.Total * uint64(len(c.islands)-1)
					if c.kind == wire.AllReduce {
						least *= 2
					}
					if crossed := c.run(t); by.name == "hierarchical" || by.name == "star" {
						require.Equal(t, least, crossed)
					}
					if by.name == "hierarchical" || by.name == "inside" {
						require.False(t, slices.ContainsFunc(c.actors, func(a *actor) bool { return a.kept > 0 }), "the library carries all bytes inside an island")
					}
					if played++; slices.ContainsFunc(c.actors, func(a *actor) bool { return a.libraryWorkedAlong }) {
						pipelined++
					}
				})
			}
			require.True(t, enough(), "it took only %d calls, and pipelined %d", played, pipelined)
		})
	}
}

func drawTrial(t *rapid.T) trial {
	c := trial{
		islands: drawIslands(t), asFound: rapid.Bool().Draw(t, "as found"), inPlace: rapid.Bool().Draw(t, "in place"), op: rapid.IntRange(0, reference.PreMulSum).Draw(t, "operation"),
		element: reference.Elements[rapid.SampledFrom([]int{0, 2, 5, 8}).Draw(t, "type")],
		count:   rapid.IntRange(1, 40).Draw(t, "count") * rapid.SampledFrom([]int{1, 7, 12}).Draw(t, "times"),
		sizes:   sizes(256, 256<<rapid.IntRange(0, 6).Draw(t, "stride")), kind: rapid.SampledFrom(kinds).Draw(t, "collective"),
	}
	c.intel = rapid.IntRange(0, 3).Draw(t, "vendor") == 0
	if c.sizes.MinChunk = 128 << rapid.IntRange(0, 4).Draw(t, "least chunk"); c.kind == wire.Reduce || c.kind == wire.Broadcast {
		c.root = rapid.IntRange(0, len(slices.Concat(c.islands...))-1).Draw(t, "root")
	}
	return c
}

func ranksIn(from, to int) (ranks []int) {
	for ; from < to; from++ {
		ranks = append(ranks, from)
	}
	return ranks
}

// The lone rank has more partners than a launch has transfers.
func TestVeryUnevenIslands(t *testing.T) {
	for _, sh := range []wire.Collective{wire.AllReduce, wire.ReduceScatter, wire.AllGather} {
		c := trial{islands: [][]int{ranksIn(0, 40), {40}, ranksIn(41, 78)}, kind: sh, element: reference.Elements[2], count: 1003, sizes: sizes(256, 1<<20)}
		require.True(t, c.cast(t, named("hierarchical")))
		c.run(t)
	}
}

func TestEveryRankOfALargeCallTakesItsShare(t *testing.T) {
	c := trial{islands: [][]int{{0, 2, 5}, {1}, {3, 4}}, kind: wire.AllReduce, element: reference.Elements[2], count: 72 * 100, sizes: sizes(512, 4096)}
	require.True(t, c.cast(t, named("hierarchical")))
	crossed := c.run(t)
	for _, a := range c.actors {
		require.Equal(t, crossed/3/uint64(len(a.Mates())), a.sent)
	}
}

func TestStagesAreEven(t *testing.T) {
	for _, want := range []struct {
		kind        wire.Collective
		root, count int
		step, tail  uint64
	}{
		{wire.AllReduce, 0, 16 << 10, 1, 64 << 10}, {wire.AllReduce, 0, 10_000_019, 13_333_536, 44}, {wire.Broadcast, 1, 1 << 30, 390_451_680, 256},
		{wire.ReduceScatter, 0, 10_000_019, 2_666_672, 0}, {wire.Reduce, 1, 10_000_019, 13_333_536, 44}, {wire.Reduce, 1, 1 << 30, 0, 0},
	} {
		h := hierarchical{Topology: amongIslands([][]int{{0, 2, 5}, {1}, {3, 4}}, 0, defaults)}
		c := trial{kind: want.kind, root: want.root, count: want.count, element: reference.Elements[2]}
		var err error
		h.Collective, err = h.Check(c.call(srcAt, dstAt))
		require.NoError(t, err)
		h.length = h.Total
		if require.Equal(t, want.step != 0, h.cutStages()); want.step != 0 {
			require.Equal(t, [2]uint64{want.step, want.tail}, [2]uint64{h.step, h.tail}, "%+v", want)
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
