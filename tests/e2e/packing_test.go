package e2e

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"net"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
	"github.com/hetlink/hetlink/tests/reference"
)

// packedShares runs f, and returns the share of its bytes that each rank has sent on a lane. What all have saved in sending, they must have saved in receiving.
func (j *job) packedShares(lane string, f func()) (shares []float64) {
	j.Helper()
	count := func(r *harness.Rank, way string) (raw, wire float64) {
		return float64(j.metric(r, fmt.Sprintf("hetlink_%s_bytes_total{lane=%q}", way, lane))), float64(j.metric(r, fmt.Sprintf("hetlink_%s_wire_bytes_total{lane=%q}", way, lane)))
	}
	var before [][2]float64
	for _, r := range j.ranks {
		raw, wire := count(r, "sent")
		before = append(before, [2]float64{raw, wire})
	}
	f()
	unmatched := 0.
	for i, r := range j.ranks {
		raw, wire := count(r, "sent")
		require.Greater(j, raw, before[i][0], "rank %d has sent nothing", i)
		rawIn, wireIn := count(r, "received")
		shares, unmatched = append(shares, (wire-before[i][1])/(raw-before[i][0])), unmatched+raw-wire-(rawIn-wireIn)
	}
	require.Zero(j, unmatched)
	return shares
}

func (j *job) packsTo(lane string, most float64, f func()) {
	j.Helper()
	for i, share := range j.packedShares(lane, f) {
		require.Less(j, share, most, "rank %d", i)
	}
}

// sendsRound has every rank send its data to the next.
func (j *job) sendsRound(data func(rank int) []byte) {
	j.Helper()
	n := len(j.ranks)
	inputs, wants := make([][]byte, n), make([][]byte, n)
	for i := range n {
		inputs[i] = data(i)
		wants[(i+1)%n] = inputs[i]
	}
	j.each("a send", inputs, wants, func(i int, r *harness.Rank, from, to uint64) harness.Pending {
		j.ok(r.Call("ncclGroupStart"))
		j.ok(r.Call("ncclSend", from, len(inputs[i]), uint8s.Code, (i+1)%n, r.Comm, r.Stream))
		j.ok(r.Call("ncclRecv", to, len(wants[i]), uint8s.Code, (i+n-1)%n, r.Comm, r.Stream))
		return r.Call("ncclGroupEnd")
	})
}

func TestEveryKindOfRankReadsWhatTheOthersPack(t *testing.T) {
	t.Parallel()
	j := newJob(t, harness.Lanes("tcp"), "HETLINK_PACK=on")
	j.add(harness.SimCUDA, byCopies...)
	j.join(harness.SimCUDA, harness.SimROCm6, harness.SimXPU, harness.Host)
	j.packsTo("tcp", 0.5, func() { j.allReduce(float32s, 500_003, sum, layouts[1]) })
	j.packsTo("tcp", 0.8, func() { j.allReduce(bfloats, 1_000_003, sum, layouts[2]) })
	j.packsTo("tcp", 0.8, func() { j.sendsRound(func(rank int) []byte { return reference.HardBlocks(1_500_001, rank) }) })
	j.packsTo("tcp", 0.02, func() { j.sendsRound(func(int) []byte { return make([]byte, 2<<20) }) })
	require.Equal(t, []float64{1, 1, 1, 1, 1}, j.packedShares("tcp", func() { j.allGather(uint8s, 300_007, layout{}) }), "noise goes raw")
	require.Equal(t, []float64{1, 1, 1, 1, 1}, j.packedShares("tcp", func() { j.allReduce(float32s, 16_000, sum, layout{}) }), "so does a short call")
	j.finish()
}

// Without a wire between them, a CPU unpacks more slowly than a kernel sends raw.
func TestWhoPacksByDefault(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		lane, env string
		kinds     []harness.Kind
		packs     []bool
	}{
		{"tcp", "", mixed, []bool{true, false, false}},
		{"shm", "", mixed, []bool{true, false, false}},
		{"ipc", "HETLINK_PACK=on", []harness.Kind{harness.SimCUDA, harness.SimCUDA}, []bool{false, false}},
		{"tcp", "HETLINK_PACK=off", mixed[1:], []bool{false, false}},
		{"tcp", "HETLINK_ENCRYPT=on", mixed[1:], []bool{false, false}},
	} {
		t.Run(c.lane+" "+c.env, func(t *testing.T) {
			j := newJob(t, harness.Lanes(c.lane), c.env).join(c.kinds...)
			for i, share := range j.packedShares(c.lane, func() { j.sendsRound(func(int) []byte { return reference.Autocast(9<<20, 1) }) }) {
				require.InDelta(t, map[bool]float64{true: 0.37, false: 1}[c.packs[i]], share, 0.01, "rank %d", i)
			}
			j.carried(c.lane, 9<<20)
			status := j.status()
			require.Equal(t, c.packs[0], bytes.Contains([]byte(status), []byte("after packing: sent 3.5 MB, received")), status)
			j.finish()
		})
	}
}

func TestCPUsPackAcrossACable(t *testing.T) {
	t.Parallel()
	j := newJob(t)
	ends := j.newHosts(2)
	cable(ends[0], ends[1], 0, 0, ipv4)
	for _, h := range ends {
		h.add(harness.Host)
	}
	j.join().packsTo("tcp", 0.4, func() { j.sendsRound(func(int) []byte { return reference.Autocast(9<<20, 1) }) })
}

