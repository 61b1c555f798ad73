package coll

import (
	"flag"
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/wire"
)

func TestMain(m *testing.M) {
	_ = flag.Set("rapid.seed", "1") // the command line may still change it
	os.Exit(m.Run())
}

// piece is a range of the buffer and the ranks whose input it holds.
type piece struct {
	offset, size uint64
	from         uint32
}

// play runs every rank's items in order over rings of bounded size, and
// returns what each rank stored.
func play(t *rapid.T, plans []gpu.Plan, slots int) [][]piece {
	n := len(plans)
	rings, stored := make([][]piece, n), make([][]piece, n) // ring r leads to rank r
	next, taken := make([]uint32, n), make([]uint64, n)
	for r, p := range plans {
		if p.Notices&gpu.GiveNotice != 0 {
			rings[(r+1)%n] = []piece{{}}
		}
	}
	for r, p := range plans {
		require.True(t, n == 1 || p.Notices&gpu.GiveNotice != 0 || p.Item(0).Does&(gpu.Give|gpu.Take) == gpu.Give, "rank %d waits before it gives", r)
		if takes, _ := p.Chunks(); p.Notices&(gpu.TakeNotice|gpu.OweNotice) != 0 {
			require.Len(t, rings[r], 1)
			taken[r]++
		} else {
			require.True(t, n == 1 || takes > 0, "rank %d compares nothing", r)
		}
	}
	for moved := true; moved; {
		moved = false
		for r := range plans {
			to := (r + 1) % n
			for ; next[r] < plans[r].Items; next[r]++ {
				it := plans[r].Item(next[r])
				takes, gives := it.Does&gpu.Take != 0, it.Does&gpu.Give != 0
				if (takes && taken[r] == uint64(len(rings[r]))) || (gives && len(rings[to])-int(taken[to]) == slots) {
					break
				}
				p := piece{it.Offset, it.Size, 0}
				if takes {
					require.Equal(t, taken[r], it.Taken)
					p = rings[r][it.Taken]
					require.Equal(t, [2]uint64{it.Offset, it.Size}, [2]uint64{p.offset, p.size})
					taken[r]++
				}
				if it.Does&gpu.Load != 0 {
					require.Zero(t, p.from&(1<<r), "a rank contributed twice")
					require.True(t, it.Size == 0 || (it.Offset >= plans[r].SrcStart && it.Offset+it.Size <= plans[r].SrcStart+plans[r].SrcLen))
					p.from |= 1 << r
				}
				if gives {
					require.EqualValues(t, len(rings[to]), it.Given)
					rings[to] = append(rings[to], p)
				}
				if it.Does&gpu.Store != 0 && it.Size > 0 {
					stored[r] = append(stored[r], p)
				}
				moved = true
			}
		}
	}
	for r, p := range plans {
		require.Equal(t, p.Items, next[r], "rank %d is deadlocked", r)
		takes, gives := p.Chunks()
		require.Equal(t, [2]int{len(rings[r]), len(rings[(r+1)%n])}, [2]int{int(takes), int(gives)})
	}
	return stored
}

func TestSchedulesEndAndCoverEveryByteOnce(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		size := rapid.OneOf(rapid.Just(2), rapid.IntRange(1, 16)).Draw(t, "ranks") // two have a schedule of their own
		g := wire.Geometry{Slots: rapid.Uint32Range(2, 12).Draw(t, "slots"), SlotSize: 4096 << rapid.IntRange(2, 6).Draw(t, "slot size")}
		count := rapid.Uint64Range(1, 400_000).Draw(t, "count")
		root := rapid.IntRange(0, size-1).Draw(t, "root")
		collective := rapid.IntRange(0, 4).Draw(t, "collective")

		const src, dst = 1 << 40, 1 << 41
		plans := make([]gpu.Plan, size)
		for r := range plans {
			pl := place{r, size, g}
			plans[r] = []gpu.Plan{
				pl.allReduce(src, dst, count, wire.Float64, wire.Sum),
				pl.broadcast(src, dst, count, wire.Uint8, root),
				pl.allGather(src, dst, count, wire.Uint8),
				pl.reduceScatter(src, dst, count, wire.Float64, wire.Sum),
				pl.reduce(src, dst, count, wire.Float64, wire.Sum, root),
			}[collective]
			require.LessOrEqual(t, plans[r].Piece, uint64(g.SlotSize))
		}
		everyone, gathered := uint32(1)<<size-1, uint64(size)*count
		for r, pieces := range play(t, plans, int(g.Slots)) {
			ends := map[uint64]uint64{}
			for _, p := range pieces {
				ends[p.offset] = p.offset + p.size
				require.Equal(t, []uint32{everyone, 1 << root, 1 << (p.offset / count), everyone, everyone}[collective], p.from)
				require.True(t, plans[r].Element.Bits == 0 || p.size%8 == 0, "an element was split")
			}
			kept := [][2]uint64{{0, 8 * count}, {0, count}, {0, gathered}, {8 * count * uint64(r), 8 * count}, {0, map[bool]uint64{true: 8 * count}[r == root]}}[collective]
			require.Equal(t, kept, [2]uint64{plans[r].DstStart, plans[r].DstLen})
			end := kept[0]
			for range pieces {
				require.Contains(t, ends, end)
				end = ends[end]
			}
			require.Equal(t, kept[0]+kept[1], end)
		}
	})
}

