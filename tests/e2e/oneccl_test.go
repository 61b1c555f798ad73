package e2e

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

// The values of onecclResult_t that differ from NCCL's.
const cclSystemError, cclNotImplemented = 2, 12

var (
	cclXPU, cclHost = harness.SimXPU.On(harness.Preloaded), harness.Host.On(harness.Preloaded)
	cclElements     = elements[:10]

	cclRoutes = map[string]harness.OneCCL{
		"preloaded": harness.Preloaded, "2021.17": harness.Plugin2021, "later 2021.17": harness.Plugin2021v2, "2022.0": harness.Plugin2022,
		"2022.2": harness.Plugin2022v2,
	}
)

func eachRoute(t *testing.T, test func(j *job, route harness.OneCCL)) {
	for name, route := range cclRoutes {
		t.Run(name, func(t *testing.T) { test(newJob(t), route) })
	}
}

// hostMemory returns the address of up to 12 words in a rank's pageable memory.
func (j *job) hostMemory(r *harness.Rank, words ...any) uint64 {
	return j.ok(r.Send(harness.Here, append([]any{"words", 8}, words...)...))
}

func (j *job) wordsAt(r *harness.Rank, address uint64, count int) (words []uint64) {
	for i := range count {
		words = append(words, j.ok(r.Send(harness.Here, "word_at", address, i)))
	}
	return words
}

func TestThreeAPIsShareOneCommunicator(t *testing.T) {
	t.Parallel()
	eachLane(t, func(j *job, lane string) {
		j.addWithLibrary(harness.SimCUDA)
		j.addWithLibrary(harness.SimROCm6)
		if j.add(cclXPU); lane == "tcp" {
			slices.Reverse(j.ranks) // so that oneCCL's side makes the id
		}
		j.join().sweep(layouts[:3])
		j.everyOtherCollective()
		j.carried(lane, 25<<20)
		j.finish()
	})
}

func TestOneCCLTakesEveryTypeAndOperation(t *testing.T) {
	j := newJob(t).join(cclXPU, harness.SimCUDA, cclHost, harness.SimROCm5)
	for i, e := range cclElements {
		for op := sum; op <= avg; op++ {
			j.allReduce(e, 1009, op, layouts[(i+op)%len(layouts)])
		}
	}
	j.finish()
}

func TestOneCCLRankJoinsIslands(t *testing.T) {
	j := newJob(t).addIslands("aarr")
	j.aligned = true
	j.join(cclXPU).everyOtherCollective()
	j.allReduce(float32s, 3_000_017, sum, layouts[1])
	require.Greater(t, j.ok(j.ranks[0].Call("simLatestBytes", "out")), uint64(1<<20))
	j.finish()
}

func TestOneCCLRoutesReachEachOtherByIPC(t *testing.T) {
	j := newJob(t)
	for _, route := range cclRoutes {
		j.add(harness.SimXPU.On(route))
	}
	j.join().everyOtherCollective()
	j.allReduce(float32s, 1_000_003, sum, layouts[0])
	j.allGather(uint8s, 1021, layouts[1])
	j.broadcast(uint8s, 1021, 2, layouts[1])
	j.carried("ipc", 4<<20)
	j.finish()
}

func TestOneCCLManagesCommunicators(t *testing.T) {
	eachRoute(t, func(j *job, route harness.OneCCL) {
		j.join(harness.SimXPU.On(route), harness.SimCUDA, harness.Host.On(route))
		xpu, host := j.ranks[0], j.ranks[2]
		require.Zero(j, j.ok(xpu.Call("onecclCommDevice", xpu.Comm, "out")), "SYCL's number, which is not Level Zero's")
		j.refused(host.Call("onecclCommDevice", host.Comm, "out"), invalidUsage, "")
		if route.Host == "" {
			j.preMultipliedSums(1009, cclElements[6:8]) // it reads messages, which oneCCL does not get from a plugin
		}
		j.ok(host.Call("onecclRedOpDestroy", j.ok(host.Call("onecclRedOpCreatePreMulSum", "out", j.hostMemory(host, 2), int32s.Code, 1, host.Comm)), host.Comm))
		calls := j.split([2]int{3, 1}, [2]int{3, 0}, [2]int{noColor, 0})
		require.Zero(j, j.ok(calls[2]))
		parent := xpu.Comm
		child := j.among(calls, 1, 0)
		j.ok(xpu.Call("onecclCommFinalize", parent))
		j.ok(xpu.Call("onecclCommDestroy", parent))
		child.allReduce(float32s, 1021, sum, layout{})
		if route.Host != "ccl2021" {
			memory := j.ok(xpu.Call("onecclMemAlloc", "out", 4096))
			require.NoError(j, xpu.Put(memory, noise(4096, 1)))
			j.ok(xpu.Call("onecclCommDeregister", xpu.Comm, j.ok(xpu.Call("onecclCommRegister", xpu.Comm, memory, 4096, "out"))))
			j.refused(xpu.Call("onecclCommWindowRegister", xpu.Comm, memory, 4096, "out", 0), cclNotImplemented, "")
			j.holds(xpu, memory, noise(4096, 1), "allocated memory")
			j.ok(xpu.Call("onecclMemFree", memory))
		}
		j.ok(xpu.Call("onecclCommAbort", xpu.Comm))
		j.holdsNothing(xpu)
	})
}

