package e2e

import (
	"bytes"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

// hetlink_status.
const (
	apiPending  = -1
	apiArgument = 1
	apiUsage    = 2
	apiRemote   = 3
	apiDevice   = 5
)

const forever = -1

// end is one end of a channel.
type end struct {
	*harness.Rank
	channel uint64
}

// connect opens a channel that the first rank dials.
func (j *job) connect(from, to *harness.Rank) (a, b end) {
	j.Helper()
	listener := to.Do("listen")
	require.NoError(j, listener.Err())
	a = end{from, j.ok(from.Send(harness.Here, "dial", listener.Text))}
	b = end{to, j.ok(to.API("accept", listener.Value, forever, "out"))}
	j.ok(to.API("listener_close", listener.Value))
	return a, b
}

func (j *job) post(e end, verb string, address uint64, size int) (request uint64) {
	j.Helper()
	return j.ok(e.API(verb, e.channel, address, size, "out"))
}

func (e end) wait(request uint64) harness.Pending { return e.API("wait", request, forever, "out") }

// deliver sends bytes that are in place already, and checks them and the guards round them.
func (j *job) deliver(from, to end, source uint64, data []byte) {
	j.Helper()
	guard := bytes.Repeat([]byte{0xee}, 259)
	result := j.upload(to.Rank, bytes.Repeat(guard[:1], len(data)+2*len(guard)))
	receive := j.post(to, "receive", result+uint64(len(guard)), len(data)+100)
	sent := from.wait(j.post(from, "send", source, len(data)))
	require.EqualValues(j, len(data), j.ok(to.wait(receive)))
	j.ok(sent)
	j.holds(to.Rank, result, slices.Concat(guard, data, guard), fmt.Sprint("a message from ", from.Kind))
	j.ok(to.Send(harness.Here, "free", result))
}

// message sends new bytes from the inside of a new buffer, which it then frees.
func (j *job) message(from, to end, size int) {
	j.Helper()
	j.messages++
	data := noise(size+7, j.messages)
	source := j.upload(from.Rank, data)
	j.deliver(from, to, source+7, data[7:])
	j.ok(from.Send(harness.Here, "free", source))
}

func (j *job) hangUp(ends ...end) {
	j.Helper()
	for _, e := range ends {
		j.ok(e.API("channel_close", e.channel))
		j.holdsNothing(e.Rank)
	}
}

// Around the limits of an inline message and of a piece, and more than the stage holds.
var sizes = []int{1, 0, 2, 4099, 65_536, 65_537, 1 << 20, 1<<20 + 1, 9_500_003}

func (j *job) everySize(from, to end, lane string) {
	j.Helper()
	before := j.metric(from.Rank, harness.SentOn(lane))
	for _, size := range sizes {
		j.message(from, to, size)
	}
	require.Greater(j, j.metric(from.Rank, harness.SentOn(lane))-before, uint64(11_600_000))
	j.usedOnly(from.Rank, lane)
}

var (
	gpus     = []harness.Kind{harness.SimCUDA, harness.SimROCm6, harness.SimXPU}
	memories = append(slices.Clone(gpus), harness.Host)
	allLanes = []string{"ipc", "shm", "tcp"}
)

func TestEveryOrderedPairOnEveryLane(t *testing.T) {
	t.Parallel()
	for i, first := range memories {
		for _, second := range memories[i:] {
			lanes := allLanes
			if first != second || first == harness.Host {
				lanes = lanes[1:]
			}
			t.Run(first.Vendor+" and "+second.Vendor, func(t *testing.T) {
				onLanes(t, lanes, func(j *job, lane string) {
					a, b := j.connect(j.add(first), j.add(second))
					j.everySize(a, b, lane)
					j.everySize(b, a, lane)
					j.hangUp(a, b)
					j.join()
					for root, size := range []int{1, 1, 700_001, 700_001} {
						before := j.metric(j.ranks[root%2], harness.SentOn(lane))
						j.broadcast(uint8s, size, root%2, layout{})
						require.GreaterOrEqual(j, j.metric(j.ranks[root%2], harness.SentOn(lane))-before, uint64(size))
					}
					j.finish()
				})
			})
		}
	}
}

// Both ways at once, with the sends first and the receives in both kinds of memory.
func TestMessagesKeepTheirOrder(t *testing.T) {
	onLanes(t, allLanes, func(j *job, _ string) {
		const count = 60
		size := func(k int) int { return []int{3_000_001, 1, 70_000, 8, 40_000}[k%5] }
		a, b := j.connect(j.add(harness.SimCUDA), j.add(harness.SimCUDA))
		place := func(e end, k int, data []byte) uint64 { // every third on the host
			j.ok(e.Send(harness.Here, "device", []string{"host", "cuda", "cuda"}[k%3], min(k%3, 1)))
			return j.ok(e.Send(harness.Here, "alloc", len(data)))
		}
		var sends, receives, results [2][count]uint64
		for side, e := range []end{a, b} {
			for k := range count {
				data := noise(size(k), k+side)
				at := place(e, k, data)
				j.ok(e.Send(harness.Here, "device", "cuda", 1))
				require.NoError(j, e.Put(at, data))
				sends[side][k] = j.post(e, "send", at, len(data))
			}
		}
		for side, e := range []end{b, a} {
			for k := range count {
				results[side][k] = place(e, k/2, make([]byte, size(k)))
				receives[side][k] = j.post(e, "receive", results[side][k], size(k))
			}
			j.ok(e.wait(receives[side][count-1]))
			for k := range count - 1 {
				j.ok(e.API("wait", receives[side][k], 0, 0))
			}
			for k := range count {
				j.holds(e.Rank, results[side][k], noise(size(k), k+side), k)
			}
		}
		for k := range count {
			j.ok(a.wait(sends[0][k]))
			j.ok(b.wait(sends[1][k]))
		}
		j.hangUp(a, b)
	})
}

func TestChannelWithinOneProcessIsStaged(t *testing.T) {
	j := newJob(t)
	r := j.add(harness.SimCUDA)
	a, b := j.connect(r, r)
	j.everySize(a, b, "shm")
	require.Zero(t, j.metric(r, fallbacks))
}

// One sender closes without waiting; the other waits, and then vanishes.
func TestSenderThatLeavesAtOnceLosesNoData(t *testing.T) {
	for _, vanish := range []bool{false, true} {
		onLanes(t, allLanes, func(j *job, _ string) {
			a, b := j.connect(j.add(harness.SimROCm6), j.add(harness.SimROCm6))
			var messages []prepared
			var receives []uint64
			for i, size := range append([]int{2_000_003}, slices.Repeat([]int{65_536}, 30)...) {
				messages = append(messages, j.prepare(a.Rank, b.Rank, size))
				receives = append(receives, j.post(b, "receive", messages[i].result, size))
			}
			b.Signal(syscall.SIGSTOP)
			time.AfterFunc(100*time.Millisecond, func() { b.Signal(syscall.SIGCONT) })
			var sends []uint64
			for _, p := range messages {
				sends = append(sends, j.post(a, "send", p.source, len(p.data)))
			}
			if vanish {
				a.wait(sends[len(sends)-1])
				a.Do("vanish", 0)
			} else {
				j.hangUp(a)
			}
			require.NoError(j, a.Finish())
			for i, p := range messages {
				j.ok(b.wait(receives[i]))
				j.holds(b.Rank, p.result, p.data, i)
			}
		})
	}
}

func TestWaitsEndWhenThePeerDoes(t *testing.T) {
	for ending, message := range map[string]string{"kill": "was lost on lane", "abort": "the channel was aborted", "exit": "closed the channel"} {
		t.Run(ending, func(t *testing.T) {
			onLanes(t, allLanes, func(j *job, _ string) {
				a, b := j.connect(j.add(harness.SimXPU), j.add(harness.SimXPU))
				j.message(b, a, 200_000)
				at := j.upload(a.Rank, noise(400_000, 0))
				send, receive := j.post(a, "send", at, 200_000), j.post(a, "receive", at+200_000, 200_000)
				require.Equal(j, apiPending, a.API("wait", send, 20, 0).Wait().Code)
				second := a.Send(harness.Background, "api", "hetlink_wait", receive, forever, 0)
				first := a.Send(harness.Background, "api", "hetlink_wait", receive, forever, 0)
				time.Sleep(50 * time.Millisecond)
				switch ending {
				case "kill":
					j.forkChild(b.Rank)
					b.Kill()
				case "abort":
					j.ok(b.API("channel_abort", b.channel))
				default:
					require.NoError(j, b.Finish())
				}
				j.refused(a.wait(send), apiRemote, message)
				codes := []int{first.Wait().Code, second.Wait().Code} // one that came late finds no request
				require.Contains(j, codes, apiRemote)
				require.Subset(j, []int{apiRemote, apiArgument}, codes)
				j.refused(a.API("channel_close", a.channel), apiRemote, message)
				j.holdsNothing(a.Rank)
			})
		})
	}
}

func TestAbortAndCloseNeedNoPeer(t *testing.T) {
	for verb, code := range map[string]int{"channel_abort": 0, "channel_close": apiRemote} {
		j := newJob(t, "HETLINK_TIMEOUT=2")
		a, b := j.connect(j.add(harness.SimCUDA), j.add(harness.SimCUDA))
		j.message(a, b, 200_000)
		send := j.post(a, "send", j.upload(a.Rank, noise(200_000, 0)), 200_000)
		b.Signal(syscall.SIGSTOP)
		require.Equal(t, code, a.API(verb, a.channel).Wait().Code)
		j.refused(a.API("wait", send, 0, 0), apiRemote, "aborted|silent for 2s")
		j.holdsNothing(a.Rank)
	}
}

func TestMessageLongerThanItsReceiveIsAnErrorAndWritesNothing(t *testing.T) {
	for _, kind := range []harness.Kind{harness.Host, harness.SimCUDA} {
		for _, size := range []int{100, 200_000} {
			j := newJob(t)
			a, b := j.connect(j.add(kind), j.add(kind))
			before := noise(size, 1)
			result := j.upload(b.Rank, before)
			receive := j.post(b, "receive", result, size-1)
			j.post(a, "send", j.upload(a.Rank, noise(size, 2)), size)
			message := fmt.Sprintf("a message of %d bytes was sent to a receive of %d", size, size-1)
			j.refused(b.wait(receive), apiUsage, message)
			j.holds(b.Rank, result, before, "a refused message")
			require.Eventually(t, func() bool { return a.API("receive", a.channel, 0, 0, "out").Wait().Code == apiUsage }, harness.Patience, 50*time.Millisecond)
		}
	}
}

func TestBadCallsOfTheCAPIAreRefusedAndHarmNothing(t *testing.T) {
	j := newJob(t)
	a, b := j.connect(j.add(harness.SimROCm5), j.add(harness.Host))
	for _, e := range []end{a, b} {
		at := j.upload(e.Rank, noise(4096, 0))
		for _, verb := range []string{"send", "receive"} {
			j.refused(e.API(verb, e.channel, 0, 8, "out"), apiArgument, "^hetlink_"+verb+": the buffer is NULL")
			j.refused(e.API(verb, e.channel, 0x1000, 8, "out"), apiArgument, "neither usable host memory nor a GPU's")
			j.refused(e.API(verb, e.channel, at, 1<<39+1<<30, "out"), apiArgument, "shorter than|neither usable")
			j.refused(e.API(verb, e.channel, at, -1, "out"), apiArgument, "too large")
			j.refused(e.API(verb, e.channel, at, 8, 0), apiArgument, "the pointer for the handle is NULL")
			j.refused(e.API(verb, 0x1234, at, 8, "out"), apiArgument, "0x1234 is not a channel")
		}
		j.refused(e.wait(e.channel), apiArgument, "is not a request")
		j.refused(e.API("listen", "out", 0), apiArgument, "NULL")
		j.refused(e.API("dial", 0, "out"), apiArgument, "NULL")
		j.refused(e.API("new_id", 0), apiArgument, "NULL")
		j.refused(e.API("use_level_zero", 0, 8), apiArgument, "NULL")
		j.refused(e.API("use_level_zero", 8, 8), apiUsage, "has not loaded libze_loader")
		j.refused(e.Send(harness.Here, "dial", e.Do("api_id").Text), apiArgument, "is not a listener's")
		listener := e.Do("listen")
		require.Equal(t, apiPending, e.API("accept", listener.Value, 0, "out").Wait().Code)
		j.ok(e.API("listener_close", listener.Value))
		j.refused(e.Send(harness.Here, "dial", listener.Text), apiUsage, "nobody listens")
		require.Equal(t, apiUsage, e.Do("call_in_child", "hetlink_send", e.channel, at, 8, "out").Code)
	}
	j.message(a, b, 100)
	for range 256 {
		j.post(a, "receive", 0, 0)
	}
	j.refused(a.API("receive", a.channel, 0, 0, "out"), apiUsage, "more than 256 requests")
	j.message(a, b, 100)
	j.hangUp(a, b)
	j.refused(a.API("channel_close", a.channel), apiArgument, "has ended")
}

// joinByCAPI is join through hetlink.h.
func (j *job) joinByCAPI(kinds ...harness.Kind) *job {
	for _, kind := range kinds {
		j.add(kind)
	}
	var joins []harness.Pending
	id := j.ranks[0].Do("api_id").Text
	for i, r := range j.ranks {
		joins = append(joins, r.Send(harness.Here, "join", len(j.ranks), i, id))
	}
	for i, r := range j.ranks {
		r.Comm = j.ok(joins[i])
	}
	return j
}

// Ranks of the C API and of the preload share a communicator.
func TestCommunicatorsOfTheCAPI(t *testing.T) {
	j := newJob(t)
	ranks := []*harness.Rank{j.add(harness.SimXPU), j.add(harness.Host), j.add(harness.SimCUDA)}
	id := ranks[0].Do("api_id").Text
	var calls []harness.Pending
	for i, r := range ranks {
		calls = append(calls, r.Send(harness.Here, []string{"join", "join", "init"}[i], 3, i, id))
	}
	inputs, want := bfloats.Problem(bfloats.Exact, 3, 1021, prod)
	var buffers []uint64
	for i, r := range ranks {
		r.Comm = j.ok(calls[i])
		buffers = append(buffers, j.upload(r, slices.Concat(inputs[i], make([]byte, 3*len(want)))))
	}
	calls = nil
	for i, r := range ranks {
		at, behind := buffers[i], buffers[i]+uint64(len(want))
		if i == 2 {
			r.Call("ncclAllGather", at, behind, 1021, bfloats.Code, r.Comm, r.Stream)
			r.Call("ncclAllReduce", at, at, 1021, bfloats.Code, prod, r.Comm, r.Stream)
			r.Call("ncclBroadcast", at, behind, 1021, bfloats.Code, 1, r.Comm, r.Stream)
			continue
		}
		j.refused(r.API("all_reduce", r.Comm, at, at, 1, 14, sum, r.Stream), apiArgument, "14 is not a hetlink_type")
		j.refused(r.API("all_reduce", r.Comm, at, at, 1, 0, 5, r.Stream), apiArgument, "5 is not a hetlink_op")
		calls = append(calls, r.API("all_gather", r.Comm, at, behind, 1021, bfloats.Code, r.Stream),
			r.API("all_reduce", r.Comm, at, at, 1021, bfloats.Code, prod, r.Stream),
			r.API("broadcast", r.Comm, at, behind, 1021, bfloats.Code, 1, r.Stream), r.API("communicator_status", r.Comm))
	}
	for _, call := range calls {
		j.ok(call)
	}
	for i, r := range ranks {
		j.holds(r, buffers[i], slices.Concat(want, want, inputs[1], inputs[2]), "three collectives")
	}
	j.ok(ranks[0].API("communicator_close", ranks[0].Comm))
	j.refused(ranks[1].API("all_reduce", ranks[1].Comm, buffers[1], buffers[1], 1, 0, sum, 0), apiRemote, `rank 0 \(xpu.* has left`)
	j.refused(ranks[1].API("communicator_status", ranks[1].Comm), apiRemote, "has left")
	j.ok(ranks[1].API("communicator_abort", ranks[1].Comm))
}

func TestExample(t *testing.T) {
	cmd := exec.Command("sh", "-c", `"$0" first | "$0" second`, filepath.Join(harness.Root(), "out/example"))
	cmd.Env = harness.Host.Environment([]string{"HETLINK_IFNAME=lo", "HETLINK_DIR=" + newJob(t).options.Dir})
	out, err := cmd.CombinedOutput()
	require.NoError(t, err, string(out))
	require.Equal(t, "the sum is 42\n", string(out))
}

func TestTwoThreadsMayWaitForOneRequest(t *testing.T) {
	j := newJob(t)
	a, b := j.connect(j.add(harness.Host), j.add(harness.Host))
	buffers := j.allocate(100)
	for size := 1; size <= 100; size++ {
		request := j.post(b, "receive", buffers[1], 100)
		other := b.Send(harness.Background, "api", "hetlink_wait", request, forever, "out")
		own := b.wait(request)
		j.ok(a.wait(j.post(a, "send", buffers[0], size)))
		ended := 0
		for _, reply := range []harness.Reply{own.Wait(), other.Wait()} {
			if reply.Code == 0 {
				ended++
				require.EqualValues(t, size, reply.Value)
			} else {
				require.Contains(t, reply.Text, "is not a request, or has ended")
			}
		}
		require.Positive(t, ended)
	}
	j.hangUp(a, b)
}
