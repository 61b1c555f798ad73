package e2e

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

// follow has a stream wait for what is on another.
func (j *job) follow(r *harness.Rank, stream, leader uint64) {
	create := map[string]string{"cuda": "EventCreate", "rocm": "EventCreateWithFlags"}[r.Kind.Vendor]
	event := j.driver(r, create, "out", 2)
	j.driver(r, "EventRecord", event, leader)
	j.driver(r, "StreamWaitEvent", stream, event, 0)
}

// As PyTorch does. The second forked stream has a call that only hetlink orders with the others.
func TestCaptureOnForkedStreams(t *testing.T) {
	t.Parallel()
	const count = 1000
	j := newJob(t).addIslands("rr")
	j.addWithLibrary(harness.SimCUDA, "SIM_LATEST_FIRST=1")
	j.join().allToAll(func(int, int) int { return 8 }, true) // the first waits for the peers
	inputs, want := int32s.Problem(int32s.Exact, 3, 3*count, sum)
	for i, r := range j.ranks {
		at, forked := j.upload(r, inputs[i]), [2]uint64{j.ok(r.Send(harness.Here, "stream")), j.ok(r.Send(harness.Here, "stream"))}
		spread := j.upload(r, make([]byte, 12*count))
		graph := j.capture(r, func() {
			j.follow(r, forked[0], r.Stream)
			j.follow(r, forked[1], r.Stream)
			j.ok(r.Call("ncclAllReduce", at, at, count, int32s.Code, sum, r.Comm, forked[0]))
			j.ok(r.Call("ncclAllReduce", at+4*count, at+4*count, 2*count, int32s.Code, sum, r.Comm, forked[1]))
			j.ok(r.Call("ncclAlltoAll", at, spread, count, int32s.Code, r.Comm, forked[1]))
			j.follow(r, r.Stream, forked[0])
			j.follow(r, r.Stream, forked[1])
		})
		j.driver(r, "GraphLaunch", graph, r.Stream)
		defer j.holds(r, at, want, "the sums")
		defer j.holds(r, spread+8*count, want[4*i*count:][:4*count], "the all-to-all")
	}
}

func TestFlushOnAnotherThreadSpoilsNoCapture(t *testing.T) {
	j := newJob(t).join(harness.SimROCm6, harness.Host)
	j.allReduce(float32s, 1021, sum, layout{})
	r := j.ranks[0]
	j.capture(r, func() { j.ok(r.Send(harness.Thread, "call", "ncclCommFinalize", r.Comm)) })
}

// Rank 0's receive from outside waits for rank 1, which waits for rank 0's send inside the island.
func TestTransfersInAndOutOfAnIslandNeedNoSecondQueue(t *testing.T) {
	const size = 100_003
	j := newJob(t, "SIM_ONE_QUEUE=1").joinIslands("rrs")
	j.allToAll(func(int, int) int { return 8 }, true) // the first waits for the peers
	data := noise(size, 1)
	first, result := j.ranks[0], j.upload(j.ranks[0], make([]byte, size))
	first.Call("ncclGroupStart")
	first.Call("ncclSend", j.upload(first, data), size, uint8s.Code, 1, first.Comm, first.Stream)
	first.Call("ncclRecv", result, size, uint8s.Code, 2, first.Comm, first.Stream)
	j.ok(first.Call("ncclGroupEnd"))
	for i, r := range j.ranks[1:] {
		at := j.upload(r, make([]byte, size))
		j.ok(r.Call("ncclRecv", at, size, uint8s.Code, i, r.Comm, r.Stream))
		j.ok(r.Call("ncclSend", at, size, uint8s.Code, (i+2)%3, r.Comm, r.Stream))
	}
	j.holds(first, result, data, "what went round")
}

func TestHostNeverReadsOurErrorFromHIP(t *testing.T) {
	j := newJob(t).join(harness.SimROCm5, harness.Host)
	r := j.ranks[0]
	for range 3 {
		j.refused(r.Call("ncclAllReduce", 4096, 4096, 1, int32s.Code, sum, r.Comm, r.Stream), invalidArgument, "not memory that")
		j.driver(r, "GetLastError")
	}
}

