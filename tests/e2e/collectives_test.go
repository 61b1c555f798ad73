package e2e

import (
	"bytes"
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
	"github.com/hetlink/hetlink/tests/reference"
)

// layout says where a collective's buffers lie.
type layout struct {
	inPlace  bool
	misalign int
}

var layouts = []layout{{false, 0}, {true, 0}, {false, 4}, {true, 1}, {false, 7}}

// exchange runs one collective on every rank, with guard bytes round each
// buffer. In place, rank i's input lies at i times stride in the output.
func (j *job) exchange(function string, l layout, inputs [][]byte, want []byte, stride int, args ...any) {
	j.Helper()
	what := fmt.Sprintf("%s%v %+v", function, args, l)
	margin := j.margin(l.misalign)
	guarded := func(b []byte) []byte {
		guard := bytes.Repeat([]byte{0xee}, margin)
		return slices.Concat(guard, b, guard)
	}
	sources, results := make([]uint64, len(j.ranks)), make([]uint64, len(j.ranks))
	var calls []harness.Pending
	for i, r := range j.ranks {
		before := bytes.Repeat([]byte{0xdd}, len(want))
		if l.inPlace {
			copy(before[i*stride:], inputs[i])
		}
		sources[i], results[i] = j.upload(r, guarded(inputs[i])), j.upload(r, guarded(before))
	}
	for i, r := range j.ranks {
		from, to := sources[i]+uint64(margin), results[i]+uint64(margin)
		if l.inPlace {
			from = to + uint64(i*stride)
		}
		calls = append(calls, r.Send(j.where, slices.Concat([]any{"call", function, from, to}, args, []any{r.Comm, r.Stream})...))
		if i == 0 && j.afterFirst != nil {
			j.afterFirst()
		}
	}
	for i, r := range j.ranks {
		j.ok(calls[i])
		j.holds(r, results[i], guarded(want), what)
		j.holds(r, sources[i], guarded(inputs[i]), what+", the input")
		j.ok(r.Send(harness.Here, "free", sources[i]))
		j.ok(r.Send(harness.Here, "free", results[i]))
	}
}

func (j *job) allReduce(e reference.Element, count, op int, l layout) {
	j.Helper()
	inputs, want := e.Problem(e.Exact, len(j.ranks), count, op)
	j.exchange("ncclAllReduce", l, inputs, want, 0, count, e.Code, op)
}

func (j *job) noise(size int) (inputs [][]byte) {
	for i := range j.ranks {
		inputs = append(inputs, noise(size, i))
	}
	return inputs
}

func (j *job) allGather(e reference.Element, count int, l layout) {
	j.Helper()
	inputs := j.noise(count * e.Size)
	j.exchange("ncclAllGather", l, inputs, slices.Concat(inputs...), count*e.Size, count, e.Code)
}

func (j *job) broadcast(e reference.Element, count, root int, l layout) {
	j.Helper()
	inputs := j.noise(count * e.Size)
	j.exchange("ncclBroadcast", l, inputs, inputs[root], 0, count, e.Code, root)
}

// sweep covers the awkward counts in every layout, and one that laps the FIFOs.
func (j *job) sweep(layouts []layout) { j.sweepLapping(true, layouts) }

func (j *job) sweepLapping(laps bool, layouts []layout) {
	for i, count := range []int{0, 1, len(j.ranks) - 1, 7, 1021, 100_003} {
		for k, l := range layouts {
			j.allReduce([]reference.Element{float32s, float16s, bfloats}[(i+k)%3], count, sum, l)
			j.allGather(uint8s, count, l)
			j.broadcast(float16s, count, (i+k)%len(j.ranks), l)
		}
	}
	if !laps && !thorough {
		return
	}
	j.allReduce(float32s, 6_500_017, sum, layouts[len(layouts)-1])
	j.allGather(uint8s, 8_500_007, layouts[0])
	j.broadcast(uint8s, 17_000_023, len(j.ranks)-1, layouts[1])
}

func (j *job) everyTypeAndOperation() {
	for i, e := range elements {
		for op := sum; op <= avg; op++ {
			j.allReduce(e, 1009, op, layouts[(i+op)%len(layouts)])
		}
	}
}

