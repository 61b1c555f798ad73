package e2e

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

var intelsOneCCL = harness.Sim("intel/libccl.so.2")

func (j *job) addWithOneCCL(env ...string) {
	j.aligned = true
	j.ok(j.add(cclXPU, j.preferringLibraries(env)...).Send(harness.Here, "library", intelsOneCCL))
}

func TestOneCCLWorksInsideIslands(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ letters, env string }{{"iici", "SIM_JITTER=300"}, {"icic", "SIM_ONE_QUEUE=1"}, {"iiii", "SIM_CCL_BLOCKS=1"}, {"ihii", "HETLINK_KERNEL=off"}} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			j := newJob(t, c.env).joinIslands(c.letters)
			j.everyOtherCollective()
			j.allReduce(float32s, 3_000_017, sum, layouts[1])
			j.allGather(uint8s, 100_003, layouts[1])
			j.broadcast(uint8s, 300_007, 1, layouts[2])
			j.allReduce(bfloats, 70_001, avg, layouts[1])
			j.reduceAndReduceScatter(float32s, 17_003, avg, 1)
			j.finishIslands(c.letters)
		})
	}
}

func TestOneCCLNeverHasToMultiply(t *testing.T) {
	for _, letters := range []string{"iic", "ii"} {
		newJob(t).joinIslands(letters).preMultipliedSums(40_009, cclElements[5:8])
	}
}

func TestOnlyWhatMustLeavesAnIntelIsland(t *testing.T) {
	const mib = 1 << 20
	j := newJob(t).joinIslands("iici")
	require.InDeltaSlice(j, []uint64{mib, mib, 3 * mib, mib}, j.sentBy(func() { j.allReduce(float32s, 3*mib/4, sum, layout{}) }), 0)
}

// oneCCL would take another algorithm on that rank alone.
func TestOneCCLIsGivenNoHostMemory(t *testing.T) {
	j := newJob(t).joinIslands("ii")
	j.ok(j.ranks[0].Send(harness.Here, "device", "host"))
	j.ranks[0].Stream = 0
	j.allReduce(float32s, 300_007, sum, layouts[2])
	j.reduceAndReduceScatter(int32s, 100_003, sum, 0)
	j.allGather(uint8s, 100_003, layouts[1])
	j.broadcast(uint8s, 100_003, 1, layouts[1])
	j.finishIslands("ii")
}

func TestOneCCLDoesNotWaitForALateRank(t *testing.T) {
	t.Parallel()
	j := newJob(t, "HETLINK_KERNEL=off", "SIM_WATCHDOG=1000").joinIslands("iiic")
	inputs, want := float32s.Problem(float32s.Exact, len(j.ranks), 30_011, sum)
	for _, i := range []int{3, 0, 1, 2} { // rank 1 has heard from the one before it
		if i == 2 {
			time.Sleep(2 * time.Second)
		}
		r := j.ranks[i]
		at := j.upload(r, inputs[i])
		j.ok(r.Call("ncclAllReduce", at, at, 30_011, float32s.Code, sum, r.Comm, r.Stream))
		defer j.holds(r, at, want, "a late all-reduce")
	}
}

func TestOneCCLThatWaitsForALostRankEndsTheProcess(t *testing.T) {
	t.Parallel()
	j := newJob(t, "HETLINK_TIMEOUT=3s").joinIslands("iii")
	waiting, idle := j.ranks[0], j.ranks[1]
	j.ok(j.startSum(waiting, harness.Here, 1_000_000))
	j.ranks[2].Kill()
	require.Eventually(t, func() bool { return waiting.Call("onecclCommGetAsyncError", waiting.Comm).Wait().Code != 0 }, 15*time.Second, 10*time.Millisecond)
	j.ok(idle.Call("onecclCommAbort", idle.Comm))
	waiting.Call("onecclCommAbort", waiting.Comm)
	j.refused(waiting.Send(harness.Here, "sync", waiting.Stream), harness.Exited, "exit status 1")
	require.Contains(t, waiting.Log(), "ending the process, because oneCCL cannot be aborted")

	require.Zero(t, j.ok(idle.Call("simLive", "out")), "a rank that had no call in it goes on")
	require.NoError(t, idle.Finish())
}

func TestOneCCLThatCannotStartSaysHowToDoWithoutIt(t *testing.T) {
	j := newJob(t, "SIM_FAULT=library-init").addIslands("ii")
	id := j.ranks[0].Do("id").Text
	first, second := j.ranks[0].Send(harness.Here, "init", 2, 0, id), j.ranks[1].Send(harness.Here, "init", 2, 1, id)
	j.refused(first, cclSystemError, "onecclCommInitRankConfig of oneCCL 20220200 failed .* HETLINK_ISLAND")
	j.refused(second, cclSystemError, "onecclCommInitRankConfig")
}

func TestTorchBackendUsesOneCCLInsideIslands(t *testing.T) {
	t.Parallel()
	env := append(syclOnSimulatedGPU(), "HETLINK_TORCH_REPLACES=nccl,xccl", "SIM_CCL_BLOCKS=1", algorithm("library"), "HETLINK_KERNEL=off") // as under a watchdog
	require.Equal(t, 2, strings.Count(torchrun(t, 3, "xpu.py "+intelsOneCCL, env...), "oneCCL took part"))
}
