package e2e

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/internal/report"
	"github.com/hetlink/hetlink/tests/harness"
)

// enoughRounds make one allocation in each stand out from those of growing queues.
const enoughRounds = 100

func (j *job) statusSockets() []string {
	sockets, err := filepath.Glob(filepath.Join(j.options.Dir, "*"+report.Suffix))
	require.NoError(j, err)
	return sockets
}

// askAll gets a path from every process of the job.
func askAll[T any](j *job, path string) (all []T) {
	for _, socket := range j.statusSockets() {
		dial := func(context.Context, string, string) (net.Conn, error) { return net.Dial("unix", socket) }
		client := http.Client{Timeout: harness.Patience, Transport: &http.Transport{DialContext: dial}}
		reply, err := client.Get("http://rank" + path)
		require.NoError(j, err)
		var answer T
		require.NoError(j, json.NewDecoder(reply.Body).Decode(&answer))
		require.NoError(j, reply.Body.Close())
		all = append(all, answer)
	}
	require.GreaterOrEqual(j, len(all), 2)
	return all
}

// garbage returns what the processes have recorded. If asked to, they record their allocations until the next call.
func (j *job) garbage(record bool) []report.Garbage {
	return askAll[report.Garbage](j, report.GarbagePath+map[bool]string{true: "?on"}[record])
}

var (
	// These stacks are no part of a data path.
	aside = regexp.MustCompile(strings.Join([]string{
		`^(runtime\.\S+ |time\.goFunc )*$`, `runtime\.(acquireSudog|allocm|malg|allgadd|typeAssert|\(\*timers\)\.addHeap) `, // Go's own caches
		`http\.`, `monitor\.`, // the question
		`handshake\.`, `reconnector\)`, `liveness\)\.enquire`, `rdma\.\(\*conn\)\.watch`, `verbs\.\(\*Device\)\.listen`, // connections that come and go
		`^(runtime\.\S+ |time\.\S+ )*link\.\(\*connection\)\.(reader|writer) `,
	}, "|"))
	// A queue or a pool allocates while it grows, and so does a pooled object at its first use. None does so in every round.
	grows = regexp.MustCompile(`growslice|moveSlice|maps\.|sync\.\(\*Pool\)|Spares\[|ze\.\(\*stream\)\.event |` +
		`\(\*[Rr]equest\)\.(reset|begin) |newFrame|spillRoom|newBatch|workers\)\.run|limitTo|cancelCtx\)\.Done`)
)

// leavesNoGarbage expects that no process allocates at all during work, except where something grows.
// Rounds tells from the bytes that a process moved how many there were.
func (j *job) leavesNoGarbage(work func(), rounds func(bytes uint64) uint64) {
	j.Helper()
	before := j.garbage(true)
	work()
	for i, after := range j.garbage(false) {
		count := int64(rounds(after.Bytes - before[i].Bytes))
		require.GreaterOrEqual(j, count, int64(enoughRounds))
		for stack, total := range after.Allocations {
			if made := total - before[i].Allocations[stack]; made > 0 && !aside.MatchString(stack) {
				assert.True(j, grows.MatchString(stack) && made < count/2, "%d allocations in %d rounds by %s", made, count, stack)
			}
		}
	}
}

func (j *job) roundsLeaveNoGarbage(round func()) {
	j.Helper()
	for range 10 {
		round()
	}
	j.leavesNoGarbage(func() {
		for range enoughRounds {
			round()
		}
	}, func(uint64) uint64 { return enoughRounds })
}

// everyCall makes a call for each schedule and for transfers, alone and in a group.
func everyCall(r *harness.Rank, rank, ranks int, from, to uint64, count int) (calls []harness.Pending) {
	kind := float32s.Code
	call := func(name string, args ...any) { calls = append(calls, r.Call(name, append(args, r.Comm, r.Stream)...)) }
	call("ncclAllReduce", from, to, count, kind, avg)
	call("ncclReduce", from, to, count, kind, sum, 0)
	call("ncclReduceScatter", from, to, count, kind, sum)
	call("ncclAllGather", from, to, count, kind)
	call("ncclBroadcast", from, to, count, kind, 1)
	call("ncclAlltoAll", from, to, count, kind)
	calls = append(calls, r.Call("ncclGroupStart"))
	call("ncclAllReduce", from, from, count, kind, sum)
	call("ncclSend", from, count, kind, (rank+1)%ranks)
	call("ncclRecv", to, count, kind, (rank+ranks-1)%ranks)
	return append(calls, r.Call("ncclGroupEnd"), r.Send(harness.Here, "sync", r.Stream))
}

