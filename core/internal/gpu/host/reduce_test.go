package host

import (
	"math"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/wire"
)

func TestSumsKeepSubnormalsOnAThreadThatFlushesThem(t *testing.T) {
	flushing := map[string]uint64{"amd64": standardMode | 1<<15 | 1<<6, "arm64": 1 << 24}[runtime.GOARCH]
	var p work.Reduction
	p.SetReduction(wire.Float32, wire.Sum, 2)
	x, sum := slices.Repeat([]uint32{3}, 11), make([]uint32, 11)
	before := standardFloats()
	swapFloatMode(flushing)
	reduce(&p, 0, view[byte](sum), view[byte](x), view[byte](x))
	after := swapFloatMode(standardMode)
	restoreFloats(before)
	require.Equal(t, slices.Repeat([]uint32{6}, 11), sum)
	require.Equal(t, flushing, after, "the thread has its own mode back")
}

func TestALoneNaNGetsTheOneCodeWhereverItIs(t *testing.T) {
	loneNaN[uint32](t, wire.Float32, 0xffc0_0123, math.MaxInt32)
	loneNaN[uint64](t, wire.Float64, 0xfff8_0000_0000_0123, math.MaxInt64)
}

func loneNaN[T uint32 | uint64](t *testing.T, of wire.Type, nan, code T) {
	const count = 5*vectorSize/4 + 3
	for _, op := range []wire.Op{wire.Sum, wire.Prod, wire.Max, wire.Min} {
		var p work.Reduction
		p.SetReduction(of, op, 2)
		for at := range count {
			x, want := make([]T, count), make([]T, count)
			x[at], want[at] = nan, code
			reduce(&p, 0, view[byte](x), view[byte](x), view[byte](x))
			require.Equal(t, want, x, "operation %v", op)
		}
	}
}

// BenchmarkSum compares the float32 sum with a copy of as many bytes, in turns.
// A collective does both in pieces of 512 KiB. Every other result is checked by
// the conformance suite in gpu.
func BenchmarkSum(b *testing.B) {
	var p work.Reduction
	p.SetReduction(wire.Float32, wire.Sum, 2)
	const slot, large = 512 << 10, 256 << 20
	for _, c := range []struct {
		name        string
		size, piece int
		inPlace     bool
	}{
		{"cached/in-place", slot, slot, true}, {"cached/apart", slot, slot, false},
		{"pieces/in-place", large, slot, true}, {"pieces/apart", large, slot, false},
		{"whole/in-place", large, large, true}, {"whole/apart", large, large, false},
	} {
		b.Run(c.name, func(b *testing.B) {
			x, y, z, copied := make([]float32, c.size/4), make([]float32, c.size/4), make([]float32, c.size/4), make([]float32, c.size/4)
			for i := range x {
				x[i], y[i], z[i], copied[i] = float32(i%7+1), 1, 1, 1
			}
			if c.inPlace {
				z = y
			}
			timed := func(f func(from, to int)) (took time.Duration) {
				for range 2 { // the first pass fills the cache
					start := time.Now()
					for from := 0; from < len(x); from += c.piece / 4 {
						f(from, from+c.piece/4)
					}
					took = time.Since(start)
				}
				return took
			}
			var summing, copying time.Duration
			for b.Loop() {
				summing += timed(func(i, k int) { reduce(&p, 0, view[byte](z[i:k]), view[byte](x[i:k]), view[byte](y[i:k])) })
				copying += timed(func(i, k int) { copy(copied[i:k], x[i:k]) })
			}
			sums := map[bool]int{true: 2 * b.N, false: 1}[c.inPlace]
			for i := range z {
				if z[i] != float32(1+sums*(i%7+1)) || copied[i] != x[i] {
					require.FailNow(b, "wrong result", "element %d", i)
				}
			}
			b.ReportMetric(float64(c.size*b.N)/float64(summing), "GB/s")
			b.ReportMetric(float64(copying)/float64(summing), "of-memcpy")
		})
	}
}
