package bench

import (
	"math"
	"math/bits"
	"math/rand/v2"
	"slices"

	"github.com/hetlink/hetlink/core"
)

const (
	elementSize = 4
	// period is a prime, so no chunk passes for another.
	period = 8191
)

// data is what the ranks send. It matters, since some packs. Its sums are exact in any order.
type data struct {
	name, says string
	typ        core.Type
	typeName   string // as in nccl-tests
	element    func(*rand.Rand) uint32
	add        func(a, b uint32) uint32
}

var kinds = []data{{
	name: "gradients", says: "random floats with 8 significant bits, which pack as gradients do under autocast",
	typ: core.Float32, typeName: "float",
	element: func(rng *rand.Rand) uint32 {
		whole := uint32(min(max(math.Abs(rng.NormFloat64())*4096, 1), 1<<15-1)) // 512 ranks then sum to 24 bits
		dropped := max(bits.Len32(whole)-8, 0)
		return math.Float32bits(float32(whole>>dropped<<dropped)) | rng.Uint32()&(1<<31)
	},
	add: func(a, b uint32) uint32 { return math.Float32bits(math.Float32frombits(a) + math.Float32frombits(b)) },
}, {
	name: "random", says: "random bits, which do not pack",
	typ: core.Int32, typeName: "int32",
	element: (*rand.Rand).Uint32,
	add:     func(a, b uint32) uint32 { return a + b },
}}

// Kinds returns the names of the kinds of data.
func Kinds() (names []string) {
	for _, d := range kinds {
		names = append(names, d.name)
	}
	return names
}

func dataNamed(name string) data { return kinds[slices.Index(Kinds(), name)] }

// shape is one call among so many ranks. A rank's share is count elements.
type shape struct {
	rank, ranks, count int
	values, sums       *[period]uint32
}

func newShape(d data, rank, ranks int) shape {
	s, rng := shape{rank: rank, ranks: ranks, values: new([period]uint32), sums: new([period]uint32)}, rand.New(rand.NewPCG(1, 1))
	for i := range s.values {
		s.values[i] = d.element(rng)
	}
	for i := range s.sums {
		for r := range ranks {
			s.sums[i] = d.add(s.sums[i], s.input(r, i))
		}
	}
	return s
}

// input is element i of a rank's send buffer.
func (s shape) input(rank, i int) uint32 { return s.values[(i+7*rank)%period] }
func (s shape) sum(i int) uint32         { return s.sums[i%period] }
func (s shape) previous() int            { return (s.rank + s.ranks - 1) % s.ranks }
