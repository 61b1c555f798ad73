package sched

import (
	"flag"
	"os"
	"os/exec"
	"path"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/hetlink/hetlink/core/internal/gpu/work"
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

// play runs every rank's items in order over FIFOs of bounded size, and
// returns what each rank stored.
func play(t *rapid.T, rings []ring, slots int) [][]piece {
	n := len(rings)
	fifos, stored := make([][]piece, n), make([][]piece, n) // FIFO r leads to rank r
	next, taken := make([]uint32, n), make([]uint64, n)
	for r, p := range rings {
		if p.Notices&work.GiveNotice != 0 {
			fifos[(r+1)%n] = []piece{{}}
		}
	}
	for r, p := range rings {
		require.True(t, n == 1 || p.Notices&work.GiveNotice != 0 || p.Item(0).Does&(work.Give|work.Take) == work.Give, "rank %d waits before it gives", r)
		if takes, _ := p.Chunks(); p.Notices&(work.TakeNotice|work.OweNotice) != 0 {
			require.Len(t, fifos[r], 1)
			taken[r]++
		} else {
			require.True(t, n == 1 || takes > 0, "rank %d compares nothing", r)
		}
	}
	for moved := true; moved; {
		moved = false
		for r := range rings {
			to := (r + 1) % n
			for ; next[r] < rings[r].Items; next[r]++ {
				it := rings[r].Item(next[r])
				takes, gives := it.Does&work.Take != 0, it.Does&work.Give != 0
				if (takes && taken[r] == uint64(len(fifos[r]))) || (gives && len(fifos[to])-int(taken[to]) == slots) {
					break
				}
				p := piece{it.Offset, it.Size, 0}
				if takes {
					require.Equal(t, taken[r], it.Taken)
					p = fifos[r][it.Taken]
					require.Equal(t, [2]uint64{it.Offset, it.Size}, [2]uint64{p.offset, p.size})
					taken[r]++
				}
				if it.Does&work.Load != 0 {
					require.Zero(t, p.from&(1<<r), "a rank contributed twice")
					require.True(t, it.Size == 0 || (it.Offset >= rings[r].SrcStart && it.Offset+it.Size <= rings[r].SrcStart+rings[r].SrcLen))
					p.from |= 1 << r
				}
				if gives {
					require.EqualValues(t, len(fifos[to]), it.Given)
					fifos[to] = append(fifos[to], p)
				}
				if it.Does&work.Store != 0 && it.Size > 0 {
					stored[r] = append(stored[r], p)
				}
				moved = true
			}
		}
	}
	for r, p := range rings {
		require.Equal(t, p.Items, next[r], "rank %d is deadlocked", r)
		takes, gives := p.Chunks()
		require.Equal(t, [2]int{len(fifos[r]), len(fifos[(r+1)%n])}, [2]int{int(takes), int(gives)})
	}
	return stored
}

// defaults are the sizes between hosts.
var defaults = ChooseSizes([]wire.Member{{}}, false)

// ring is a step's, with the sizes of its buffers.
type ring struct {
	work.Ring
	SrcLen, DstLen uint64
}

func ringOf(t require.TestingT, topology *Topology, call Call) ring {
	c, err := topology.Check(call)
	require.NoError(t, err)
	var s Schedule
	require.NoError(t, s.Collective(topology, c, Choice{by: named("ring")}))
	require.Len(t, s.Steps, 1)
	return ring{s.Steps[0].Ring, s.Steps[0].Transfers[work.ToNext].Size, s.Steps[0].Transfers[work.FromPrev].Size}
}

func TestRingsEndAndCoverEveryByteOnce(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		size := rapid.OneOf(rapid.Just(2), rapid.IntRange(1, 16)).Draw(t, "ranks") // two have steps of their own
		g := defaults
		g.Geometry = wire.Geometry{Slots: rapid.Uint32Range(2, 12).Draw(t, "slots"), SlotSize: 4096 << rapid.IntRange(2, 6).Draw(t, "slot size")}
		g.MinChunk = 128 << rapid.IntRange(4, 10).Draw(t, "least chunk")
		count := rapid.Uint64Range(1, 400_000).Draw(t, "count")
		root := rapid.IntRange(0, size-1).Draw(t, "root")
		collective := rapid.IntRange(0, 4).Draw(t, "collective")
		call := []Call{
			{Kind: wire.AllReduce, Type: wire.Float64}, {Kind: wire.Broadcast, Type: wire.Uint8, Root: root}, {Kind: wire.AllGather, Type: wire.Uint8},
			{Kind: wire.ReduceScatter, Type: wire.Float64}, {Kind: wire.Reduce, Type: wire.Float64, Root: root},
		}[collective]
		call.Src, call.Dst, call.Count = srcAt, dstAt, count
		rings := make([]ring, size)
		for r := range rings {
			rings[r] = ringOf(t, &Topology{Rank: r, Size: size, Sizes: g}, call)
			require.LessOrEqual(t, rings[r].Piece, g.SlotSize)
		}
		everyone, gathered := uint32(1)<<size-1, uint64(size)*count
		for r, pieces := range play(t, rings, int(g.Slots)) {
			ends := map[uint64]uint64{}
			for _, p := range pieces {
				ends[p.offset] = p.offset + p.size
				require.Equal(t, []uint32{everyone, 1 << root, 1 << (p.offset / count), everyone, everyone}[collective], p.from)
				require.True(t, call.Type == wire.Uint8 || p.size%8 == 0, "an element was split")
			}
			kept := [][2]uint64{{0, 8 * count}, {0, count}, {0, gathered}, {8 * count * uint64(r), 8 * count}, {0, map[bool]uint64{true: 8 * count}[r == root]}}[collective]
			require.Equal(t, kept, [2]uint64{rings[r].DstStart, rings[r].DstLen})
			end := kept[0]
			for range pieces {
				require.Contains(t, ends, end)
				end = ends[end]
			}
			require.Equal(t, kept[0]+kept[1], end)
		}
	})
}