func TestOneCCLDrivesTwoGPUsFromOneThread(t *testing.T) {
	needTools(t, "unshare", "mount")
	j := newJob(t)
	j.drivesTwoGPUs(j.add(cclXPU))
	j.drivesTwoGPUs(j.withEngine(cclXPU, map[string]string{requestLimit: "20000"})) // whose calls wait for each other
}

func (j *job) drivesTwoGPUs(r *harness.Rank) {
	array := j.hostMemory(r)
	j.refused(r.Call("onecclCommInitAll", array, 3, 0), invalidArgument, "there is no GPU 2; SYCL has 2")
	j.ok(r.Call("onecclCommInitAll", array, 2, 0))
	buffers := []uint64{j.hostMemory(r, 5), j.hostMemory(r, 7)}
	j.ok(r.Call("onecclGroupStart"))
	for i, comm := range j.wordsAt(r, array, 2) {
		require.EqualValues(j, i, j.ok(r.Call("onecclCommDevice", comm, "out")))
		j.ok(r.Call("onecclAllReduce", buffers[i], buffers[i], 1, int32s.Code, sum, comm, 0))
	}
	j.ok(r.Call("onecclGroupEnd"))
	require.Equal(j, []uint64{12, 12}, slices.Concat(j.wordsAt(r, buffers[0], 1), j.wordsAt(r, buffers[1], 1)))
}

func TestOneCCLGroupKeepsItsOrderOnOneHardwareQueue(t *testing.T) {
	j := newJob(t, "SIM_ONE_QUEUE=1").join(cclXPU, cclXPU)
	splits := j.split([2]int{}, [2]int{})
	children := []uint64{j.ok(splits[0]), j.ok(splits[1])}
	for range 60 {
		var ends []harness.Pending
		var buffers []uint64
		for i, r := range j.ranks {
			at := j.hostMemory(r, 1, 2, 3)
			r.Call("onecclGroupStart")
			r.Call("onecclAllReduce", at, at, 4, int32s.Code, sum, r.Comm, 0)
			r.Call("onecclAllReduce", at+8, at+8, 1, int32s.Code, sum, r.Comm, 0) // on the result of the first
			r.Call("onecclAllReduce", at+16, at+16, 1, int32s.Code, sum, children[i], 0)
			buffers, ends = append(buffers, at), append(ends, r.Call("onecclGroupEnd"))
		}
		for i, r := range j.ranks {
			j.ok(ends[i])
			require.Equal(t, []uint64{2, 8, 6}, j.wordsAt(r, buffers[i], 3))
		}
	}
}

func TestOneCCLLeavesTheThreadsDeviceAlone(t *testing.T) {
	j := newJob(t, "CUDA_VISIBLE_DEVICES=").join(cclXPU)
	r := j.ranks[0]
	comm, at := j.ok(r.Send(harness.Here, "join", 1, 0, r.Do("api_id").Text)), j.hostMemory(r, 1)
	j.ok(r.API("all_reduce", comm, at, at, 1, int32s.Code, sum, 0))
}

