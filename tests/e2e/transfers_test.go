package e2e

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
	"github.com/hetlink/hetlink/tests/reference"
)

// everyone has two of one vendor side by side, so that all lanes mix by default.
var everyone = []harness.Kind{harness.SimCUDA, harness.SimCUDA, harness.SimROCm6, harness.SimXPU, harness.Host}

// each has every rank make a call on its own input, and checks its result and the guards round it.
func (j *job) each(what any, inputs, wants [][]byte, call func(i int, r *harness.Rank, from, to uint64) harness.Pending) {
	j.Helper()
	guard := noise(j.margin(3), 9)
	var sources, results []uint64
	var calls []harness.Pending
	for i, r := range j.ranks {
		sources = append(sources, j.upload(r, slices.Concat(guard, inputs[i])))
		results = append(results, j.upload(r, slices.Concat(guard, make([]byte, len(wants[i])), guard)))
	}
	for i, r := range j.ranks {
		calls = append(calls, call(i, r, sources[i]+uint64(len(guard)), results[i]+uint64(len(guard))))
	}
	for i, r := range j.ranks {
		j.ok(calls[i])
		j.holds(r, results[i], slices.Concat(guard, wants[i], guard), what)
	}
	for i, r := range j.ranks {
		j.ok(r.Send(harness.Here, "free", sources[i]))
		j.ok(r.Send(harness.Here, "free", results[i]))
	}
}

func (j *job) onlyAt(root int, data []byte) [][]byte {
	all := make([][]byte, len(j.ranks))
	all[root] = data
	return all
}

func (j *job) reduceAndReduceScatter(e reference.Element, count, op, root int) {
	j.Helper()
	inputs, want := e.Problem(e.Exact, len(j.ranks), len(j.ranks)*count, op)
	j.each("a reduce-scatter of "+e.Name, inputs, slices.Collect(slices.Chunk(want, count*e.Size)), func(_ int, r *harness.Rank, from, to uint64) harness.Pending {
		return r.Call("ncclReduceScatter", from, to, count, e.Code, op, r.Comm, r.Stream)
	})
	j.each("a reduce of "+e.Name, inputs, j.onlyAt(root, want), func(_ int, r *harness.Rank, from, to uint64) harness.Pending {
		return r.Call("ncclReduce", from, to, len(j.ranks)*count, e.Code, op, root, r.Comm, r.Stream)
	})
}

func (j *job) gatherAndScatter(count, root int) {
	j.Helper()
	parts := j.noise(2 * count)
	for function, sides := range map[string][2][][]byte{
		"ncclGather": {parts, j.onlyAt(root, slices.Concat(parts...))}, "ncclScatter": {j.onlyAt(root, slices.Concat(parts...)), parts},
	} {
		j.each(function, sides[0], sides[1], func(i int, r *harness.Rank, from, to uint64) harness.Pending {
			if r.UsesOneCCL() {
				return r.SpellOut(function == "ncclGather", from, to, 2*count, i, root, len(j.ranks))
			}
			return r.Call(function, from, to, count, float16s.Code, root, r.Comm, r.Stream)
		})
	}
}