// A ring of several rounds starts with blocks for packing, which end at a raw chunk.
func TestLongRingIsRightWhenItsSpareBlocksEnd(t *testing.T) {
	t.Parallel()
	j := newJob(t, harness.Lanes("tcp"), "HETLINK_PACK=on", algorithm("ring")).join(harness.SimCUDA, harness.SimROCm6, harness.SimXPU)
	require.Equal(t, []float64{1, 1, 1}, j.packedShares("tcp", func() { j.allGather(uint8s, 9<<20+7, layout{}) }))
	j.finish()
}

func TestRankThatDoesNotPackStillUnpacks(t *testing.T) {
	j := newJob(t, harness.Lanes("tcp"))
	j.add(harness.SimCUDA, "HETLINK_PACK=off")
	j.add(harness.SimROCm6, "HETLINK_PACK=on")
	shares := j.join().packedShares("tcp", func() { j.allReduce(float32s, 100_003, sum, layout{}) })
	require.True(t, shares[0] == 1 && shares[1] < 0.5, shares)
}

func TestIslandsPackBetweenThem(t *testing.T) {
	t.Parallel()
	j := newJob(t, harness.Lanes("tcp"), "HETLINK_PACK=on").joinIslands("ccrr")
	j.packsTo("tcp", 0.5, func() { j.allReduce(float32s, 1_000_003, sum, layout{}) })
	j.finishIslands("ccrr")
}

func TestGraphsPackWhateverEachReplayHas(t *testing.T) {
	const size = 400_000
	j := newJob(t, harness.Lanes("tcp"), "HETLINK_PACK=on").join(harness.SimCUDA, harness.SimROCm6)
	var buffers, graphs []uint64
	for i, r := range j.ranks {
		buffers = append(buffers, j.upload(r, make([]byte, 2*size)))
		graphs = append(graphs, j.capture(r, func() {
			j.ok(r.Call("ncclAllGather", buffers[i]+uint64(i*size), buffers[i], size, uint8s.Code, r.Comm, r.Stream))
		}))
	}
	for _, turn := range []struct {
		data  []byte
		share float64
	}{{reference.Autocast(2*size, 1), 0.37}, {noise(2*size, 1), 1}, {make([]byte, 2*size), 0.02}} {
		require.InDeltaSlice(t, []float64{turn.share, turn.share}, j.packedShares("tcp", func() {
			for i, r := range j.ranks {
				require.NoError(t, r.Put(buffers[i]+uint64(i*size), turn.data[i*size:][:size]))
				j.driver(r, "GraphLaunch", graphs[i], r.Stream)
			}
			for i, r := range j.ranks {
				j.holds(r, buffers[i], turn.data, "a replay")
			}
		}), 0.01)
	}
}

func TestChannelsPackGPUAndHostBuffers(t *testing.T) {
	j := newJob(t, harness.Lanes("tcp"), "HETLINK_PACK=on")
	a, b := j.connect(j.add(harness.SimCUDA), j.add(harness.Host))
	data := reference.Autocast(3_000_001, 1)
	j.packsTo("tcp", 0.4, func() {
		j.deliver(a, b, j.upload(a.Rank, data), data)
		j.deliver(b, a, j.upload(b.Rank, data), data)
	})
}

// The lines are read while they arrive, so unpacking must not write a flag before its data.
func TestNetPluginPacks(t *testing.T) {
	j := newJob(t, harness.Lanes("tcp"), "HETLINK_PACK=on")
	ends := j.net("lines", newestNet)
	j.netCarried(ends, "tcp")
	wire := ends[0].total(`hetlink_sent_wire_bytes_total{lane="tcp"}`)
	require.Equal(t, wire, ends[1].total(`hetlink_received_wire_bytes_total{lane="tcp"}`))
	require.True(t, 0 < wire && wire < ends[0].total("moved")*9/10, wire)
}

func TestDamagedPackingIsAnErrorThatNamesItsSender(t *testing.T) {
	// Every block of this has one head, which a wider one then replaces.
	ones := bytes.Repeat(binary.LittleEndian.AppendUint32(nil, 0x3f800000), 1<<18)
	heads, wider := bytes.Repeat([]byte{0x7f, 0}, 8), bytes.Repeat([]byte{0x7f, 0xff}, 8)
	for _, kinds := range [][2]harness.Kind{{harness.SimCUDA, harness.SimROCm6}, {harness.SimCUDA, harness.Host}, {harness.Host, harness.SimCUDA}} {
		t.Run(fmt.Sprint(kinds), func(t *testing.T) {
			j := newJob(t, harness.Lanes("tcp"), "HETLINK_PACK=on")
			x := j.newProxy(func(_, _ *net.TCPConn) meddle {
				return func(b []byte) (int, func()) { return copy(b, bytes.ReplaceAll(b, heads, wider)), nil }
			})
			from, to := x.add(kinds[0]), x.add(kinds[1])
			j.join()
			source, result := j.upload(from, ones), j.upload(to, make([]byte, len(ones)))
			from.Call("ncclBroadcast", source, source, len(ones), uint8s.Code, 0, from.Comm, from.Stream)
			j.failedCall(to, to.Call("ncclBroadcast", result, result, len(ones), uint8s.Code, 0, to.Comm, to.Stream), remoteError, `rank 0 .*a packed chunk is damaged`)
			j.ok(to.Call("ncclCommAbort", to.Comm))
		})
	}
}

func TestSimulatedRDMAWritesPackedChunksInPlace(t *testing.T) {
	j := withRDMA(t).join(harness.SimCUDA, harness.SimROCm6)
	j.packsTo("rdma", 0.4, func() { j.sendsRound(func(rank int) []byte { return reference.Autocast(9<<20, rank) }) })
	for _, r := range j.ranks {
		require.Greater(t, j.metric(r, directToHost), uint64(3<<20))
	}
}
