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
		"rings": func(j *job) {
			j.join(realCUDA, realCUDA).sweep(layouts[:2])
			j.everyTypeAndOperation()
			j.everyOtherCollective()
			j.carried("ipc", 18<<20)
			j.preMultipliedSums()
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
	slices.Sort(sends)
	slices.Sort(copies)
	b.ReportMetric(size*count/float64(sends[rounds/2]), "GB/s")
	b.ReportMetric(float64(copies[rounds/2])/float64(sends[rounds/2]), "of-a-device-copy")
}
