package e2e

import (
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/tests/harness"
)

const pinnedBytes = "hetlink_pinned_bytes"

// onCores binds the ranks that are added from now on to the same few cores.
func (j *job) onCores(count int) {
	var allowed unix.CPUSet
	require.NoError(j, unix.SchedGetaffinity(0, &allowed))
	list := ""
	for core, left := 0, min(count, allowed.Count()); left > 0; core++ {
		if allowed.IsSet(core) {
			list, left = fmt.Sprint(list, ",", core), left-1
		}
	}
	j.options.Wrapper = []string{"taskset", "--cpu-list", list[1:]}
}

// onAll gives every rank a command at once, and waits for them.
func (j *job) onAll(command func(i int, r *harness.Rank) harness.Pending) {
	j.Helper()
	var all []harness.Pending
	for i, r := range j.ranks {
		all = append(all, command(i, r))
	}
	for _, p := range all {
		j.ok(p)
	}
}

func (j *job) allocate(size int) (buffers []uint64) {
	for _, r := range j.ranks {
		buffers = append(buffers, j.ok(r.Send(harness.Here, "alloc", size)))
	}
	return buffers
}

// timedSum runs a checked all-reduce in place, and returns how long it took.
func (j *job) timedSum(buffers []uint64, size int) time.Duration {
	j.onAll(func(i int, r *harness.Rank) harness.Pending {
		return r.Send(harness.Here, "fill", buffers[i], size, r.Stream, i+1)
	})
	start := time.Now()
	j.onAll(func(i int, r *harness.Rank) harness.Pending {
		return r.Call("ncclAllReduce", buffers[i], buffers[i], size/4, int32s.Code, sum, r.Comm, r.Stream)
	})
	j.onAll(func(_ int, r *harness.Rank) harness.Pending { return r.Send(harness.Here, "sync", r.Stream) })
	took, ranks := time.Since(start), len(j.ranks)
	j.onAll(func(i int, r *harness.Rank) harness.Pending {
		return r.Send(harness.Here, "check", buffers[i], size, r.Stream, ranks*(ranks+1)/2)
	})
	return took
}

// stagingIsConstant moves a small buffer and a large one, by all-reduce and on a channel, between two GPUs.
func (j *job) stagingIsConstant(first, second harness.Kind, lane string, large int) {
	j.join(first, second)
	from, to := j.connect(j.ranks[0], j.ranks[1])
	buffers := j.allocate(large)
	var pinned, own [2]uint64 // own leaves out files and shared memory, which is where a simulated GPU's lies
	for i, size := range []int{20 << 20, large} {
		took := j.timedSum(buffers, size)
		j.ok(from.Send(harness.Here, "fill", buffers[0], size, from.Stream, 7))
		sent := j.post(from, "send", buffers[0], size)
		require.EqualValues(j, size, j.ok(to.wait(j.post(to, "receive", buffers[1], size))))
		j.ok(from.wait(sent))
		j.ok(to.Send(harness.Here, "check", buffers[1], size, to.Stream, 7))
		for _, r := range j.ranks {
			pinned[i], own[i] = max(pinned[i], j.metric(r, pinnedBytes)), max(own[i], statusKiB(j, r, "RssAnon"))
		}
		j.Logf("%d MiB: all-reduce in %v, %d MiB pinned, %d MiB of private memory", size>>20, took.Round(time.Millisecond), pinned[i]>>20, own[i]>>10)
	}
	require.Equal(j, pinned[0], pinned[1])
	require.Less(j, own[1], own[0]+32<<10)
	j.carried(lane, uint64(large))
}

func TestStagingDoesNotGrowWithTheMessage(t *testing.T) {
	eachLane(t, func(j *job, lane string) { j.stagingIsConstant(harness.SimCUDA, harness.SimROCm6, lane, 100<<20) })
}

// benchmarkedGPU is the real one under `make bench`.
func benchmarkedGPU() harness.Kind {
	if os.Getenv("HETLINK_TEST_GPU") != "" {
		return realCUDA
	}
	return harness.SimCUDA
}

func benchEachLane(b *testing.B, bench func(b *testing.B, lane string)) {
	for _, lane := range []string{"shm", "tcp"} {
		b.Run(lane, func(b *testing.B) { bench(b, lane) })
	}
}