// Their kernels would not see each other's writes, so only one GPU's ranks may put their FIFOs in it.
func TestGPUsWithoutASerialNumberAreToldApart(t *testing.T) {
	for ordinal, lane := range []string{"shm", "ipc"} {
		j, other := newJob(t, "SIM_NO_UUID=1", "SIM_ARCH=gfx1100"), harness.SimROCm6
		other.Ordinal = ordinal
		j.join(harness.SimROCm6, other).allReduce(float32s, 100_003, sum, layout{})
		j.carried(lane, 400_000)
	}
}

func TestGPUsThatCacheRegisteredMemory(t *testing.T) {
	for arch, fallsBack := range map[string]uint64{"gfx950": 0, "gfx1201": 1} {
		j := newJob(t, "SIM_ARCH="+arch).join(harness.SimROCm6, harness.Host)
		j.allReduce(float32s, 100_003, sum, layout{})
		require.Equal(t, fallsBack, j.metric(j.ranks[0], fallbacks), fmt.Sprint(arch, j.ranks[0].Log()))
	}
}

func TestFP8UnderPyTorchIsOCPOnEveryGPU(t *testing.T) {
	j := newJob(t, onMI300, "LD_PRELOAD="+harness.Preload()+":"+harness.Sim("libtorch_xpu.so"))
	j.join(harness.SimROCm6, harness.SimROCm6)
	for _, e := range elements[10:12] {
		j.allReduce(e, 1021, prod, layout{})
	}
}

// The second rank is late, so the first one's replay still waits when its next call comes, on another stream.
func TestReplayKeepsItsOrderOnceTheFirstStreamIsGone(t *testing.T) {
	j := newJob(t).join(harness.SimROCm6, harness.SimROCm6)
	inputs, want := int32s.Problem(int32s.Exact, 2, 1000, sum)
	var buffers, others []uint64
	for i, r := range j.ranks {
		buffers, others = append(buffers, j.upload(r, inputs[i])), append(others, j.ok(r.Send(harness.Here, "stream")))
		j.ok(j.startSum(r, harness.Here, 1))
	}
	for _, r := range j.ranks {
		first := r.Stream
		r.Stream = j.ok(r.Send(harness.Here, "stream"))
		j.driver(r, "StreamDestroy", first)
	}
	for i, graph := range j.captureSums() {
		r := j.ranks[i]
		j.driver(r, "GraphLaunch", graph, r.Stream)
		j.ok(r.Call("ncclAllReduce", buffers[i], buffers[i], 1000, int32s.Code, sum, r.Comm, others[i]))
		time.Sleep(100 * time.Millisecond)
	}
	for i, r := range j.ranks {
		r.Stream = others[i]
		j.holds(r, buffers[i], want, "the sum behind a replay")
		j.ok(r.Call("ncclCommFinalize", r.Comm))
	}
}

func TestCallOnAnotherStreamWhileTheLastOneIsCaptured(t *testing.T) {
	j := newJob(t).join(harness.SimROCm6, harness.Host)
	j.allReduce(float32s, 1021, sum, layout{})
	r := j.ranks[0]
	captured, other := r.Stream, j.ok(r.Send(harness.Here, "stream"))
	j.capture(r, func() {
		r.Stream = other
		j.allReduce(float32s, 1021, sum, layout{})
		r.Stream = captured
	})
}

// HIP has one thread for all host functions, so two that wait could wait for each other.
func TestOnlyOneCommunicatorIsCapturedByCopiesOnHIP(t *testing.T) {
	j := newJob(t, byCopies...).join(harness.SimROCm6, harness.SimCUDA)
	j.captureSums()
	r := j.join().ranks[0]
	at := j.upload(r, noise(8, 0))
	j.capture(r, func() {
		j.refused(r.Call("ncclAllReduce", at, at, 2, int32s.Code, sum, r.Comm, r.Stream), invalidUsage, "only one communicator")
	})
	j.allReduce(float32s, 1021, sum, layout{})
}