func (j *job) callsLeaveNoGarbage(lane string, count int) {
	j.Helper()
	size := 4 * count * len(j.ranks)
	from, to := j.allocate(size), j.allocate(size)
	j.roundsLeaveNoGarbage(func() {
		var calls []harness.Pending
		for i, r := range j.ranks {
			calls = append(calls, everyCall(r, i, len(j.ranks), from[i], to[i], count)...)
		}
		for _, call := range calls {
			j.ok(call)
		}
	})
	require.Greater(j, j.metric(j.ranks[0], harness.SentOn(lane)), uint64(enoughRounds*4*count))
	j.timedSum(from, size)
}

func TestCollectivesLeaveNoGarbage(t *testing.T) {
	t.Parallel()
	count := map[bool]int{false: 256, true: 20_000}[thorough] // the larger is cut into chunks
	for _, c := range []struct {
		lane  string
		kinds []harness.Kind
	}{
		{"ipc", []harness.Kind{harness.SimCUDA, harness.SimCUDA}},
		{"shm", []harness.Kind{cclXPU, cclHost}},
		{"tcp", []harness.Kind{harness.SimROCm6, harness.SimXPU}},
	} {
		t.Run(c.lane, func(t *testing.T) {
			newJob(t, harness.Lanes(c.lane)).join(c.kinds...).callsLeaveNoGarbage(c.lane, count)
		})
	}
	t.Run("islands", func(t *testing.T) { newJob(t, harness.Lanes("shm")).joinIslands("cch").callsLeaveNoGarbage("shm", 256) })
	t.Run("host buffers on a GPU's rank", func(t *testing.T) {
		j := newJob(t).join(cclXPU, cclXPU)
		words := []uint64{j.hostMemory(j.ranks[0], 1), j.hostMemory(j.ranks[1], 2)}
		j.roundsLeaveNoGarbage(func() {
			j.onAll(func(i int, r *harness.Rank) harness.Pending {
				return r.Call("ncclAllReduce", words[i], words[i]+8, 1, int32s.Code, sum, r.Comm, r.Stream)
			})
		})
		require.Equal(t, []uint64{2, 3}, j.wordsAt(j.ranks[1], words[1], 2))
	})
}

// The PyTorch backend makes these calls.
func TestCollectivesOfTheCAPILeaveNoGarbage(t *testing.T) {
	j := newJob(t, harness.Lanes("shm")).joinByCAPI(harness.SimCUDA, harness.Host)
	var words, transfers []uint64 // a word to send, one to receive, and their sum
	for i, r := range j.ranks {
		const sends = 1 << 32
		at := j.upload(r, []byte{byte(i + 1), 0, 0, 0, 11: 0})
		words, transfers = append(words, at), append(transfers, j.hostMemory(r, at, 4, 1-i+sends, at+4, 4, 1-i))
	}
	j.roundsLeaveNoGarbage(func() {
		j.onAll(func(i int, r *harness.Rank) harness.Pending {
			return r.API("exchange", r.Comm, transfers[i], 2, r.Stream)
		})
		j.onAll(func(i int, r *harness.Rank) harness.Pending {
			return r.API("all_reduce", r.Comm, words[i], words[i]+8, 1, int32s.Code, sum, r.Stream)
		})
	})
	j.holds(j.ranks[0], words[0], []byte{1, 0, 0, 0, 2, 0, 0, 0, 3, 0, 0, 0}, "an exchange and a sum")
	j.carried("shm", enoughRounds*4)
}

func (j *job) channelsLeaveNoGarbage(first, second harness.Kind, lane string) {
	j.Helper()
	const long, milliseconds = 70_000, 60_000
	a, b := j.connect(j.add(first), j.add(second))
	buffers := j.allocate(long)
	j.roundsLeaveNoGarbage(func() {
		for size, limit := range map[int]int{8: forever, long: milliseconds} {
			receive := j.post(b, "receive", buffers[1], size)
			j.refused(b.API("wait", receive, 0, "out"), apiPending, "")
			j.ok(a.API("wait", j.post(a, "send", buffers[0], size), limit, "out"))
			require.EqualValues(j, size, j.ok(b.API("wait", receive, limit, "out")))
		}
	})
	require.GreaterOrEqual(j, j.metric(a.Rank, harness.SentOn(lane)), uint64(enoughRounds*long))
	j.message(a, b, long)
}