func TestOneCCLTakesHostBuffersOnAGPUsCommunicator(t *testing.T) {
	const int64Code = 4
	eachLane(t, func(j *job, _ string) {
		j.join(cclXPU, cclXPU)
		for function, c := range map[string]struct {
			inPlace bool
			args    []any
			want    [2][]uint64
		}{
			"AllReduce":     {true, []any{2, int64Code, sum}, [2][]uint64{{11, 22}, {11, 22}}},
			"Broadcast":     {true, []any{2, int64Code, 1}, [2][]uint64{{10, 20}, {10, 20}}},
			"Reduce":        {false, []any{2, int64Code, sum, 0}, [2][]uint64{{11, 22}, {9, 9}}},
			"ReduceScatter": {false, []any{1, int64Code, sum}, [2][]uint64{{11, 9}, {22, 9}}},
			"AllGather":     {false, []any{1, int64Code}, [2][]uint64{{1, 10}, {1, 10}}},
			"AllToAll":      {false, []any{1, int64Code}, [2][]uint64{{1, 10}, {2, 20}}},
			"Scatter":       {false, []any{1, int64Code, 1}, [2][]uint64{{10, 9}, {20, 9}}},
		} {
			var results []uint64
			var calls []harness.Pending
			for i, r := range j.ranks {
				from, to := j.hostMemory(r, 1+9*i, 2+18*i), j.hostMemory(r, 9, 9)
				if c.inPlace {
					to = from
				}
				queue := r.Stream * uint64(i) // oneCCL takes host memory with a queue too
				results, calls = append(results, to), append(calls, r.Call("oneccl"+function, slices.Concat([]any{from, to}, c.args, []any{r.Comm, queue})...))
			}
			for i, r := range j.ranks {
				j.ok(calls[i])
				require.Equal(j, c.want[i], j.wordsAt(r, results[i], 2), function)
			}
		}
		// From here it allocates on the host, and more than stays pinned.
		pinned := j.metric(j.ranks[0], pinnedBytes)
		j.ok(j.ranks[0].Send(harness.Here, "device", "host"))
		j.ranks[0].Stream = 0
		j.allReduce(float32s, 3_000_017, sum, layouts[2])
		require.Less(j, j.metric(j.ranks[0], pinnedBytes), pinned+16<<20)
		j.allGather(uint8s, 1021, layouts[1])
		j.finish()
	})
}

func TestOneCCLFollowsWhatTheQueueHolds(t *testing.T) {
	j := newJob(t).join(cclXPU, harness.Host)
	xpu, host := j.ranks[0], j.ranks[1]
	data := noise(4096, 1)
	source, sent, taken := j.upload(xpu, data), j.upload(xpu, make([]byte, 4096)), j.upload(host, make([]byte, 4096))
	j.misbehave(xpu, "stall")
	j.ok(xpu.Send(harness.Here, "copy", sent, source, 4096, xpu.Stream))
	j.ok(xpu.Call("onecclBroadcast", sent, sent, 4096, uint8s.Code, 0, xpu.Comm, xpu.Stream))
	other := host.Call("ncclBroadcast", taken, taken, 4096, uint8s.Code, 0, host.Comm, 0)
	require.Never(t, func() bool { return len(other) > 0 }, 300*time.Millisecond, 10*time.Millisecond, "it overtook the copy")
	j.misbehave(xpu, "none")
	j.ok(other)
	j.holds(host, taken, data, "a broadcast behind a late copy")
}

func syclOnSimulatedGPU() []string {
	return []string{
		"ONEAPI_DEVICE_SELECTOR=level_zero:1", "UR_L0_USE_IMMEDIATE_COMMANDLISTS=1",
		harness.NoWatchdog[0], harness.NoWatchdog[1],
		"LD_LIBRARY_PATH=" + harness.Dep(harness.SimXPUNewLoader.Loader), "ZE_ENABLE_ALT_DRIVERS=" + harness.Sim("libze_sim.so"),
	}
}

func TestOneCCLFollowsARealSYCLQueue(t *testing.T) {
	for name, c := range map[string]struct {
		env    []string
		joined string
	}{
		"on the CPU":         {[]string{"ONEAPI_DEVICE_SELECTOR=opencl:cpu", "OCL_ICD_VENDORS=" + harness.Dep("sycl/etc/OpenCL/vendors")}, "vendor=host from=shm"},
		"on a simulated GPU": {syclOnSimulatedGPU(), "vendor=xpu from=ipc"},
	} {
		t.Run(name, func(t *testing.T) {
			out, err := program(t, "sycl", filepath.Join(harness.Root(), "out/sycl"), append(c.env, "HETLINK_LOG=info")).CombinedOutput()
			require.NoError(t, err, "%s", out)
			require.Equal(t, 2, strings.Count(string(out), c.joined), "%s", out)
			require.Equal(t, 2, strings.Count(string(out), "is right"), "%s", out)
		})
	}
}