// allToAll has rank i send sizes(i, k) bytes to rank k, by whichever call its number picks.
func (j *job) allToAll(sizes func(from, to int) int, even bool) {
	j.Helper()
	n := len(j.ranks)
	inputs, wants := make([][]byte, n), make([][]byte, n)
	var counts, offsets [2][][]any // to send and to receive, by rank
	for side := range counts {
		counts[side], offsets[side] = make([][]any, n), make([][]any, n)
	}
	for from := range n {
		for to := range n {
			j.messages++
			part := noise(sizes(from, to), j.messages)
			counts[0][from], offsets[0][from] = append(counts[0][from], len(part)), append(offsets[0][from], len(inputs[from]))
			counts[1][to], offsets[1][to] = append(counts[1][to], len(part)), append(offsets[1][to], len(wants[to]))
			inputs[from], wants[to] = append(inputs[from], part...), append(wants[to], part...)
		}
	}
	j.each("an all-to-all", inputs, wants, func(i int, r *harness.Rank, from, to uint64) harness.Pending {
		array := func(values []any) uint64 { return j.ok(r.Send(harness.Here, append([]any{"words", 8}, values...)...)) }
		switch {
		case even && i%3 < 2:
			return r.Call([]string{"ncclAlltoAll", "ncclAllToAll"}[i%3], from, to, sizes(0, 0), uint8s.Code, r.Comm, r.Stream)
		case r.Kind.OneCCL == harness.Preloaded && i%2 == 0:
			return r.Call("onecclAllToAllV", from, array(counts[0][i]), to, array(counts[1][i]), uint8s.Code, r.Comm, r.Stream)
		case i%2 == 0 && n <= 12 && !r.UsesOneCCL():
			return r.Call("ncclAllToAllv", from, array(counts[0][i]), array(offsets[0][i]), to, array(counts[1][i]), array(offsets[1][i]), e4m3s.Code, r.Comm, r.Stream)
		}
		r.Call("ncclGroupStart")
		for peer := range n {
			r.Call("ncclRecv", to+uint64(offsets[1][i][peer].(int)), counts[1][i][peer], uint8s.Code, peer, r.Comm, r.Stream)
			r.Call("ncclSend", from+uint64(offsets[0][i][peer].(int)), counts[0][i][peer], uint8s.Code, peer, r.Comm, r.Stream)
		}
		return r.Call("ncclGroupEnd")
	})
}

// skewed is traffic as from a router of experts: many pairs have none, and rank 1 gets most.
func skewed(seed uint64) func(from, to int) int {
	rng := rand.New(rand.NewPCG(seed, 0))
	return func(_, to int) int {
		return rng.IntN(2) * rng.IntN(map[bool]int{true: 3_000_000, false: 20_000}[to == 1])
	}
}

func (j *job) everyOtherCollective() {
	for i, count := range []int{1, 1021, 300_007} {
		root := i % len(j.ranks)
		j.reduceAndReduceScatter([]reference.Element{bfloats, float32s, int32s}[i], count, sum, root)
		j.gatherAndScatter(count, root)
		j.allToAll(func(int, int) int { return count }, true)
		j.allToAll(skewed(uint64(i)), false)
	}
}

func TestEveryOtherCollective(t *testing.T) {
	t.Parallel()
	onLanes(t, allLanes, func(j *job, lane string) {
		j.join(everyone...).everyOtherCollective()
		before := j.metric(j.ranks[1], harness.SentOn(lane))
		j.allToAll(func(from, to int) int {
			return map[[2]int]int{{1, 0}: 20_000_003, {0, 1}: 17_000_001, {4, 3}: 18_000_000}[[2]int{from, to}]
		}, false)
		require.InDelta(j, 20_000_003, j.metric(j.ranks[1], harness.SentOn(lane))-before, 1000)
		j.finish()
	})
	for _, kinds := range [][]harness.Kind{everyone[4:], everyone[3:4], everyone[2:4]} {
		j := newJob(t, "SIM_ONE_QUEUE=1").join(kinds...)
		j.everyOtherCollective()
		j.finish()
	}
}

func TestReductionsToSomeTakeEveryTypeAndOperation(t *testing.T) {
	j := newJob(t).join(everyone[1:]...)
	for i, e := range elements {
		for op := sum; op <= avg; op++ {
			j.reduceAndReduceScatter(e, 251, op, (i+op)%4)
		}
	}
	j.finish()
}