func TestRingHalvesASegmentOnlyWhereThatSparesAThread(t *testing.T) {
	shared := ChooseSizes([]wire.Member{{Address: wire.Address{Lanes: wire.OffersSHM}}}, true)
	piece := func(sizes wire.Sizes, segment uint64) uint32 {
		return ringOf(t, &Topology{Size: 2, Sizes: sizes}, Call{Kind: wire.AllGather, Type: wire.Uint8, Src: srcAt, Dst: dstAt, Count: segment}).Piece
	}
	for segment, overTCP := range map[uint64]uint32{32 << 10: 32 << 10, 48 << 10: 24 << 10, 64 << 10: 32 << 10, 96 << 10: 96 << 10} {
		require.Equal(t, overTCP, piece(defaults, segment))
		require.EqualValues(t, segment, piece(shared, segment))
	}
	// In a swap, one block might overwrite the half that another has yet to send.
	sum := ringOf(t, &Topology{Size: 2, Sizes: defaults}, Call{Kind: wire.AllReduce, Type: wire.Float32, Src: srcAt, Dst: srcAt, Count: 12 << 10})
	require.EqualValues(t, 48<<10, sum.Piece)
}

// FIFOs hold nothing here, so a send and its receive must be in running launches at once.
func TestExchangesOfAnySizeEnd(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		size := rapid.IntRange(2, 16).Draw(t, "ranks")
		transfers := make([][]Transfer, size)
		for i := range uint64(rapid.IntRange(1, 900).Draw(t, "messages")) {
			from, to := rapid.IntRange(0, size-1).Draw(t, "from"), rapid.IntRange(0, size-1).Draw(t, "to")
			transfers[from] = append(transfers[from], Transfer{to, true, 1 << 20, i + 1})
			transfers[to] = append(transfers[to], Transfer{from, false, 1<<30 + i<<10, i + 1})
		}
		waiting, running := make([][]Step, size), make([][]work.Transfer, size)
		for r := range size {
			topology, g, s := &Topology{Rank: r, Size: size, Sizes: defaults}, new(Group), new(Schedule)
			require.NoError(t, g.Sort(topology, transfers[r], nil))
			require.Zero(t, g.Untangle(false))
			s.Group(topology, g, 0, 0)
			waiting[r] = s.Steps
		}
		for moved := true; moved; {
			moved = false
			for r := range size {
				if len(running[r]) == 0 && len(waiting[r]) > 0 {
					running[r], waiting[r], moved = slices.Clone(waiting[r][0].Transfers), waiting[r][1:], true
					require.LessOrEqual(t, len(running[r]), work.MaxTransfers)
				}
				running[r] = slices.DeleteFunc(running[r], func(l work.Transfer) bool {
					peer := l.Way.Peer()
					if peer == r {
						return true
					}
					i := slices.IndexFunc(running[peer], func(m work.Transfer) bool { return m.Way == work.WayOf(r, !l.Way.Sends()) && m.Size == l.Size })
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

func TestConnectorsPinABoundedAmount(t *testing.T) {
	geometry := defaults.Geometry
	for size := 2; size <= 1025; size++ {
		for _, whole := range []wire.Geometry{geometry, {Slots: 32, SlotSize: 256 << 10}, {Slots: 64, SlotSize: 256 << 10}} {
			g := shareOut(whole, size-1)
			require.LessOrEqual(t, (size-1)*int(g.Slots*g.SlotSize), 64<<20, size)
		}
	}
	for size, want := range map[int]wire.Geometry{5: geometry, 6: {Slots: 16, SlotSize: 512 << 10}, 64: {Slots: 8, SlotSize: 128 << 10}, 65_536: {Slots: 4, SlotSize: 16 << 10}} {
		require.Equal(t, want, shareOut(geometry, size-1))
	}
}

func TestRingCutsIntoEvenPieces(t *testing.T) {
	sum := func(rank, size int, count uint64) ring {
		return ringOf(t, &Topology{Rank: rank, Size: size, Sizes: defaults}, Call{Kind: wire.AllReduce, Src: srcAt, Dst: dstAt, Count: count, Type: wire.Float32})
	}
	for count, want := range map[uint64][4]uint64{
		1:          {16, 128, 1, 1},
		100_003:    {133_344, 66_688, 1, 2},
		10_000_019: {13_333_360, 512_896, 2, 13},
	} {
		p := sum(1, 3, count)
		require.Equal(t, want, [4]uint64{p.Segment, uint64(p.Piece), uint64(p.Rounds), uint64(p.Width)})
	}
	for count, want := range map[uint64][3]uint64{1: {4, 1, 1}, 16_383: {65_532, 1, 1}, 16_384: {32_768, 2, 2}} {
		p := sum(0, 2, count)
		taken, given := p.Chunks()
		require.Equal(t, want, [3]uint64{p.Segment, taken, given})
	}
}

func TestSchedulesNeedNoAllocation(t *testing.T) {
	topology, s, g := amongIslands([][]int{{0, 2, 5}, {1}, {3, 4}}, 0), new(Schedule), new(Group)
	transfers := []Transfer{{2, true, srcAt, 100}, {2, false, srcAt, 100}, {1, true, dstAt, 1 << 20}}
	require.Zero(t, testing.AllocsPerRun(10, func() {
		for _, kind := range kinds {
			for _, count := range [...]uint64{0, 1, 100_003, 10_000_019} {
				if c, err := topology.Check(Call{Kind: kind, Src: srcAt, Dst: dstAt, Count: count}); err != nil || s.Collective(topology, c, topology.Choose(c)) != nil {
					t.Fail()
				}
			}
		}
		if g.Sort(topology, transfers, func(work.Way) bool { return false }) != nil || g.Untangle(false) == 0 {
			t.Fail()
		}
		s.Group(topology, g, 0, scratchAt)
	}))
}

func TestPackageImportsNoIO(t *testing.T) {
	out, err := exec.Command("go", "list", "-deps", ".").Output()
	require.NoError(t, err)
	require.Equal(t, []string{"fault", "wire", "work", "span", "sched"}, func() (ours []string) {
		for _, name := range strings.Fields(string(out)) {
			if strings.Contains(name, "hetlink") {
				ours = append(ours, path.Base(name))
			}
		}
		return ours
	}())
}

// A library's receive would not wait for a send that the FIFO carries.
func TestSwapInPlaceGoesFromACopyIfALibraryHasEitherWay(t *testing.T) {
	topology, g := amongIslands([][]int{{0, 1}, {2}}, 0), new(Group)
	for direct, room := range map[[2]bool]uint64{{true, true}: 0, {true, false}: 1024, {false, true}: 1024, {false, false}: 1024} {
		require.NoError(t, g.Sort(topology, []Transfer{{1, true, srcAt, 1024}, {1, false, srcAt, 1024}}, func(way work.Way) bool { return direct[way%2] }))
		require.Equal(t, room, g.Untangle(true), direct)
	}
}
