package conformance

import (
	"bytes"
	"encoding/binary"
	"math/rand/v2"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/kernel"
	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/tests/reference"
)

// More rows than a block has threads, so that each has a run of them.
const routedRows, routedChoices, routedExperts = 1100, 3, 6

// routings returns launches on the memory at an address, which starts with the rows' experts. They sort the rows
// by expert, make FP8 of them for both families, and sum them. Its second half is for their results.
func routings(at uint64) (all []work.Routing) {
	const rows, k, size, taken = routedRows, routedChoices, 2 * work.Scaled, 700
	next := at + room/2
	take := func(size uint64) uint64 { next += (size + 15) &^ 15; return next - (size+15)&^15 }
	values := work.View{At: at + 64<<10, Stride: size}

	count := work.Sort{
		Experts: work.View{At: at, Stride: 8 * k}, Counts: take(4 * routedExperts), Verdict: take(16), Stamp: 5,
		Rows: rows, Choices: k, Columns: routedExperts, Width: 1, All: routedExperts, Unit: work.EachExpert,
	}
	place := count
	place.Earlier, place.Counts, place.Places, place.Ranges, place.Each = count.Counts, 0, take(4*rows*k), take(8*routedExperts*4), rows/4
	side := work.Side{Counts: count.Counts, Step: 1, Rows: rows * k}
	all = append(all, work.Routing{Does: work.Sorts, Sort: count}, work.Routing{Does: work.Sorts, Sort: place}, work.Routing{Does: work.Measures, Measure: work.Measure{
		Out: side, In: side, Spans: take(2 * work.SpanSize * routedExperts), Verdict: count.Verdict, Ranks: routedExperts, Record: size,
	}})

	s := work.Scatter{From: work.Tokens{Values: values, Rows: rows}, Places: place.Places, Rows: rows, Fanout: k, Vectors: size / 32, Scales: 1}
	for _, flags := range []uint32{work.Quantizes | work.Rounds, work.Converts | work.FNUZ} {
		s.To = work.Tokens{
			Values: work.View{At: take(taken * size / 2), Stride: size / 2}, Scales: work.View{At: take(4 * taken), Stride: 4},
			Origin: work.View{At: take(4 * taken), Stride: 4}, Rows: taken, BlockRows: work.Nowhere,
		}
		s.Flags = flags
		all = append(all, work.Routing{Does: work.Scatters, Scatter: s})
		s.From, s.Places, s.Rows, s.Fanout = s.To, 0, taken, 1
	}
	return append(all, work.Routing{Does: work.Sums, Sum: work.Sum{
		Values: values, ToValues: work.View{At: take(rows * size), Stride: size}, Places: place.Places, Bias: values.At,
		Rows: rows, Sources: rows, Fanout: k, Vectors: size / 16,
	}})
}

// routesTokens wants of a device's many threads the very bits that one thread of the CPU gives.
func routesTokens(b *bench) {
	want, rng := b.pinned(room), rand.New(rand.NewPCG(31, 0))
	copy(want.Bytes[64<<10:room/2], reference.Elements[9].Normal(room/2, 7, 0))
	for i := range routedRows * routedChoices {
		binary.LittleEndian.PutUint64(want.Bytes[8*i:], uint64(rng.IntN(routedExperts+1)-1))
	}
	b.put(b.dst, want.Bytes)
	router, stream := must(b.NewRouter())(b), uintptr(0)
	defer router.Close()
	if sharer, ok := b.queue.(gpu.Sharer); ok {
		stream = sharer.Private()
	}
	for _, r := range routings(gpu.AddressOf(want.Bytes)) {
		kernel.RouteOnCPU(&r)
	}
	for _, r := range routings(b.dst) {
		require.NoError(b, router.Route(&r, stream))
	}
	b.launches++
	after := work.Launch{Serial: b.launches, Count: 1, Transfers: [work.MaxTransfers]work.Transfer{{Src: b.src, Dst: b.scalar, Size: 8, Piece: 128}}}
	require.NoError(b, b.queue.Run(&after, gpu.Stream{Own: true}))
	b.awaitEnd(&after)
	require.True(b, bytes.Equal(want.Bytes, b.get(b.dst, room)), "the experts' kernel gives other bits than on the CPU")
}