func TestChannelsLeaveNoGarbage(t *testing.T) {
	t.Parallel()
	for _, kind := range gpus {
		t.Run(fmt.Sprint("ipc ", kind), func(t *testing.T) { newJob(t).channelsLeaveNoGarbage(kind, kind, "ipc") })
	}
	eachLane(t, func(j *job, lane string) { j.channelsLeaveNoGarbage(harness.Host, harness.SimCUDA, lane) })
	t.Run("rdma", func(t *testing.T) { withRDMA(t).channelsLeaveNoGarbage(harness.SimCUDA, harness.Host, "rdma") })
	t.Run("host buffers beside ROCm 5, which disowns them with an error", func(t *testing.T) {
		j := newJob(t)
		a, b := j.connect(j.add(harness.SimROCm5), j.add(harness.SimROCm5))
		from, to := j.hostMemory(a.Rank, 7), j.hostMemory(b.Rank)
		j.roundsLeaveNoGarbage(func() {
			receive := j.post(b, "receive", to, 8)
			j.ok(a.wait(j.post(a, "send", from, 8)))
			j.ok(b.wait(receive))
		})
		require.Equal(t, []uint64{7}, j.wordsAt(b.Rank, to, 1))
	})
}

func TestGPUGarbage(t *testing.T) {
	needGPU(t)
	onLanes(t, allLanes, func(j *job, lane string) { j.channelsLeaveNoGarbage(realCUDA, realCUDA, lane) })
	onLanes(t, allLanes, func(j *job, lane string) { j.join(realCUDA, realCUDA).callsLeaveNoGarbage(lane, 20_000) })
	t.Run("islands", func(t *testing.T) { newJob(t, harness.Lanes("shm")).joinIslands("AAh").callsLeaveNoGarbage("shm", 256) })
	t.Run("UCX", func(t *testing.T) {
		newJob(t).ucxLeavesNoGarbage(ucx{version: os.Getenv("HETLINK_TEST_UCX")}, "tcp", "cuda cuda", "CUDA_VISIBLE_DEVICES=0")
	})
}

// keep runs a program until the test ends.
func (j *job) keep(cmd *exec.Cmd) {
	require.NoError(j, cmd.Start())
	j.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
}

// trafficLeavesNoGarbage watches processes that each move so many bytes in a round, mostly on the lane.
func (j *job) trafficLeavesNoGarbage(lane string, processes int, bytes uint64) {
	j.Helper()
	moved := func() (least uint64) {
		for i, p := range askAll[report.Process](j, report.Path) {
			var sum uint64
			for _, l := range p.Lanes {
				sum += l.Sent + l.Received
			}
			if i == 0 || sum < least {
				least = sum
			}
		}
		return least
	}
	passes := func(rounds uint64) {
		end := moved() + rounds*bytes
		require.Eventually(j, func() bool { return moved() >= end }, harness.Patience, 100*time.Millisecond)
	}
	j.eventually(func() bool { return len(j.statusSockets()) == processes }, "the processes have not started")
	passes(20)
	j.leavesNoGarbage(func() { passes(enoughRounds + 10) }, func(moved uint64) uint64 { return moved / bytes })
	for _, p := range askAll[report.Process](j, report.Path) {
		busiest := slices.MaxFunc(p.Lanes, func(a, b report.Lane) int { return cmp.Compare(a.Sent+a.Received, b.Sent+b.Received) })
		require.Equal(j, lane, busiest.Name)
	}
}

func TestNetPluginLeavesNoGarbage(t *testing.T) {
	eachLane(t, func(j *job, lane string) {
		for _, cmd := range j.netHosts("endless", newestNet) {
			j.keep(cmd)
		}
		j.trafficLeavesNoGarbage(lane, 2, 600_008)
	})
}

func (j *job) ucxLeavesNoGarbage(u ucx, lane, vendors string, env ...string) {
	env = append(env, harness.Lanes(lane), "HETLINK_DIR="+j.options.Dir, "UCX_RNDV_THRESH=32k")
	j.keep(u.command(j, built("out/ucx"), env, strings.Fields("endless "+vendors)...))
	j.trafficLeavesNoGarbage(lane, 2, 4*70_009)
}

func TestUCXLeavesNoGarbage(t *testing.T) {
	vendors := map[string]string{"ipc": "cuda cuda", "shm": "rocm host", "tcp": "host host"}
	onLanes(t, allLanes, func(j *job, lane string) { j.ucxLeavesNoGarbage(ucx22, lane, vendors[lane]) })
}

func TestProviderLeavesNoGarbage(t *testing.T) {
	for lane, vendors := range map[string]string{"shm": "cuda rocm host", "tcp": "host host host"} {
		t.Run(lane, func(t *testing.T) {
			j := newJob(t)
			env := []string{harness.Lanes(lane), "HETLINK_DIR=" + j.options.Dir, "CUDA_VISIBLE_DEVICES=0,1"}
			j.keep(onLibfabric(t, built("out/fabric"), env, strings.Fields("endless "+vendors)...))
			j.trafficLeavesNoGarbage(lane, 3, 2*300_101)
		})
	}
}
