package e2e

import (
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

var realCUDA = harness.Kind{Vendor: "cuda"}

func needGPU(t testing.TB) {
	if os.Getenv("HETLINK_TEST_GPU") == "" {
		t.Skip("run make test-gpu or make bench on a machine with an NVIDIA GPU")
	}
}

// TestGPU needs an NVIDIA GPU. `make test-gpu` runs it, and `make test` leaves it out.
func TestGPU(t *testing.T) {
	needGPU(t)
	scenarios := map[string]func(*job, string){
		"with a rank that has no GPU": func(j *job, lane string) {
			j.join(realCUDA, harness.Host).sweep(layouts)
			j.everyTypeAndOperation()
			j.roundsCorrectly()
			j.where = harness.Thread
			j.allReduce(float32s, 1021, sum, layout{})
			j.carried(lane, 18<<20)
			j.finish()
		},
		"four ranks": func(j *job, lane string) {
			j.join(realCUDA, realCUDA, harness.SimROCm6, harness.Host).sweep(layouts[1:3])
			j.everyTypeAndOperation()
			j.carried(lane, 25<<20)
			j.finish()
		},
		"every other collective": func(j *job, _ string) {
			j.join(realCUDA, harness.Host, realCUDA).everyOtherCollective()
			j.finish()
		},
		"a killed rank": func(j *job, _ string) {
			j.join(realCUDA, harness.Host, realCUDA).killedDuringACollective(1)
		},
		"a root that exits at once": func(j *job, _ string) {
			j.join(realCUDA, harness.Host, realCUDA).rootExits("exit")
		},
		"launches that block": func(j *job, _ string) {
			j.options.Env = append(j.options.Env, "CUDA_LAUNCH_BLOCKING=1")
			j.join(realCUDA, harness.Host).allReduce(float32s, 1_000_003, sum, layout{})
			j.finish()
		},
		"without the kernel": func(j *job, lane string) {
			j.options.Env = append(j.options.Env, "HETLINK_KERNEL=off")
			j.join(realCUDA, realCUDA).sweep(layouts[1:3])
			j.everyOtherCollective()
			j.carried(lane, 18<<20)
			j.replaysGraphs()
		},
		"graphs":                                 func(j *job, _ string) { j.join(realCUDA, realCUDA).replaysGraphs() },
		"experts":                                func(j *job, _ string) { j.expertsOn(realCUDA, harness.Host, realCUDA).everyMode(4, 90) },
		"experts in a graph":                     func(j *job, _ string) { j.expertsOn(realCUDA, realCUDA).replaysAnyRouting() },
		"experts with hooks":                     func(j *job, _ string) { j.expertsOn(realCUDA, realCUDA).sendsAlone() },
		"an all-to-all that meets an all-reduce": func(j *job, _ string) { j.join(harness.Host, realCUDA).receiveMeetsAllReduce(true) },
		"several streams": func(j *job, _ string) {
			j.join(realCUDA, realCUDA).staysOrderedAcrossStreams()
			j.finish()
		},
	}
	for name, scenario := range scenarios {
		t.Run(name, func(t *testing.T) { eachLane(t, scenario) })
	}
	t.Run("channels", func(t *testing.T) {
		onLanes(t, allLanes, func(j *job, lane string) {
			a, b := j.connect(j.add(realCUDA), j.add(realCUDA))
			j.everySize(a, b, lane)
			j.everySize(b, a, lane)
			j.hangUp(a, b)
		})
	})
	for name, scenario := range map[string]func(*job){
		"FIFOs": func(j *job) {
			j.join(realCUDA, realCUDA).sweep(layouts[:2])
			j.everyTypeAndOperation()
			j.everyOtherCollective()
			j.carried("ipc", 18<<20)
			j.preMultipliedSums(1009, elements)
		},
		"a killed rank":             func(j *job) { j.join(realCUDA, realCUDA, realCUDA).killedDuringACollective(1) },
		"a root that exits at once": func(j *job) { j.join(realCUDA, realCUDA, realCUDA).rootExits("vanish") },
		"an address comes back":     func(j *job) { j.addressComesBack(j.connect(j.add(realCUDA), j.add(realCUDA))) },
		"virtual memory":            func(j *job) { j.virtualMemory(j.connect(j.add(realCUDA), j.add(realCUDA))) },
		"churn":                     func(j *job) { j.churn(realCUDA, 500) },
		"PID namespaces":            func(j *job) { j.acrossPIDNamespaces(realCUDA) },
	} {
		t.Run("ipc, "+name, func(t *testing.T) { scenario(newJob(t)) })
	}
}

// TestGPUIslands has real NCCL inside, from the file that HETLINK_TEST_NCCL names.
func TestGPUIslands(t *testing.T) {
	needGPU(t)
	for name, scenario := range map[string]func(*job){
		"every collective": func(j *job) {
			j.joinIslands("ArAhr").sweep(layouts[1:3])
			j.everyOtherCollective()
			j.finishIslands("ArAhr")
		},
		"types and operations": func(j *job) { j.joinIslands("AhAA").islandsTakeEveryTypeAndOperation() },
		"several chunks":       func(j *job) { j.joinIslands("AAB").severalChunks() },
		"graphs":               func(j *job) { j.joinIslands("AAB").replaysGraphs() },
		"experts":              func(j *job) { j.joinIslands("ABAC").dispatchAndCombine(16) },
		"one queue": func(j *job) {
			j.options.Env = append(j.options.Env, "CUDA_DEVICE_MAX_CONNECTIONS=1")
			j.joinIslands("AAB").transfersProgressInsideAndAcrossAtOnce()
			j.allReduce(float32s, 6_500_017, sum, layout{})
		},
		"the butterfly": func(j *job) {
			j.options.Env = append(j.options.Env, algorithm("butterfly"), "CUDA_DEVICE_MAX_CONNECTIONS=1")
			j.joinIslands("AABhr").takesEveryRootAndSize()
			j.endsWithTheSameBits()
		},
		"the butterfly in graphs": func(j *job) {
			j.options.Env = append(j.options.Env, algorithm("butterfly"))
			j.joinIslands("AABB").replaysGraphs()
		},
		"sends of every length": func(j *job) {
			j.options.Env = append(j.options.Env, algorithm("auto"))
			j.joinIslands("AAB").sendsOfEveryLength()
		},
		"ranks that disagree": func(j *job) {
			j.joinIslands("AAAB").disagree(500_000, 500_001, float32s.Code, sum)
			j.abortAll(j.ranks[1:2])
		},
		"a killed rank":                    func(j *job) { j.abortAll(j.joinIslands("AAAB").killInsideAnIsland(1)) },
		"an abort before the outward step": func(j *job) { j.joinIslands("AABB").leaveBeforeTheOutwardStep("ncclCommAbort") },
		"an abort":                         func(j *job) { j.joinIslands("ABAA").abortInTheLibrary() },
	} {
		t.Run(name, func(t *testing.T) { eachLane(t, func(j *job, _ string) { scenario(j) }) })
	}
}

// BenchmarkForwarding times real NCCL's shortest collective, on one rank and in
// place, in turns through the preload and past it.
func BenchmarkForwarding(b *testing.B) {
	needGPU(b)
	const calls, rounds = 20_000, 21
	j := newJob(b).joinIslands("A")
	r, data := j.ranks[0], noise(8, 0)
	at := j.upload(r, data)
	var times [2][]uint64
	for turn := range 2 * rounds {
		times[turn%2] = append(times[turn%2], j.ok(r.Send(harness.Here, "time_calls", turn%2, calls, "ncclAllReduce", at, at, 2, int32s.Code, sum, r.Comm, r.Stream)))
	}
	j.holds(r, at, data, "the sum of one rank")
	through, direct := median(times[0])/calls, median(times[1])/calls
	b.ReportMetric(direct, "ns-direct")
	b.ReportMetric(through-direct, "ns-added")
}

func median(values []uint64) float64 {
	return float64(slices.Sorted(slices.Values(values))[len(values)/2])
}

// BenchmarkSend compares a send over IPC with a copy inside the receiver's GPU.
func BenchmarkSend(b *testing.B) {
	needGPU(b)
	const size, count, rounds = 1 << 30, 20, 5
	j := newJob(b)
	from, to := j.connect(j.add(realCUDA), j.add(realCUDA))
	p, spare := j.prepare(from.Rank, to.Rank, size), j.ok(to.Send(harness.Here, "alloc", size))
	j.arrives(from, to, p)
	require.NoError(b, to.Put(p.result, make([]byte, size)))
	var sends, copies []uint64
	for range rounds {
		received := to.Send(harness.Here, "time_sends", "receive", to.channel, p.result, size, count)
		sends = append(sends, j.ok(from.Send(harness.Here, "time_sends", "send", from.channel, p.source, size, count)))
		j.ok(received)
		copies = append(copies, j.ok(to.Send(harness.Here, "time_copies", spare, p.result, to.Stream, size, count)))
	}
	j.holds(to.Rank, spare, p.data, "the copy of what was sent")
	require.EqualValues(b, (1+rounds*count)*size, j.metric(from.Rank, harness.SentOn("ipc")))
	b.ReportMetric(size*count/median(sends), "GB/s")
	b.ReportMetric(median(copies)/median(sends), "of-a-device-copy")
}