// preMultipliedSums gives each rank its own scalar, on the host or on its device in turn.
func (j *job) preMultipliedSums(count int, elements []reference.Element) {
	const onDevice, onHost = 0, 1
	for _, e := range elements {
		inputs, _ := e.Problem(e.Exact, len(j.ranks), count, sum)
		products := make([][]uint64, count)
		var buffers []uint64
		var calls []harness.Pending
		for i, r := range j.ranks {
			scalar := uint64(i + 2)
			if e.IsFloat() {
				scalar = e.Encode([]float64{2, -1, 1}[i%3])
			}
			for k := range products {
				products[k] = append(products[k], e.Reduce(prod, e.At(inputs[i], k), scalar))
			}
			at, residence := j.ok(r.Send(harness.Here, "words", 8, scalar)), onHost
			if (i+e.Code)%2 == 0 {
				at, residence = j.upload(r, e.Append(nil, scalar)), onDevice
			}
			op := j.ok(r.Call("ncclRedOpCreatePreMulSum", "out", at, e.Code, residence, r.Comm))
			buffers = append(buffers, j.upload(r, inputs[i]))
			j.refused(r.Call("ncclAllReduce", buffers[i], buffers[i], 1, e.Code^1, op, r.Comm, r.Stream), invalidArgument, `made for another \w+DataType_t`)
			j.ok(r.Call("ncclGroupStart")) // PyTorch destroys the operation before its group ends
			j.ok(r.Call("ncclAllReduce", buffers[i], buffers[i], count, e.Code, op, r.Comm, r.Stream))
			j.ok(r.Call("ncclRedOpDestroy", op, r.Comm))
			j.refused(r.Call("ncclRedOpDestroy", op, r.Comm), invalidArgument, `is not an \w+RedOp_t that this communicator has made`)
			calls = append(calls, r.Call("ncclGroupEnd"))
		}
		var want []byte
		for _, parts := range products {
			want = e.Append(want, e.Reduce(sum, parts...))
		}
		for i, r := range j.ranks {
			j.ok(calls[i])
			j.holds(r, buffers[i], want, "a pre-multiplied sum of "+e.Name)
		}
	}
}

func TestOneRankStillMultiplies(t *testing.T) {
	for _, kind := range []harness.Kind{harness.Host, harness.SimXPU} {
		newJob(t).join(kind).preMultipliedSums(1009, elements)
	}
}

// roundsCorrectly needs two ranks, with which there is one rounding and no order.
func (j *job) roundsCorrectly() {
	for _, e := range elements[6:] {
		for _, op := range []int{sum, prod} {
			inputs, want := e.Problem(e.AnyFinite, 2, 50_021, op)
			j.exchange("ncclAllReduce", layout{}, inputs, want, 0, 50_021, e.Code, op)
		}
	}
}

func TestMixedRanksGetExactResults(t *testing.T) {
	t.Parallel()
	eachLane(t, func(j *job, lane string) {
		j.join(mixed...).sweep(layouts)
		j.carried(lane, 25<<20)
		for i, gpu := range j.ranks[:2] {
			ring := map[string]int{"shm": 16 << 20, "tcp": 32 << 20}[lane]
			butterfly := ring / 4 / (1 + i) // the second rank has one peer there, and the first two
			require.InDelta(j, ring+butterfly, j.metric(gpu, pinnedBytes), 1<<20)
		}
		j.finish()
	})
}

func TestAnyNumberOfRanks(t *testing.T) {
	t.Parallel()
	pool := []harness.Kind{harness.SimROCm5, harness.Host, harness.SimCUDA, harness.SimROCm6, harness.Host, harness.SimCUDA}
	for _, kinds := range [][]harness.Kind{pool[:1], pool[1:2], pool[:2], pool[1:6]} {
		t.Run(fmt.Sprint(len(kinds), " from ", kinds[0].Vendor), func(t *testing.T) {
			j := newJob(t).join(kinds...)
			j.sweepLapping(len(kinds) == 2, layouts[:2])
			j.finish()
		})
	}
}

func TestEveryTypeAndOperation(t *testing.T) {
	j := newJob(t).join(harness.SimCUDA, harness.SimXPU, harness.SimROCm5, harness.Host) // four, so that averages are exact
	j.everyTypeAndOperation()
	j.preMultipliedSums(1009, elements)
}

func TestKernelAndHostRoundCorrectly(t *testing.T) {
	newJob(t).join(harness.SimCUDA, harness.Host).roundsCorrectly()
}

func TestCallsFromOtherThreads(t *testing.T) {
	t.Parallel()
	eachLane(t, func(j *job, lane string) {
		j.join(mixed...).where = harness.Thread
		j.sweep(layouts[1:3])
		j.carried(lane, 25<<20)
		for _, r := range j.ranks {
			j.ok(r.Send(harness.Thread, "call", "ncclCommDestroy", r.Comm))
			require.Zero(j, j.metric(r, pinnedBytes))
		}
	})
}