// Rings hold nothing here, so a send and its receive must be in running launches at once.
func TestExchangesOfAnySizeEnd(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		size := rapid.IntRange(2, 16).Draw(t, "ranks")
		transfers := make([][]Transfer, size)
		for i := range uint64(rapid.IntRange(1, 900).Draw(t, "messages")) {
			from, to := rapid.IntRange(0, size-1).Draw(t, "from"), rapid.IntRange(0, size-1).Draw(t, "to")
			transfers[from] = append(transfers[from], Transfer{to, true, 1 << 20, i + 1})
			transfers[to] = append(transfers[to], Transfer{from, false, 1<<30 + i<<10, i + 1})
		}
		waiting, running := make([][]move, size), make([][]gpu.Leg, size)
		for r := range size {
			s := sorter{counts: map[gpu.Way]uint64{}}
			require.NoError(t, s.sort(place{r, size, geometry}, nil, transfers[r]))
			waiting[r] = s.moves
		}
		for moved := true; moved; {
			moved = false
			for r := range size {
				if len(running[r]) == 0 && len(waiting[r]) > 0 {
					x := new(gpu.Exchange)
					waiting[r] = pack(x, geometry, waiting[r])
					running[r], moved = x.Legs[:x.Count], true
				}
				running[r] = slices.DeleteFunc(running[r], func(l gpu.Leg) bool {
					peer := l.Way.Peer()
					if peer == r {
						return true
					}
					i := slices.IndexFunc(running[peer], func(m gpu.Leg) bool { return m.Way == gpu.WayOf(r, !l.Way.Sends()) && m.Size == l.Size })
					if i >= 0 {
						running[peer], moved = slices.Delete(running[peer], i, i+1), true
					}
					return i >= 0
				})
				moved = moved || (len(running[r]) == 0 && len(waiting[r]) > 0)
			}
		}
		require.Empty(t, slices.Concat(running...), "the ranks are deadlocked")
	})
}

func TestRoutesPinABoundedAmount(t *testing.T) {
	for size := 2; size <= 1025; size++ {
		for _, whole := range []wire.Geometry{geometry, localGeometry, ipcGeometry} {
			g := routeGeometry(whole, size-1)
			require.LessOrEqual(t, (size-1)*int(g.Slots*g.SlotSize), 64<<20, size)
		}
	}
	for size, want := range map[int]wire.Geometry{5: geometry, 6: {Slots: 16, SlotSize: 512 << 10}, 64: {Slots: 8, SlotSize: 128 << 10}, 65_536: {Slots: 4, SlotSize: 16 << 10}} {
		require.Equal(t, want, routeGeometry(geometry, size-1))
	}
}

// Ranks of different releases must cut alike.
func TestScheduleIsPinned(t *testing.T) {
	pl := place{1, 3, wire.Geometry{Slots: 32, SlotSize: 512 << 10}}
	for count, want := range map[uint64][4]uint64{
		1:          {16, 128, 1, 1},
		100_003:    {133_344, 66_688, 1, 2},
		10_000_019: {13_333_360, 512_896, 2, 13},
	} {
		p := pl.allReduce(0, 0, count, wire.Float32, wire.Sum)
		require.Equal(t, want, [4]uint64{p.Segment, p.Piece, uint64(p.Rounds), uint64(p.Width)})
	}
	pl.rank, pl.size = 0, 2
	for count, want := range map[uint64][3]uint64{1: {16, 2, 1}, 256: {1024, 2, 1}, 257: {528, 2, 2}} {
		p := pl.allReduce(0, 0, count, wire.Float32, wire.Sum)
		taken, given := p.Chunks()
		require.Equal(t, want, [3]uint64{p.Segment, taken, given})
	}
}
