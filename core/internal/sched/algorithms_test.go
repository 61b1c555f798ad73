package sched

import (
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

// trial is one collective among islands.
type trial struct {
	islands         [][]int
	kind            wire.Collective
	element         reference.Element
	op, count, root int
	inPlace, intel  bool
	hosts           []int // by rank, or nil for one
	variant         int   // of the butterfly's, modulo their number
	rounds          bool  // the order of a sum matters, and only the ranks' results can be compared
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
			if parts[r] = e.Exact(rng, c.op); c.rounds {
				parts[r] = e.AnyFinite(rng, c.op)
			}
			if scalars[r] = uint64(r + 1); e.IsFloat() { // 1/16 stands for 1/N, so that no order rounds
				scalars[r] = e.Encode(map[bool]float64{true: 1.0 / 16, false: float64(r + 1)}[c.op == reference.Avg && ranks > 1])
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
	scalars, roster, choices := c.expect(ranks), wire.Roster{Sizes: c.sizes, Members: membersOf(c.islands, c.hosts)}, map[Choice]bool{}
	for r := range ranks {
		a := &actor{Topology: NewTopology(roster, r), t: t, element: c.element, op: c.op, scalar: scalars[r], mail: map[work.Way][]byte{}}
		a.intel = c.intel && a.home%2 == 0
		a.memory = map[uint64][]byte{srcAt: slices.Clone(c.inputs[r]), dstAt: make([]byte, len(c.outputs[r]))}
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
		choices[a.Choose(a.call)], a.call.Algorithm = true, by.name
		how, s := a.Choose(a.call), new(Schedule)
		if how.by.name != by.name {
			continue
		}
		if by.name == "butterfly" {
			how.variant = c.variant % a.butterflyVariants(&a.call)
		}
		require.NoError(t, s.Collective(a.Topology, a.call, how))
		a.memory[scratchAt], a.steps, c.actors = make([]byte, a.ScratchSize()), s.Steps, append(c.actors, a)
		a.review(a.Paths())
	}
	require.Len(t, choices, 1, "ranks choose different algorithms")
	require.Contains(t, []int{0, ranks}, len(c.actors), "an algorithm suits only some ranks")
	return len(c.actors) > 0
}

// membersOf gives each rank a GPU of its own.
func membersOf(islands [][]int, hosts []int) []wire.Member {
	members := make([]wire.Member, len(slices.Concat(islands...)))
	for k, island := range islands {
		for _, r := range island {
			members[r] = wire.Member{Vendor: wire.CUDA, Library: "NCCL", Island: fmt.Sprint(k), GPU: [16]byte{byte(r), byte(r >> 8)}, Address: wire.Address{Node: uint64(r)}}
			if hosts != nil {
				members[r].Machine = fmt.Sprint(hosts[r])
			}
		}
	}
	return members
}

func amongIslands(islands [][]int, rank int) *Topology {
	return NewTopology(wire.Roster{Sizes: defaults, Members: membersOf(islands, nil)}, rank)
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
		for _, a := range c.actors {
			var mates []*actor
			for _, m := range a.Mates() {
				mates = append(mates, c.actors[m])
			}
			moved = a.turn(c.actors[a.Next()]) || runInside(mates) || a.exchange(c.actors) || moved
		}
	}
	for r, a := range c.actors {
		require.Empty(t, a.steps, "rank %d is deadlocked", r)
		if c.rounds {
			c.outputs[r] = c.actors[0].at(c.actors[0].call.Dst, a.call.Total)
		}
		if c.outputs[r] != nil {
			require.True(t, slices.Equal(c.outputs[r], a.at(a.call.Dst, uint64(len(c.outputs[r])))), "rank %d has a wrong result", r)
		}
		if !c.inPlace {
			require.Equal(t, c.inputs[r], a.memory[srcAt], "rank %d changed its input", r)
		}
		require.Empty(t, a.inbox)
		require.Empty(t, a.mail)
		crossed += a.sent
	}
	return crossed
}

func drawIslands(t *rapid.T) [][]int {
	ranks := rapid.IntRange(1, rapid.SampledFrom([]int{8, 16, 16, 64}).Draw(t, "most ranks")).Draw(t, "ranks")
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
			enough := func() bool {
				return played > 200 && (by.name != "butterfly" || played > 2000) && (by.name != "hierarchical" || pipelined > 50)
			}
			for round := range 500 { // some algorithms take few of the calls
				if round >= 5 && enough() {
					break
				}
				require.NoError(t, flag.Set("rapid.seed", fmt.Sprint(seed+uint64(round)<<32)))
				rapid.Check(t, func(t *rapid.T) {
					c := drawTrial(t)
					if !c.cast(t, &by) { // another algorithm has it
						return
					}
					// Each byte before the tail enters or leaves each other island once, and both if it is reduced and delivered.
					least, first := c.actors[0].call.Total, c.actors[0]
					if by.name == "hierarchical" && !first.call.blocks() {
						least -= least % first.even
					}
					least *= uint64(len(c.islands) - 1)
					if c.kind == wire.AllReduce {
						least *= 2
					}
					if crossed := c.run(t); by.name == "hierarchical" {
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
		islands: drawIslands(t), variant: rapid.IntRange(0, 59).Draw(t, "variant"), inPlace: rapid.Bool().Draw(t, "in place"), op: rapid.IntRange(0, reference.PreMulSum).Draw(t, "operation"),
		element: reference.Elements[rapid.SampledFrom([]int{0, 2, 5, 8}).Draw(t, "type")],
		count:   rapid.IntRange(1, 40).Draw(t, "count") * rapid.SampledFrom([]int{1, 7, 12}).Draw(t, "times"),
		sizes:   sizes(256, 256<<rapid.IntRange(0, 6).Draw(t, "stride")), kind: rapid.SampledFrom(kinds).Draw(t, "collective"),
	}
	ranks, perHost := len(slices.Concat(c.islands...)), rapid.IntRange(1, 9).Draw(t, "ranks on a host")
	for r := range ranks {
		c.hosts = append(c.hosts, r/perHost)
	}
	if ranks > 16 && c.kind == wire.ReduceScatter { // or it would take long
		c.count = c.count/12 + 1
	}
	c.rounds = c.kind == wire.AllReduce && c.element.IsFloat() && rapid.Bool().Draw(t, "rounds")
	if c.rounds && rapid.Bool().Draw(t, "narrow") {
		c.element = reference.Elements[wire.BFloat16]
	}
	c.intel = rapid.IntRange(0, 3).Draw(t, "vendor") == 0
	if c.sizes.MinChunk = 128 << rapid.IntRange(0, 4).Draw(t, "least chunk"); c.kind == wire.Reduce || c.kind == wire.Broadcast {
		c.root = rapid.IntRange(0, ranks-1).Draw(t, "root")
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
		{wire.AllReduce, 0, 71, 0, 0}, {wire.AllReduce, 0, 10_000_019, 13_333_536, 44}, {wire.Broadcast, 1, 1 << 30, 390_451_680, 256},
		{wire.ReduceScatter, 0, 10_000_019, 2_666_672, 0}, {wire.Reduce, 1, 10_000_019, 13_333_536, 44}, {wire.Reduce, 1, 1 << 30, 0, 0},
	} {
		h := hierarchical{Topology: amongIslands([][]int{{0, 2, 5}, {1}, {3, 4}}, 0)}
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
