package e2e

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

const noKernel = `hetlink_fallbacks_total{reason="no_kernel"}`

// byCopies makes any launch of the kernel a hang, so that a result shows that there was none.
var byCopies = []string{"HETLINK_KERNEL=off", "SIM_FAULT=blind"}

func TestGPUsThatFailTheProbeFallBackAndSayWhy(t *testing.T) {
	t.Parallel()
	for fault, cause := range map[string]string{
		"blind": "a running kernel does not see the host change a flag", "stale": "do not see each other's data", "mute": "the host does not see a running kernel",
	} {
		t.Run(fault, func(t *testing.T) {
			j := newJob(t, "SIM_FAULT="+fault).join(harness.SimCUDA, harness.SimROCm6, harness.SimXPUNewLoader)
			j.allReduce(float32s, 1_500_007, sum, layout{})
			j.join().allGather(bfloats, 1021, layout{})
			j.carried("shm", 4_000_000)
			for _, r := range j.ranks {
				require.EqualValues(t, 1, j.metric(r, noKernel))
				j.warnedOnce(r, "use the driver's copies.*"+cause)
			}
		})
	}
}

func TestGPUWithoutACompilerFallsBack(t *testing.T) {
	j := newJob(t)
	r := j.add(harness.SimROCm6, j.without(harness.SimROCm6, "hiprtcCompileProgram")...)
	j.join(harness.SimROCm6).allReduce(float32s, 100_003, sum, layout{})
	j.carried("shm", 400_000) // since the other's slots are out of the CPU's reach
	j.warnedOnce(r, "the kernel cannot be loaded: libhiprtc was not found")
	require.Empty(t, j.ranks[1].Log())
}

func TestCopiesPassEveryCollective(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ letters, lane, env string }{{"crx", "tcp", "SIM_ONE_QUEUE=1"}, {"ccrrx", "ipc", "SIM_JITTER=100"}} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			j := newJob(t, append(byCopies, harness.Lanes(c.lane), c.env)...).joinIslands(c.letters)
			j.sweepLapping(len(c.letters) == 3, layouts[1:3])
			j.everyOtherCollective()
			j.allToAll(func(from, to int) int { return 70_001*from + to }, false)
			j.finishIslands(c.letters)
		})
	}
}

func TestCopiesReadAScalarOnTheGPU(t *testing.T) {
	newJob(t, byCopies...).joinIslands("crx").preMultipliedSums(1009, elements[5:8])
}

func TestCopiesReplayInGraphs(t *testing.T) {
	t.Parallel()
	j := newJob(t, byCopies...).joinIslands("crrcd")
	j.replaysGraphs()
	j.finishIslands("crrcd")
}

func TestCopiesKeepTheStreamWaitingUntilTheAbort(t *testing.T) {
	eachOf(t, gpus, func(j *job, kind harness.Kind) {
		j.options.Env = byCopies
		r := j.join(kind, harness.Host).ranks[0]
		j.ok(j.startSum(r, harness.Here, 1000))
		j.ranks[1].Kill()
		j.asyncError(r, remoteError, lostRank(1))
		require.EqualValues(j, notReady, r.Do("query", r.Stream).Code)
		j.ok(r.Call("ncclCommAbort", r.Comm))
		j.ok(r.Send(harness.Here, "sync", r.Stream))
		j.holdsNothing(r)
	})
}

// withEngine starts a rank with simulated Intel GPUs whose compute engines have these files in sysfs.
func (j *job) withEngine(kind harness.Kind, files map[string]string, env ...string) *harness.Rank {
	machine := harness.NewSysfs(j)
	machine.Write("0x8086", "0000:a1:00.0/vendor")
	for name, value := range files {
		machine.Write(value, "0000:a0:00.0/drm/card0/engine/ccs0", name)
		machine.Write(value, "0000:a1:00.0/drm/card1/engine/ccs0", name)
	}
	defer func() { j.options.Wrapper = nil }()
	j.options.Wrapper = []string{"unshare", "--map-root-user", "--mount", "sh", "-c", `mount --bind "$0" /sys/bus/pci/devices && exec "$@"`, machine.Root}
	return j.add(kind, append(env, "HETLINK_KERNEL=")...)
}

func TestLatePeerGetsNoGPUReset(t *testing.T) {
	needTools(t, "unshare", "mount")
	for name, c := range map[string]struct {
		files           map[string]string
		watchdog, cause string
	}{
		"as installed": {map[string]string{"preempt_timeout_ms": "7500", "heartbeat_interval_ms": "2500"}, "300", "ccs0/preempt_timeout_ms is 7500 and not 0"},
		"heartbeat":    {map[string]string{"preempt_timeout_ms": "0", "heartbeat_interval_ms": "2500"}, "300", "ccs0/heartbeat_interval_ms is 2500"},
		"unknown":      {nil, "300", "may reset it"},
		"exclusive":    {map[string]string{"preempt_timeout_ms": "0", "heartbeat_interval_ms": "0"}, "0", ""},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			j := newJob(t)
			r := j.withEngine(harness.SimXPU, c.files, "SIM_WATCHDOG="+c.watchdog)
			inputs, want := float32s.Problem(float32s.Exact, 2, 100_003, sum)
			for i, each := range j.join(harness.SimCUDA).ranks {
				time.Sleep(time.Duration(i) * time.Second)
				at := j.upload(each, inputs[i])
				j.ok(each.Call("ncclAllReduce", at, at, 100_003, float32s.Code, sum, each.Comm, each.Stream))
				defer j.holds(each, at, want, "a late all-reduce")
			}
			require.EqualValues(t, min(len(c.cause), 1), j.metric(r, noKernel))
			require.Equal(t, min(len(c.cause), 1), strings.Count(r.Log(), "\n"))
			require.Contains(t, r.Log(), c.cause)
		})
	}
}

// The stream has ended a moment before the thread that serves it knows.
func TestCallsThatBlockEndWellByCopies(t *testing.T) {
	j := newJob(t, "HETLINK_KERNEL=off").join(cclXPU, cclXPU)
	for range 300 {
		var calls []harness.Pending
		for _, r := range j.ranks {
			at := j.hostMemory(r, 1)
			calls = append(calls, r.Call("onecclAllReduce", at, at, 1, int32s.Code, sum, r.Comm, 0))
		}
		j.ok(calls[0])
		j.ok(calls[1])
	}
}