func TestAllRanksOnOneCoreAndOneQueue(t *testing.T) {
	t.Parallel()
	eachLane(t, func(j *job, lane string) {
		j.onCores(1)
		j.options.Env = append(j.options.Env, "SIM_ONE_QUEUE=1")
		j.join(mixed...).sweep(layouts[1:3])
		j.carried(lane, 25<<20)
		j.finish()
	})
}

func TestLaunchesThatBlock(t *testing.T) {
	eachLane(t, func(j *job, _ string) {
		j.options.Env = append(j.options.Env, "SIM_BLOCKING=1")
		j.join(mixed...).allReduce(float32s, 1_000_003, sum, layout{})
		j.finish()
	})
}

func TestLanesMixInOneCommunicator(t *testing.T) {
	j := newJob(t)
	local, remote := j.add(harness.SimCUDA), j.add(harness.SimROCm6, "HETLINK_DIR="+j.options.Dir+"/elsewhere")
	j.join(harness.Host).sweep(layouts[:2])
	require.Greater(t, j.metric(local, harness.SentOn("tcp")), uint64(25<<20))
	require.Greater(t, j.metric(j.ranks[2], harness.SentOn("shm")), uint64(25<<20))
	require.Positive(t, j.metric(remote, fallbacks))
	j.finish()
}

// More calls than a FIFO holds, made before the peer starts
// and spread over streams that nothing else orders.
func TestCallsReturnAtOnceAndKeepTheirOrder(t *testing.T) {
	eachLane(t, func(j *job, _ string) {
		j.join(harness.SimCUDA, harness.SimROCm6, harness.SimXPU).staysOrderedAcrossStreams()
		j.finish()
	})
}

func (j *job) staysOrderedAcrossStreams() {
	const calls, count = 100, 40_000
	inputs, want := int32s.Problem(int32s.Exact, len(j.ranks), calls*count, sum)
	var buffers []uint64
	for i, r := range j.ranks {
		buffers = append(buffers, j.upload(r, inputs[i]))
	}
	for i, r := range j.ranks {
		streams := []uint64{r.Stream, j.ok(r.Send(harness.Here, "stream")), 0} // rank 1 uses the default one too
		for k := range calls {
			at := buffers[i] + uint64(k*count*4)
			j.ok(r.Call("ncclAllReduce", at, at, count, int32s.Code, sum, r.Comm, streams[(calls-1-k)%(2+i%2)]))
		}
	}
	for i, r := range j.ranks {
		j.holds(r, buffers[i], want, "calls on several streams")
	}
}

// One thread drives both ranks, which works only if a group defers its calls.
func TestGroupMakesAndUsesTwoRanksInOneThread(t *testing.T) {
	for _, kind := range []harness.Kind{harness.Host, harness.SimCUDA} {
		j := newJob(t)
		r := j.add(kind)
		id := r.Do("id").Text
		j.ok(r.Call("ncclGroupStart"))
		j.ok(r.Send(harness.Here, "init", 2, 0, id, 0))
		j.ok(r.Send(harness.Here, "init", 2, 1, id, 1))
		j.ok(r.Call("ncclGroupEnd"))

		inputs, want := float32s.Problem(float32s.Exact, 2, 300_007, sum)
		buffers := []uint64{j.upload(r, inputs[0]), j.upload(r, inputs[1])}
		j.ok(r.Call("ncclGroupStart"))
		for slot, at := range buffers {
			j.ok(r.Call("ncclGroupStart"))
			r.Stream = j.ok(r.Send(harness.Here, "stream"))
			j.ok(r.Call("ncclAllReduce", at, at, 300_007, float32s.Code, sum, r.Do("comm", slot).Value, r.Stream))
			j.ok(r.Call("ncclGroupEnd"))
		}
		j.ok(r.Call("ncclGroupEnd"))
		for slot, at := range buffers {
			j.ok(r.Call("ncclCommFinalize", r.Do("comm", slot).Value))
			j.holds(r, at, want, "a group")
		}
		require.NoError(t, r.Finish())
	}
}

func TestQueries(t *testing.T) {
	j := newJob(t).join(mixed...)
	for i, r := range j.ranks {
		require.EqualValues(t, 3, j.ok(r.Call("ncclCommCount", r.Comm, "out")))
		require.EqualValues(t, i, j.ok(r.Call("ncclCommUserRank", r.Comm, "out")))
		require.EqualValues(t, []int32{1, 1, -1}[i], int32(j.ok(r.Call("ncclCommCuDevice", r.Comm, "out"))))
		require.Zero(t, j.ok(r.Call("ncclCommGetAsyncError", r.Comm, "out")))
	}
}