// BenchmarkGrowthInSize goes just past what 32 bits can count.
func BenchmarkGrowthInSize(b *testing.B) {
	benchEachLane(b, func(b *testing.B, lane string) {
		newJob(b, harness.Lanes(lane)).stagingIsConstant(benchmarkedGPU(), benchmarkedGPU(), lane, 4<<30+4)
	})
}

// BenchmarkGrowthInRanks crowds host ranks on two cores. Among n of them an
// all-reduce sends 2(n-1) times its size, so the rate of all together should hold.
func BenchmarkGrowthInRanks(b *testing.B) {
	const size = 32 << 20
	benchEachLane(b, func(b *testing.B, lane string) {
		for _, ranks := range []int{2, 4, 8, 16} {
			j := newJob(b, harness.Lanes(lane))
			j.onCores(2)
			buffers := j.join(hosts(ranks)...).allocate(size)
			var times []uint64
			for range 7 {
				times = append(times, uint64(j.timedSum(buffers, size)))
			}
			j.carried(lane, 7*size)
			j.finish()
			b.Logf("%2d ranks: %.2f GB/s sent by all together", ranks, float64(2*(ranks-1)*size)/median(times))
		}
	})
}

// BenchmarkJoin times ncclCommInitRank among processes that have just started, on two cores.
func BenchmarkJoin(b *testing.B) {
	benchEachLane(b, func(b *testing.B, lane string) {
		for _, ranks := range []int{16, 128} {
			b.Run(fmt.Sprint(ranks), func(b *testing.B) {
				j := newJob(b, harness.Lanes(lane))
				j.onCores(2)
				for range ranks {
					j.add(harness.Host)
				}
				start := time.Now()
				j.join()
				b.ReportMetric(time.Since(start).Seconds(), "s-to-join")
				j.timedSum(j.allocate(4096), 4096)
				j.carried(lane, 2048)
				j.finish()
			})
		}
	})
}

// activity adds up the rank's threads' time on a CPU, and how often they got one.
func activity(t require.TestingT, r *harness.Rank) (running time.Duration, turns int) {
	for _, task := range entries(t, r, "task") {
		var ran, waited, got int
		_, _ = fmt.Sscan(proc(t, r, "task/"+task.Name()+"/schedstat"), &ran, &waited, &got)
		running, turns = running+time.Duration(ran), turns+got
	}
	return running, turns
}

// BenchmarkIdle has ranks without a GPU, so that no driver's threads or memory count.
func BenchmarkIdle(b *testing.B) {
	const size, watch = 32 << 20, 10 * time.Second
	benchEachLane(b, func(b *testing.B, lane string) {
		j := newJob(b, harness.Lanes(lane))
		r := j.add(harness.Host)
		before := residentKiB(j, r)
		joined := residentKiB(j, j.join(harness.Host).ranks[0])
		buffers := j.allocate(size)
		j.timedSum(buffers, size)
		j.ok(r.Send(harness.Here, "free", buffers[0]))
		time.Sleep(time.Second)
		start, _ := activity(j, r)
		require.Positive(b, start, "the kernel keeps no such figures")
		time.Sleep(watch)
		end, _ := activity(j, r)
		j.carried(lane, size)
		b.ReportMetric(100*(end-start).Seconds()/watch.Seconds(), "%-of-a-core")
		for name, kiB := range map[string]uint64{"MB-once-joined": joined, "MB-after-work": residentKiB(j, r)} {
			b.ReportMetric(float64(kiB-before)*1.024e-3, name)
		}
	})
}

// BenchmarkIdleGroups has 200 communicators of four GPU ranks, each of which has made a call.
func BenchmarkIdleGroups(b *testing.B) {
	const groups, watch = 200, 10 * time.Second
	benchEachLane(b, func(b *testing.B, lane string) {
		gpu := benchmarkedGPU()
		j := newJob(b, harness.Lanes(lane)).join(gpu, gpu, gpu, gpu)
		buffers := j.allocate(404)
		for range groups - 1 {
			j.among(j.split(make([][2]int, len(j.ranks))...), 0, 1, 2, 3).timedSum(buffers, 404)
		}
		r := j.ranks[0]
		time.Sleep(time.Second)
		start, _ := activity(j, r)
		time.Sleep(watch)
		end, _ := activity(j, r)
		j.carried(lane, groups*404)
		b.ReportMetric(100*(end-start).Seconds()/watch.Seconds(), "%-of-a-core")
		b.ReportMetric(float64(j.metric(r, pinnedBytes))/groups/(1<<20), "MiB-pinned/group")
	})
}