// An XPU rank on hetlink.h makes the same calls as the others on the NCCL API.
func TestCAPIReducesAndExchanges(t *testing.T) {
	const count = 50_021
	j := newJob(t).addIslands("ccx")
	id := j.ranks[0].Do("id").Text
	joins := []harness.Pending{j.ranks[0].Send(harness.Here, "init", 3, 0, id), j.ranks[1].Send(harness.Here, "init", 3, 1, id), j.ranks[2].Send(harness.Here, "join", 3, 2, id)}
	for i, r := range j.ranks {
		r.Comm = j.ok(joins[i])
	}
	inputs, want := int32s.Problem(int32s.Exact, 3, 3*count, avg)
	j.each("a reduce-scatter", inputs, slices.Collect(slices.Chunk(want, 4*count)), func(i int, r *harness.Rank, from, to uint64) harness.Pending {
		if i == 2 {
			return r.API("reduce_scatter", r.Comm, from, to, count, int32s.Code, avg, r.Stream)
		}
		return r.Call("ncclReduceScatter", from, to, count, int32s.Code, avg, r.Comm, r.Stream)
	})
	j.each("a reduce", inputs, j.onlyAt(2, want), func(i int, r *harness.Rank, from, to uint64) harness.Pending {
		if i == 2 {
			return r.API("reduce", r.Comm, from, to, 3*count, int32s.Code, avg, 2, r.Stream)
		}
		return r.Call("ncclReduce", from, 0, 3*count, int32s.Code, avg, 2, r.Comm, r.Stream)
	})
	j.each("an exchange", inputs, [][]byte{nil, inputs[2], inputs[0]}, func(i int, r *harness.Rank, from, to uint64) harness.Pending {
		if i == 2 {
			j.refused(r.API("exchange", r.Comm, 0, 1, r.Stream), apiArgument, "the array of transfers is NULL")
			return r.API("exchange", r.Comm, j.ok(r.Send(harness.Here, "words", 8, from, len(want), 1<<32|1, to, len(want), 0)), 2, r.Stream)
		}
		return r.Call([]string{"ncclSend", "ncclRecv"}[i], []uint64{from, to}[i], len(want), uint8s.Code, 2, r.Comm, r.Stream)
	})
}

func TestCollectivesInPlace(t *testing.T) {
	const count = 50_021
	j := newJob(t).join(mixed...)
	inputs, want := int32s.Problem(int32s.Exact, 3, 3*count, sum)
	var buffers []uint64
	for i, r := range j.ranks {
		buffers = append(buffers, j.upload(r, inputs[i]))
	}
	for i, r := range j.ranks {
		own := buffers[i] + uint64(4*count*i)
		r.Call("ncclReduceScatter", buffers[i], own, count, int32s.Code, sum, r.Comm, r.Stream)
		r.Call("ncclGather", own, buffers[i], count, int32s.Code, 1, r.Comm, r.Stream)
	}
	j.holds(j.ranks[1], buffers[1], want, "a reduce-scatter and a gather")
	j.finish()
}

// More transfers than one launch takes, to one peer and in order, while a third rank does nothing.
func TestManySendsInOneGroupOnTwoStreams(t *testing.T) {
	const messages, size = 70, 300_001
	eachLane(t, func(j *job, _ string) {
		j.join(harness.SimCUDA, harness.SimXPU, harness.Host)
		idle := j.holdings()[2]
		pair := &job{TB: j.TB, ranks: j.ranks[:2]}
		inputs := pair.noise(messages * size)
		pair.each("many sends", inputs, [][]byte{inputs[1], inputs[0]}, func(i int, r *harness.Rank, from, to uint64) harness.Pending {
			streams := []uint64{j.ok(r.Send(harness.Here, "stream")), r.Stream} // the one that is read comes second
			r.Call("ncclGroupStart")
			for _, function := range []string{"ncclSend", "ncclRecv"} {
				for k := range uint64(messages) {
					r.Call(function, map[string]uint64{"ncclSend": from, "ncclRecv": to}[function]+k*size, size, uint8s.Code, 1-i, r.Comm, streams[k%2])
				}
			}
			return r.Call("ncclGroupEnd")
		})
		require.Equal(j, idle, j.holdings()[2])
		j.finish()
	})
}

func (j *job) transfer(r *harness.Rank, function string, peer, size int) harness.Pending {
	return r.Call(function, j.upload(r, noise(size, 1)), size, uint8s.Code, peer, r.Comm, r.Stream)
}

func TestSenderThatExitsLosesNothing(t *testing.T) {
	onLanes(t, allLanes, func(j *job, _ string) {
		j.join(harness.SimCUDA, harness.Host, harness.SimCUDA, harness.Host)
		from, to := j.ranks[0], j.ranks[2]
		first := j.transfer(from, "ncclSend", 2, 8)
		j.ok(j.transfer(to, "ncclRecv", 0, 8))
		j.ok(first)
		j.ok(j.transfer(from, "ncclSend", 2, 3_000_001))
		require.NoError(j, from.Finish())
		at := j.ok(to.Send(harness.Here, "alloc", 3_000_001))
		j.ok(to.Call("ncclRecv", at, 3_000_001, uint8s.Code, 0, to.Comm, to.Stream))
		j.holds(to, at, noise(3_000_001, 1), "a send from a rank that is gone")
		j.failedCall(to, j.transfer(to, "ncclRecv", 0, 8), remoteError, `rank 0 \(cuda.* has left`)
	})
}

