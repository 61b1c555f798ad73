package e2e

import (
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

const long = 70_000 // just too long to go inline

var drivers = []harness.Kind{harness.SimCUDA, harness.SimROCm5, harness.SimROCm6, harness.SimXPUOldLoader, harness.SimXPUNewLoader}

func eachOf(t *testing.T, kinds []harness.Kind, test func(j *job, kind harness.Kind)) {
	for _, kind := range kinds {
		t.Run(kind.String(), func(t *testing.T) { test(newJob(t), kind) })
	}
}

// mapped counts the simulated GPU memory that a process keeps alive, without asking hetlink.
func (j *job) mapped(r *harness.Rank) int { return strings.Count(proc(j, r, "maps"), "memfd:sim-gpu") }

func TestFIFOsInGPUMemory(t *testing.T) {
	t.Parallel()
	eachOf(t, drivers, func(j *job, kind harness.Kind) {
		other := kind
		other.Ordinal = 0
		j.options.Env = []string{"SIM_GPU_ID=1"} // so the first two share a GPU
		j.join(kind, kind, other)
		for i, count := range []int{1, 1021, 4_500_007} {
			j.allReduce(float32s, count, sum, layouts[i])
		}
		j.allGather(uint8s, 100_003, layouts[3])
		j.carried("ipc", 20<<20)
		for i, r := range j.ranks {
			require.Less(j, j.metric(r, harness.SentOn("shm")), uint64(10_000))
			require.Less(j, j.metric(r, pinnedBytes), []uint64{3, 2, 2}[i]*100_000, "each FIFO that it reads has headers and a probe")
		}
		j.finish()
	})
}

func TestKilledRankIsNamedOverIPC(t *testing.T) {
	eachOf(t, gpus, func(j *job, kind harness.Kind) { j.join(kind, kind, kind).killedDuringACollective(1) })
}

func TestRootThatExitsLosesNoDataOverIPC(t *testing.T) {
	newJob(t).join(harness.SimCUDA, harness.SimCUDA, harness.SimCUDA).rootExits("vanish")
}

func TestIPCNeedsBothRanksToAllowIt(t *testing.T) {
	j := newJob(t)
	a, b := j.connect(j.add(harness.SimCUDA), j.add(harness.SimCUDA, harness.Lanes("shm")))
	j.message(a, b, long)
	j.message(b, a, long)
	j.hangUp(a, b)
	j.join().allReduce(float32s, 100_003, sum, layout{})
	j.carried("shm", 400_000)
	j.finish()
}

// acrossPIDNamespaces makes both ranks process 1, and neither can see the other.
func (j *job) acrossPIDNamespaces(kind harness.Kind) {
	wrapper := []string{"unshare", "--user", "--map-root-user", "--pid", "--mount-proc", "--kill-child"}
	if exec.Command(wrapper[0], append(wrapper[1:], "true")...).Run() != nil {
		j.Skip("needs user and PID namespaces")
	}
	j.options.Wrapper = wrapper
	a, b := j.connect(j.add(kind), j.add(kind))
	require.Equal(j, [2]int{1, 1}, [2]int{a.Call("getpid").Wait().Code, b.Call("getpid").Wait().Code})
	data := noise(2<<20, 0)
	for _, way := range [][2]end{{a, b}, {b, a}} {
		at := way[0].Do("alloc", len(data))
		if kind.Vendor == "cuda" { // only its virtual memory crosses
			at = way[0].Do("map", 0, len(data))
		}
		require.NoError(j, way[0].Put(at.Value, data))
		j.deliver(way[0], way[1], at.Value, data)
	}
	j.join().allReduce(float32s, 1<<18, sum, layout{})
	j.carried("ipc", 3<<20)
	require.Empty(j, a.Log()+b.Log())
	before := j.metric(a.Rank, harness.SentOn("ipc"))
	j.message(a, b, 1<<20)
	j.Logf("of a plain allocation, %d bytes took the ipc lane", j.metric(a.Rank, harness.SentOn("ipc"))-before)
}

func TestIPCAcrossPIDNamespaces(t *testing.T) { eachOf(t, gpus, (*job).acrossPIDNamespaces) }

func TestOneChannelServesEveryGPUOfAProcess(t *testing.T) {
	eachOf(t, gpus, func(j *job, kind harness.Kind) {
		a, b := j.connect(j.add(kind), j.add(kind))
		for _, ordinals := range [][2]int{{0, 0}, {0, 1}, {1, 0}, {1, 1}, {0, 0}} {
			for i, r := range j.ranks {
				r.Kind.Ordinal = ordinals[i]
				require.NoError(j, r.Open())
			}
			j.message(a, b, 1)
			j.message(a, b, long)
		}
		require.EqualValues(j, 5*long, j.metric(a.Rank, harness.SentOn("ipc")))
		j.hangUp(a, b)
	})
}

// With one GPU hidden, number 0 is the other. The warning shows which hetlink took it for.
func TestGPUsAreKnownByUUID(t *testing.T) {
	for variable, kind := range map[string]harness.Kind{
		"CUDA_VISIBLE_DEVICES": harness.SimCUDA, "HIP_VISIBLE_DEVICES": harness.SimROCm6,
		"ROCR_VISIBLE_DEVICES": harness.SimROCm5, "ZE_AFFINITY_MASK": harness.SimXPUOldLoader,
	} {
		t.Run(variable, func(t *testing.T) {
			j := newJob(t, "SIM_GPU_ID=4")
			kind.Ordinal = 0
			a, b := j.connect(j.add(kind, variable+"=1"), j.add(kind, variable+"=0,1", "SIM_FAULT=import"))
			j.message(a, b, long)
			j.message(b, a, long)
			named := regexp.MustCompile(` gpu=(\w+) peer_gpu=(\w+) `).FindStringSubmatch(a.Log())
			if require.NotEqual(t, named[1], named[2]); kind.Vendor != "rocm" { // whose is a hash
				require.Regexp(t, " gpu=350+ peer_gpu=340+ ", named[0])
			}
			require.EqualValues(t, long, j.metric(b.Rank, harness.SentOn("ipc")))
		})
	}
}

func (j *job) addressComesBack(a, b end) {
	addresses := map[uint64]bool{}
	for seed := range 5 {
		data := noise(4<<20, seed)
		at := j.upload(a.Rank, data)
		j.deliver(a, b, at, data)
		j.deliver(a, b, at+1001, data[1001:][:long])
		j.ok(a.Send(harness.Here, "free", at))
		addresses[at] = true
		j.eventually(func() bool { return j.metric(b.Rank, imports) <= 2 }, "more than the probe and one buffer are mapped")
	}
	require.Less(j, len(addresses), 5, "no address came back, so this shows nothing")
	require.EqualValues(j, 5*(4<<20+long), j.metric(a.Rank, harness.SentOn("ipc")))
}

func TestAddressThatComesBackIsNeverStale(t *testing.T) {
	eachOf(t, drivers, func(j *job, kind harness.Kind) { j.addressComesBack(j.connect(j.add(kind), j.add(kind))) })
}

func TestAddressThatComesBackOnAnotherChannelIsShared(t *testing.T) {
	j := newJob(t)
	first, second := j.add(harness.SimCUDA), j.add(harness.SimCUDA)
	a, b := j.connect(first, second)
	c, d := j.connect(first, second)
	for range 3 {
		j.message(a, b, long)
		j.message(c, d, long)
	}
	require.EqualValues(t, 6*long, j.metric(first, harness.SentOn("ipc")))
}

// Without a flush that hetlink cannot make, such a GPU's kernel may miss another's writes.
func TestSomeAMDGPUsShareFIFOsOnlyWithThemselves(t *testing.T) {
	for id, lane := range map[string]string{"1": "ipc", "5": "shm"} {
		j := newJob(t, "SIM_ARCH=gfx1100", "SIM_GPU_ID=1")
		j.add(harness.SimROCm6, "SIM_GPU_ID="+id)
		j.join(harness.SimROCm6).allReduce(float32s, 100_003, sum, layout{})
		j.carried(lane, 400_000)
		j.finish()
	}
}

// virtualMemory sends across mappings, and again after some of them are replaced.
func (j *job) virtualMemory(a, b end) {
	const segment, size = 2 << 20, 70 * (2 << 20) // more mappings than one order holds
	at := j.ok(a.Send(harness.Here, "map", 0, size))
	for seed := range 2 {
		data := noise(size, seed)
		require.NoError(j, a.Put(at, data))
		j.deliver(a, b, at+segment-5, data[segment-5:size-9])
		j.ok(a.Send(harness.Here, "unmap", at+segment, 2*segment))
		j.ok(a.Send(harness.Here, "map", at+segment, 2*segment))
	}
	require.EqualValues(j, 2*(size-segment-4), j.metric(a.Rank, harness.SentOn("ipc")))
	j.ok(a.API("deregister", at, size))
	require.LessOrEqual(j, j.metric(b.Rank, imports), uint64(1))
	j.hangUp(a, b)
}

func TestExpandableSegments(t *testing.T) {
	j := newJob(t)
	j.virtualMemory(j.connect(j.add(harness.SimCUDA), j.add(harness.SimCUDA)))
}

func TestImportsAreReleased(t *testing.T) {
	for _, cause := range []string{"deregistered", "idle", "lost"} {
		t.Run(cause, func(t *testing.T) {
			eachOf(t, gpus, func(j *job, kind harness.Kind) {
				j.options.Env = []string{"HETLINK_TIMEOUT=" + map[bool]string{true: "3s", false: "1h"}[cause == "idle"]}
				a, b := j.connect(j.add(kind), j.add(kind))
				data := noise(long, 0)
				at := j.upload(a.Rank, data)
				j.deliver(a, b, at, data)
				before := j.mapped(b.Rank)
				switch cause {
				case "deregistered":
					j.ok(a.API("deregister", at+long, 1)) // not this buffer
					require.Equal(j, before, j.mapped(b.Rank))
					j.ok(a.API("deregister", at+5, 1))
					require.Equal(j, before-1, j.mapped(b.Rank))
				case "idle":
					j.eventually(func() bool { return j.metric(b.Rank, imports) == 0 }, "idle imports stay")
				default:
					a.Kill()
					j.eventually(func() bool { return j.mapped(b.Rank) == 0 }, "a lost peer's memory stays mapped")
					return
				}
				j.deliver(a, b, at, data)
				require.EqualValues(j, 2*long, j.metric(a.Rank, harness.SentOn("ipc")))
			})
		})
	}
}

func TestCacheIsBounded(t *testing.T) {
	j := newJob(t, "HETLINK_TIMEOUT=1h")
	a, b := j.connect(j.add(harness.SimCUDA), j.add(harness.SimCUDA))
	var buffers []uint64
	for i := range 300 {
		buffers = append(buffers, j.upload(a.Rank, noise(long, i)))
	}
	for i, at := range slices.Concat(buffers, buffers[:10]) {
		j.deliver(a, b, at, noise(long, i%300))
	}
	require.Eventually(t, func() bool { return j.metric(b.Rank, imports) == 256 }, harness.Patience, time.Millisecond)
	require.EqualValues(t, 310*long, j.metric(a.Rank, harness.SentOn("ipc")))
}

type holdings struct {
	imports, pinned     uint64
	descriptors, mapped int
}

func (j *job) holdings() (all []holdings) {
	for _, r := range j.ranks {
		all = append(all, holdings{j.metric(r, imports), j.metric(r, pinnedBytes), len(entries(j, r, "fd")), j.mapped(r)})
	}
	return all
}

func (j *job) churn(kind harness.Kind, buffers int) {
	const size = 65_544
	first, second := j.add(kind), j.add(kind)
	run := func(count int) {
		a, b := j.connect(first, second)
		for batch := min(count, 1000); count > 0; count -= batch { // or a busy machine would look like a hang
			sent := a.Send(harness.Here, "churn", "send", a.channel, a.Stream, batch, size)
			require.EqualValues(j, batch, j.ok(b.Send(harness.Here, "churn", "receive", b.channel, b.Stream, batch, size)))
			j.ok(sent)
		}
		require.Less(j, j.metric(second, imports), uint64(10))
		j.hangUp(a, b)
	}
	// The driver and Go keep some descriptors for good, and a link goes a moment after its last channel.
	run(1)
	var before []holdings
	j.eventually(func() bool {
		previous := before
		time.Sleep(200 * time.Millisecond)
		before = j.holdings()
		return slices.Equal(before, previous)
	}, "the ranks do not settle")
	run(buffers)
	require.GreaterOrEqual(j, j.metric(first, `hetlink_ipc_cache_lookups_total{result="miss"}`), uint64(buffers))
	require.EqualValues(j, (buffers+1)*size, j.metric(first, harness.SentOn("ipc")))
	require.EventuallyWithT(j, func(c *assert.CollectT) { assert.Equal(c, before, j.holdings()) }, 10*time.Second, 10*time.Millisecond)
}

// The cache is the same for all vendors. `make test-long` gives each the full number.
func TestChurnLeavesNothingBehind(t *testing.T) {
	t.Parallel()
	eachOf(t, gpus, func(j *job, kind harness.Kind) {
		if kind == harness.SimCUDA || thorough {
			j.churn(kind, 10_000)
		} else {
			j.churn(kind, 1_000)
		}
	})
}