func TestOneCCLRefusesBadInputAndGoesOn(t *testing.T) {
	j := newJob(t).join(cclXPU, cclHost)
	r := j.ranks[0]
	at := j.upload(r, noise(64, 1))
	j.refused(r.Call("onecclAllReduce", at, at, 1, e4m3s.Code, sum, r.Comm, r.Stream), invalidArgument, "^onecclAllReduce: 10 is not an onecclDataType_t")
	j.refused(r.Call("onecclAllReduce", at, at, 1, 0, 9, r.Comm, r.Stream), invalidArgument, "9 is not an onecclRedOp_t")
	j.refused(r.Call("onecclAllReduce", 4096, at, 1, 0, sum, r.Comm, r.Stream), invalidArgument, "send buffer at 0x1000 is not memory that xpu GPU")
	j.refused(r.Call("onecclAllReduce", at, at, 1, 0, sum, 0, r.Stream), invalidArgument, "0x0 is not a communicator")
	j.refused(r.Call("onecclSend", at, 1, 0, 2, r.Comm, r.Stream), invalidArgument, "peer or root 2")
	j.refused(r.Call("onecclAllToAllV", at, 0, at, 0, 0, r.Comm, r.Stream), invalidArgument, "array of counts .* is NULL")
	j.refused(r.Call("onecclCommCount", r.Comm, 0), invalidArgument, "is NULL")
	j.refused(r.Call("onecclSetDevice", 2), invalidArgument, "there is no GPU 2")
	j.refused(r.Call("onecclGroupEnd"), invalidUsage, "no onecclGroupStart")
	j.refused(r.Send(harness.Here, "init", 1<<40, 0, r.Do("id").Text, 1), invalidArgument, "too many")
	j.refused(r.Send(harness.Here, "init", 2, 0, fmt.Sprintf("%0256d", 0), 1), invalidArgument, "unique id")
	j.refused(j.ranks[1].Call("onecclMemAlloc", "out", 8), invalidUsage, "onecclSetDevice must come first")
	require.Equal(t, invalidUsage, r.Do("call_in_child", "onecclCommCount", r.Comm, "out").Code)
	j.allReduce(float32s, 1021, sum, layout{})

	recording := newJob(t, "SIM_RECORDING=1").join(cclXPU).ranks[0]
	j.refused(recording.Call("onecclAllReduce", 0, 0, 0, 0, sum, recording.Comm, recording.Stream), invalidUsage, "recording a graph")
	without := newJob(t, "LD_LIBRARY_PATH=").add(cclHost)
	j.refused(without.Call("onecclSetDevice", 0), invalidUsage, "found no libsycl")
}

func TestOneCCLPluginRefusesAnUnknownLayout(t *testing.T) {
	for release, name := range map[string]string{"20220300,7": "2022.3.0", "20211600,6": "2021.16.0", "20220100,7": "2022.1.0"} {
		j := newJob(t)
		if name == "2022.1.0" {
			j = newJob(t, "SIM_CCL_MOVED=1")
		}
		r := j.add(harness.Host.On(harness.OneCCL{SYCL: 8, Host: "ccl2022", Release: release}))
		j.refused(r.Send(harness.Here, "init", 1, 0, r.Do("id").Text), invalidUsage, "")
		require.NoError(t, r.Finish())
		require.Contains(t, r.Log(), "oneCCL "+name+" have a layout that hetlink does not know")
	}
}

// waitingXPU returns a rank that is in an all-reduce which the other has not joined. With a queue the call
// has returned, and the queue holds it.
func (j *job) waitingXPU(route harness.OneCCL, withPyTorch, withQueue bool) (*harness.Rank, harness.Pending) {
	r := j.join(harness.SimXPU.On(route), harness.SimCUDA).ranks[0]
	if withPyTorch {
		j.ok(r.Send(harness.Here, "library", harness.Sim("libtorch_xpu.so")))
	}
	at := j.upload(r, noise(4096, 1))
	var waiting harness.Pending
	if withQueue {
		j.ok(r.Call("onecclAllReduce", at, at, 1024, int32s.Code, sum, r.Comm, r.Stream))
		waiting = r.Send(harness.Background, "sync", r.Stream)
	} else {
		waiting = r.Send(harness.Background, "call", "onecclAllReduce", at, at, 1024, int32s.Code, sum, r.Comm, 0)
	}
	require.Never(j, func() bool { return len(waiting) > 0 }, 100*time.Millisecond, 10*time.Millisecond)
	return r, waiting
}