func TestSenderToAGatherNeedNotWaitForALateRank(t *testing.T) {
	eachLane(t, func(j *job, _ string) {
		j.join(harness.SimCUDA, harness.Host, harness.Host)
		parts, result := j.noise(8), j.upload(j.ranks[0], make([]byte, 24))
		var calls []harness.Pending
		for i, r := range j.ranks {
			if calls = append(calls, r.Call("ncclGather", j.upload(r, parts[i]), result, 8, uint8s.Code, 0, r.Comm, r.Stream)); i > 0 {
				j.ok(calls[i])
				j.ok(r.Call("ncclCommDestroy", r.Comm))
			}
		}
		j.ok(calls[0])
		j.holds(j.ranks[0], result, slices.Concat(parts...), "a gather")
	})
}

// The peer is no neighbour in the ring, and may never have been connected.
func TestTransferWithARankThatGoesIsAnError(t *testing.T) {
	for _, c := range []struct {
		function        string
		connected, kill bool
	}{{"ncclSend", false, false}, {"ncclRecv", false, false}, {"ncclRecv", false, true}, {"ncclSend", true, true}, {"ncclRecv", true, true}, {"ncclSend", true, false}} {
		for _, kind := range []harness.Kind{harness.Host, harness.SimROCm6} {
			t.Run(fmt.Sprint(c, kind), func(t *testing.T) {
				j := newJob(t).join(kind, harness.Host, harness.Host, harness.Host)
				r, peer := j.ranks[0], j.ranks[2]
				if c.connected {
					j.allToAll(func(int, int) int { return 8 }, true)
				}
				call := j.transfer(r, c.function, 2, 17<<20)
				time.Sleep(150 * time.Millisecond)
				if c.kill {
					peer.Kill()
				} else {
					require.NoError(t, peer.Finish())
				}
				j.failedCall(r, call, remoteError, `rank 2 \(host.* (has left|was lost)`)
				j.ok(r.Call("ncclCommAbort", r.Comm))
				j.ok(r.Send(harness.Here, "sync", r.Stream))
				j.holdsNothing(r)
			})
		}
	}
}

func TestAbortReleasesATransferThatWaitsForItsPeer(t *testing.T) {
	for _, function := range []string{"ncclSend", "ncclRecv"} {
		j := newJob(t).join(harness.SimCUDA, harness.Host)
		r := j.ranks[0]
		call := r.Send(harness.Background, "call", function, j.upload(r, noise(8, 0)), 8, 0, 1, r.Comm, r.Stream)
		time.Sleep(200 * time.Millisecond)
		j.ok(r.Call("ncclCommAbort", r.Comm))
		require.Positive(t, call.Wait().Code)
		j.holdsNothing(r)
	}
}

func TestSendAndReceiveOfDifferentSizesAreTold(t *testing.T) {
	for _, kind := range []harness.Kind{harness.Host, harness.SimXPU} {
		j := newJob(t).join(kind, harness.SimCUDA)
		const message = `rank 0 .* receives a transfer of 999 bytes, but rank 1 .* sends a transfer of 1000 bytes`
		j.transfer(j.ranks[1], "ncclSend", 0, 1000)
		j.failedCall(j.ranks[0], j.transfer(j.ranks[0], "ncclRecv", 1, 999), invalidUsage, message)
		j.asyncError(j.ranks[1], invalidUsage, message)
	}
}

// receiveMeetsAllReduce has rank 1 make the first, and all others the second.
func (j *job) receiveMeetsAllReduce(connected bool) {
	const message = `rank 1 .* receives a transfer of 100 bytes, but its sender, rank 0 .* called all-reduce \(sum\) of 200 float32`
	if connected {
		j.allToAll(func(int, int) int { return 8 }, true)
	}
	var calls []harness.Pending
	for i, r := range j.ranks {
		if at := j.upload(r, noise(800, 0)); i == 1 {
			calls = append(calls, r.Call("ncclRecv", at, 100, uint8s.Code, 0, r.Comm, r.Stream))
		} else {
			calls = append(calls, r.Call("ncclAllReduce", at, at, 200, float32s.Code, sum, r.Comm, r.Stream))
		}
	}
	for i, r := range j.ranks {
		j.failedCall(r, calls[i], invalidUsage, message)
	}
}

func TestReceiveFromARankThatIsInACollectiveIsTold(t *testing.T) {
	for _, letters := range []string{"ch", "hcr", "crc"} {
		t.Run(letters, func(t *testing.T) {
			newJob(t, harness.Lanes("tcp")).joinIslands(letters).receiveMeetsAllReduce(true)
			newJob(t).joinIslands(letters).receiveMeetsAllReduce(false)
		})
	}
}

// A broadcast needs nobody, so its root may send afterwards what is received before.
func TestReceiveMayWaitForASendThatFollowsABroadcast(t *testing.T) {
	j := newJob(t).join(harness.Host, harness.SimCUDA)
	root, other := j.ranks[0], j.ranks[1]
	for range 2 {
		at := j.upload(other, make([]byte, 16))
		other.Call("ncclRecv", at, 8, uint8s.Code, 0, other.Comm, other.Stream)
		other.Call("ncclBcast", at+8, 8, uint8s.Code, 0, other.Comm, other.Stream)
		j.ok(root.Call("ncclBcast", j.upload(root, noise(8, 2)), 8, uint8s.Code, 0, root.Comm, root.Stream))
		time.Sleep(400 * time.Millisecond)
		j.ok(j.transfer(root, "ncclSend", 1, 8))
		j.holds(other, at, slices.Concat(noise(8, 1), noise(8, 2)), "a receive and a broadcast")
	}
	j.finish()
}

func TestBadTransfersAreRefusedAndHarmNothing(t *testing.T) {
	j := newJob(t).join(harness.SimCUDA, harness.Host)
	j.allToAll(func(int, int) int { return 8 }, true)
	for i, r := range j.ranks {
		at := j.upload(r, noise(4096, 0))
		j.refused(r.Call("ncclSend", at, 8, 0, 2, r.Comm, r.Stream), invalidArgument, "peer or root 2 is not one of the ranks 0 to 1")
		j.refused(r.Call("ncclRecv", 0, 8, 0, 1-i, r.Comm, r.Stream), invalidArgument, "the receive buffer is NULL")
		j.refused(r.Call("ncclSend", 0x1000, 8, 0, 1-i, r.Comm, r.Stream), invalidArgument, "the send buffer .*0x1000")
		j.refused(r.Call("ncclSend", at, -1, 7, 1-i, r.Comm, r.Stream), invalidArgument, "too large")
		j.refused(r.Call("ncclSend", at, 8, 0, i, r.Comm, r.Stream), invalidUsage, "a send to this rank itself needs a receive")
		j.refused(r.Call("ncclAlltoAll", at, 0x1000, 8, 0, r.Comm, r.Stream), invalidArgument, "the receive buffer .*0x1000")
		j.refused(r.Call("ncclAllToAllv", at, 0, 0, at, 0, 0, 0, r.Comm, r.Stream), invalidArgument, "array of counts")
		j.refused(r.Call("ncclReduce", at, at, 8, 0, sum, -1, r.Comm, r.Stream), invalidArgument, "root -1")
		j.refused(r.Call("ncclReduceScatter", at, at+1, 8, 0, sum, r.Comm, r.Stream), invalidArgument, "overlap")
		j.ok(r.Call("ncclRecv", 0, 0, 0, 1-i, r.Comm, r.Stream))
		j.ok(r.Call("ncclCommDeregister", r.Comm, j.ok(r.Call("ncclCommRegister", r.Comm, at, 4096, "out"))))
	}
	j.everyOtherCollective()
}

func TestSixtyFourProcesses(t *testing.T) {
	j := newJob(t).join(hosts(64)...)
	j.allReduce(int32s, 10_007, sum, layout{})
	j.allToAll(func(from, to int) int { return map[bool]int{true: 1000}[from == 0 || to == 0] }, false)
	j.finish()
}