func TestOneCCLCallFailsWhenAPeerDies(t *testing.T) {
	eachLane(t, func(j *job, _ string) {
		r, call := j.waitingXPU(harness.Preloaded, false, false)
		j.ranks[1].Kill()
		j.refused(call, cclSystemError, lostRank(1))
		j.refused(r.Call("onecclCommGetAsyncError", r.Comm), cclSystemError, lostRank(1))
		j.refused(r.Call("onecclBroadcast", j.hostMemory(r), 0, 1, 0, 0, r.Comm, 0), cclSystemError, lostRank(1))
		r.Call("onecclCommDestroy", r.Comm).Wait()
		j.holdsNothing(r)
		require.NoError(j, r.Finish())
	})
}

func TestOneCCLQueueWaitsForAnAbortWhenAPeerDies(t *testing.T) {
	j := newJob(t)
	r, queue := j.waitingXPU(harness.Preloaded, false, true)
	j.ranks[1].Kill()
	j.refused(r.Call("onecclBroadcast", j.hostMemory(r), 0, 1, 0, 0, r.Comm, r.Stream), cclSystemError, lostRank(1))
	j.refused(r.Call("onecclCommGetAsyncError", r.Comm), cclSystemError, lostRank(1))
	j.refused(r.Call("onecclBroadcast", j.hostMemory(r), 0, 1, 0, 0, r.Comm, 0), cclSystemError, lostRank(1))
	require.Never(t, func() bool { return len(queue) > 0 }, 100*time.Millisecond, 10*time.Millisecond, "it went on without a result")
	j.ok(r.Call("onecclCommAbort", r.Comm))
	j.ok(queue)
	require.NoError(t, r.Finish())
}

func TestOneCCLErrorEndsAProcessWithPyTorch(t *testing.T) {
	ended := func(j *job, r *harness.Rank, call harness.Pending, cause string) {
		j.refused(call, harness.Exited, "exit status 1")
		require.Regexp(j, "ending the process, because PyTorch ignores .*"+cause, r.Log())
	}
	eachRoute(t, func(j *job, route harness.OneCCL) {
		r, call := j.waitingXPU(route, true, route.SYCL == 8)
		other := j.ranks[1]
		at := j.upload(other, noise(4096, 1))
		theirs := other.Call("ncclAllReduce", at, at, 1024, float32s.Code, sum, other.Comm, other.Stream)
		ended(j, r, call, "the ranks made different calls")
		j.failedCall(other, theirs, invalidUsage, "the ranks made different calls")
	})

	// oneCCL itself would refuse each later call on the NULL communicator, unheard.
	j := newJob(t)
	r := j.add(harness.Host.On(harness.Plugin2022))
	j.ok(r.Send(harness.Here, "library", harness.Sim("libtorch_xpu.so")))
	ended(j, r, r.Send(harness.Here, "init", 2, 5, r.Do("id").Text), "rank 5 is not one of")

	j = newJob(t, "SIM_THROWS=1").join(harness.SimXPU.On(harness.Plugin2022))
	r = j.ranks[0]
	j.ok(r.Send(harness.Here, "library", harness.Sim("libtorch_xpu.so")))
	ended(j, r, r.Send(harness.Thread, "call", "onecclAllReduce", 0, 0, 0, 0, sum, r.Comm, r.Stream), "SYCL threw")

	j = newJob(t)
	r, call := j.waitingXPU(harness.Preloaded, true, true)
	j.ranks[1].Kill()
	ended(j, r, r.Call("onecclCommDestroy", r.Comm), lostRank(1))
	j.refused(call, harness.Exited, "")

	j = newJob(t)
	r, call = j.waitingXPU(harness.Preloaded, true, false)
	j.ok(r.Call("onecclCommAbort", r.Comm))
	j.refused(call, cclSystemError, "aborted the communicator")
	j.refused(r.Call("onecclBroadcast", j.hostMemory(r), 0, 1, 0, 0, r.Comm, 0), cclSystemError, "aborted the communicator")
	require.NoError(t, r.Finish(), "an abort is the program's own doing")
}
