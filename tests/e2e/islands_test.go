package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"
	"unicode"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

// addIslands starts a process for each letter. Equal letters are one island, but h has no GPU and x is an XPU without oneCCL; i has it.
// Others are simulated CUDA before r and simulated ROCm from there on; capitals are real CUDA with real NCCL.
func (j *job) addIslands(letters string) *job {
	for i, letter := range letters {
		island := "HETLINK_ISLAND=" + string(letter)
		switch {
		case letter == 'h':
			j.add(harness.Host)
		case letter == 'x':
			j.add(harness.SimXPU)
		case letter == 'i':
			j.addWithOneCCL()
		case unicode.IsUpper(letter):
			j.addWithLibrary(realCUDA, island, fmt.Sprint("NCCL_HOSTID=", i), "NCCL_SOCKET_IFNAME=lo", "NCCL_IB_DISABLE=1", "NCCL_NET_PLUGIN=none")
		case letter >= 'r':
			j.addWithLibrary(harness.SimROCm6, island)
		default:
			j.addWithLibrary(harness.SimCUDA, island)
		}
	}
	return j
}

func (j *job) joinIslands(letters string) *job { return j.addIslands(letters).join() }

// sentBy returns the bytes that hetlink sends for each rank during f.
func (j *job) sentBy(f func()) (sent []uint64) {
	total := func(r *harness.Rank) (sum uint64) {
		for _, lane := range allLanes {
			sum += j.metric(r, harness.SentOn(lane))
		}
		return sum
	}
	for _, r := range j.ranks {
		sent = append(sent, total(r))
	}
	f()
	for i, r := range j.ranks {
		sent[i] = total(r) - sent[i]
	}
	return sent
}

// finishIslands also checks that each island was the library's, and that it was freed.
func (j *job) finishIslands(letters string) {
	for i, r := range j.ranks {
		if size := strings.Count(letters, letters[i:i+1]); r.Kind.Sim != "" && r.Kind != harness.SimXPU {
			require.EqualValues(j, size, j.ok(r.Call("simLatestRanks", "out")))
			require.Equal(j, size > 1, j.ok(r.Call("simLatestBytes", "out")) > 1<<20)
		}
	}
	for i, r := range j.ranks {
		j.ok(r.Call("ncclCommDestroy", r.Comm))
		if j.holdsNothing(r); r.Kind.Sim != "" && r.Kind != harness.SimXPU {
			require.Zero(j, j.ok(r.Call("simLive", "out")), i)
		}
		require.NoError(j, r.Finish())
		require.Empty(j, r.Log())
	}
}

func TestIslandsPassEveryCollective(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ letters, lane, env string }{
		{"ccrr", "shm", "SIM_JITTER=300"}, {"crcc", "tcp", "SIM_ONE_QUEUE=1"}, {"crchrc", "shm", "SIM_ONE_QUEUE=1"}, {"cdxdc", "ipc", "SIM_BLOCKING=1"},
	} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			j := newJob(t, harness.Lanes(c.lane), c.env).joinIslands(c.letters)
			j.sweepLapping(len(c.letters) == 4, layouts[1:3])
			j.everyOtherCollective()
			j.finishIslands(c.letters)
		})
	}
}

// islandsTakeEveryTypeAndOperation needs four ranks, so that averages are exact.
func (j *job) islandsTakeEveryTypeAndOperation() {
	j.everyTypeAndOperation()
	j.preMultipliedSums(1009, elements)
	j.preMultipliedSums(40_009, elements[5:8])
	for i, e := range elements {
		for op := sum; op <= avg; op++ {
			j.reduceAndReduceScatter(e, map[bool]int{true: 17_003, false: 251}[op == avg], op, (i+op)%4)
		}
		j.allReduce(e, 70_001, avg, layout{})
	}
}

func TestIslandsTakeEveryTypeAndOperation(t *testing.T) {
	t.Parallel()
	newJob(t).joinIslands("chcr").islandsTakeEveryTypeAndOperation()
}

// severalChunks has more than the three that a rank's scratch memory holds.
func (j *job) severalChunks() { j.reduceAndReduceScatter(float64s, 7_000_003/len(j.ranks), sum, 1) }

func TestChunksReuseTheirScratchMemory(t *testing.T) {
	t.Parallel()
	newJob(t, "SIM_JITTER=20000").joinIslands("ccr").severalChunks()
}

func TestOnlyWhatMustCrossesBetweenIslands(t *testing.T) {
	const mib, report = 1 << 20, 32 // ranks tell each other of an all-to-all
	eachLane(t, func(j *job, lane string) {
		j.joinIslands("ccrc")
		j.allToAll(func(int, int) int { return 8 }, true) // which makes the connectors
		require.InDeltaSlice(j, []uint64{mib, mib, 3 * mib, mib}, j.sentBy(func() { j.allReduce(float32s, 3*mib/4, sum, layout{}) }), report)
		require.InDeltaSlice(j, []uint64{1280, 1280, 3840, 1280}, j.sentBy(func() { j.allReduce(float32s, 960, sum, layout{}) }), report)
		require.InDeltaSlice(j, []uint64{mib, mib, 0, mib}, j.sentBy(func() { j.broadcast(uint8s, 3*mib, 3, layout{}) }), report)
		require.InDeltaSlice(j, []uint64{mib, mib, mib, mib}, j.sentBy(func() { j.allGather(uint8s, mib, layout{}) }), report)
		require.InDeltaSlice(j, []uint64{mib, mib, 3 * mib, mib}, j.sentBy(func() { j.allToAll(func(int, int) int { return mib }, true) }), report)
		j.carried(lane, 3*mib)
	})
}

func TestRanksThatShareAGPUOrDifferInVersionFormIslandsByThemselves(t *testing.T) {
	j := newJob(t)
	for _, env := range []string{"SIM_GPU_ID=10", "SIM_GPU_ID=10", "SIM_GPU_ID=20", "SIM_NCCL_VERSION=22705", "SIM_GPU_ID=20"} {
		j.addWithLibrary(harness.SimCUDA, env)
	}
	j.join().allReduce(float32s, 1_000_003, sum, layout{})
	j.finishIslands("abacb")
}

func TestIslandsKeepTheOrderOfCalls(t *testing.T) {
	newJob(t).joinIslands("crc").staysOrderedAcrossStreams()
}

// A send that waits in its FIFO must not get in a collective's way.
func TestCollectivePassesASendThatHasNotBeenReceived(t *testing.T) {
	j := newJob(t).joinIslands("ccrr")
	j.allToAll(func(int, int) int { return 8 }, true)
	j.ok(j.transfer(j.ranks[0], "ncclSend", 2, 1000))
	j.allReduce(float32s, 100_003, sum, layout{})
	r := j.ranks[2]
	at := j.upload(r, make([]byte, 1000))
	j.ok(r.Call("ncclRecv", at, 1000, uint8s.Code, 0, r.Comm, r.Stream))
	j.holds(r, at, noise(1000, 1), "a send from before the collective")
}

// Rank 0's send across cannot end until its receive inside has.
func (j *job) transfersProgressInsideAndAcrossAtOnce() {
	const size = 17 << 20
	j.allToAll(func(int, int) int { return 8 }, true)
	for _, step := range []struct {
		rank      int
		functions string
		peers     []int
	}{{0, "Send Recv", []int{2, 1}}, {1, "Send", []int{0}}, {1, "Send", []int{2}}, {2, "Recv", []int{1}}, {2, "Recv", []int{0}}} {
		r := j.ranks[step.rank]
		r.Call("ncclGroupStart")
		for i, function := range strings.Fields(step.functions) {
			r.Call("nccl"+function, j.ok(r.Send(harness.Here, "alloc", size)), size, uint8s.Code, step.peers[i], r.Comm, r.Stream)
		}
		j.ok(r.Call("ncclGroupEnd"))
	}
	for _, r := range j.ranks {
		j.ok(r.Send(harness.Here, "sync", r.Stream))
	}
}

func TestTransfersProgressInsideAndAcrossAtOnce(t *testing.T) {
	newJob(t).joinIslands("ccr").transfersProgressInsideAndAcrossAtOnce()
}

// abortAll expects that streams wait until then, and no longer.
func (j *job) abortAll(ranks []*harness.Rank) {
	for _, r := range ranks {
		require.NotZero(j, r.Do("query", r.Stream).Code, "a stream went on")
	}
	for _, r := range ranks {
		j.ok(r.Call("ncclCommAbort", r.Comm))
		j.ok(r.Send(harness.Here, "sync", r.Stream))
		j.holdsNothing(r)
	}
}

// disagree has rank 1 make another call than its island's other ranks, who come before it.
// It returns the ranks whose streams have the call. Any other had heard of the failure, and refused it.
func (j *job) disagree(count, otherCount, otherType, otherOp int) (waiting []*harness.Rank) {
	const room = 4 << 20
	var calls []harness.Pending
	for i, r := range j.ranks {
		at := j.upload(r, make([]byte, room))
		args := map[bool][]any{false: {count, float32s.Code, sum}, true: {otherCount, otherType, otherOp}}[i == 1]
		calls = append(calls, r.Call("ncclAllReduce", slices.Concat([]any{at, at}, args, []any{r.Comm, r.Stream})...))
	}
	theirs := fmt.Sprintf(`rank 1 \(.* called all-reduce \(%s\) of %d %s`, []string{"sum", "prod"}[otherOp], otherCount, `\w+`)
	ours := fmt.Sprintf(`rank [02] \(.* called all-reduce \(sum\) of %d float32`, count)
	for i, r := range j.ranks {
		if j.failedCall(r, calls[i], invalidUsage, fmt.Sprintf("%s, but %s|%[2]s, but %[1]s", theirs, ours)) {
			waiting = append(waiting, r)
		}
	}
	require.NotEmpty(j, waiting)
	return waiting
}

func TestIslandsNameRanksThatDisagree(t *testing.T) {
	for _, other := range [][3]int{{500_001, float32s.Code, sum}, {100, float32s.Code, sum}, {500_000, int32s.Code, sum}, {500_000, float32s.Code, prod}, {500_000, e4m3s.Code, sum}} {
		j := newJob(t).joinIslands("cccr")
		j.disagree(500_000, other[0], other[1], other[2])
		j.abortAll(j.ranks[1:2])
	}
}

// killInsideAnIsland has the others wait for the victim in the library and in hetlink.
func (j *job) killInsideAnIsland(victim int) (others []*harness.Rank) {
	others = slices.Delete(slices.Clone(j.ranks), victim, victim+1)
	for _, r := range others {
		j.ok(j.startSum(r, harness.Here, 1_000_000))
	}
	j.ranks[victim].Kill()
	for _, r := range others {
		j.asyncError(r, remoteError, lostRank(victim))
	}
	return others
}

func TestRankKilledInsideAnIslandIsNamedOnAll(t *testing.T) {
	eachLane(t, func(j *job, _ string) {
		others := j.joinIslands("cccrr").killInsideAnIsland(1)
		j.abortAll(others)
		require.Zero(j, j.ok(others[0].Call("simLive", "out")))
	})
}

// Rank 0 is in the library, waiting for rank 2, and rank 1 waits for their sum.
func (j *job) abortInTheLibrary() {
	for _, i := range []int{0, 1, 3} {
		j.ok(j.startSum(j.ranks[i], harness.Here, 1000))
	}
	time.Sleep(300 * time.Millisecond)
	j.abortAll(j.ranks[:1])
	j.asyncError(j.ranks[1], remoteError, `rank 0 .* aborted the communicator during a collective`)
	j.abortAll(j.ranks[1:2])
}

func TestAbortPassesNoHalfResultToAnotherIsland(t *testing.T) {
	newJob(t).joinIslands("crcc").abortInTheLibrary()
}

// Rank 0 waits for the other island, with the library's broadcast of the sum queued behind that.
func (j *job) leaveBeforeTheOutwardStep(function string) {
	for _, i := range []int{0, 1, 3} {
		j.ok(j.startSum(j.ranks[i], harness.Here, 1000))
	}
	time.Sleep(300 * time.Millisecond)
	if r := j.ranks[0]; function == "exit" {
		r.Do("exit", 1)
	} else {
		j.ok(r.Call(function, r.Comm))
	}
	j.asyncError(j.ranks[1], remoteError, `rank 0 .* during a collective`)
	j.abortAll(j.ranks[1:2])
}

func TestAbortOrExitPassesNoHalfResultToTheOwnIsland(t *testing.T) {
	for _, function := range []string{"ncclCommAbort", "exit"} {
		newJob(t).joinIslands("ccrr").leaveBeforeTheOutwardStep(function)
	}
}

func TestLibraryThatDoesNotBlock(t *testing.T) {
	j := newJob(t, "NCCL_COMM_BLOCKING=0").joinIslands("ccr")
	j.everyOtherCollective()
	j.finishIslands("ccr")
}

func TestSplitsConfigReachesItsIslands(t *testing.T) {
	j := newJob(t).joinIslands("ccr")
	var calls []harness.Pending
	for _, r := range j.ranks {
		calls = append(calls, r.Call("ncclCommSplit", r.Comm, 0, 0, "out", j.ok(r.Send(harness.Here, "words", 8, 64, configMagic, 7<<32|1))))
	}
	j.among(calls, 0, 1, 2)
	require.EqualValues(t, 7, j.ok(j.ranks[0].Call("simLatestClusterSize", "out")))
}

// A library's first transfer waits for its peer, so both must take the communicators in one order.
func TestGroupOfFirstTransfersOnTwoCommunicators(t *testing.T) {
	j := newJob(t).joinIslands("ccr")
	second, results := j.split(make([][2]int, 3)...), make([]uint64, 2)
	var ends []harness.Pending
	for i, r := range j.ranks[:2] {
		comms, from := []uint64{r.Comm, j.ok(second[i])}, j.upload(r, noise(8, i))
		results[i] = j.upload(r, make([]byte, 8))
		r.Call("ncclGroupStart")
		r.Call("ncclSend", from, 8, uint8s.Code, 1-i, comms[i], r.Stream)
		r.Call("ncclRecv", results[i], 8, uint8s.Code, 1-i, comms[1-i], r.Stream)
		ends = append(ends, r.Call("ncclGroupEnd"))
	}
	for i, r := range j.ranks[:2] {
		j.ok(ends[i])
		j.holds(r, results[i], noise(8, 1-i), "a group on two communicators")
	}
}

func TestShrinkMakesNewIslands(t *testing.T) {
	j := newJob(t).joinIslands("cccrr")
	j.killInsideAnIsland(1)
	calls := make([]harness.Pending, 5)
	for _, i := range []int{0, 2, 3, 4} {
		calls[i] = j.shrink(j.ranks[i], 1, 1)
	}
	j.among(calls, 0, 2, 3, 4).allReduce(float32s, 1_000_003, sum, layout{})
	require.EqualValues(t, 2, j.ok(j.ranks[0].Call("simLatestRanks", "out")))
	require.EqualValues(t, 1, j.ok(j.ranks[0].Call("simLive", "out")))
}

func TestLibraryThatCannotStartFailsEveryRanksInit(t *testing.T) {
	j := newJob(t).addIslands("ccrr")
	j.misbehave(j.ranks[1], "library-init")
	for _, call := range j.inits(j.ranks[0].Do("id").Text, [2]int{4, 0}, [2]int{4, 1}, [2]int{4, 2}, [2]int{4, 3}) {
		reply := call.Wait()
		require.NotZero(t, reply.Code)
		require.Regexp(t, `rank 1 \(.*ncclCommInitRank of NCCL 22809 failed.*the simulated library refused`, reply.Text)
	}
}

func TestLibrarysErrorsReachEveryRank(t *testing.T) {
	for _, fault := range []string{"library-call", "library-async"} {
		j := newJob(t).joinIslands("ccrr")
		j.misbehave(j.ranks[3], fault)
		j.startSum(j.ranks[3], harness.Here, 1000).Wait()
		for _, r := range slices.Backward(j.ranks) {
			j.eventually(func() bool { return j.ok(r.Call("ncclCommGetAsyncError", r.Comm, "out")) != 0 }, "no error")
			require.Regexp(t, `rank 3 \(.* of RCCL 22809 failed`, r.Call("ncclCommGetAsyncError", r.Comm, "out").Wait().Text)
		}
	}
}

func TestAbortAndExitDoNotWaitForACallInTheLibrary(t *testing.T) {
	j := newJob(t).joinIslands("ccr")
	var calls []harness.Pending
	for _, r := range j.ranks[:2] {
		j.misbehave(r, "library-connect")
		calls = append(calls, j.startSum(r, harness.Background, 1000))
	}
	time.Sleep(200 * time.Millisecond)
	j.ok(j.ranks[0].Call("ncclCommAbort", j.ranks[0].Comm))
	require.Positive(t, calls[0].Wait().Code)
	require.NoError(t, j.ranks[1].Finish())
}

func TestBadBuffersDoNotReachTheLibrary(t *testing.T) {
	j := newJob(t).joinIslands("ccr")
	r := j.ranks[0]
	at := j.upload(r, noise(4096, 0))
	j.refused(r.Call("ncclAllReduce", at, 0x1000, 8, float32s.Code, sum, r.Comm, r.Stream), invalidArgument, "the receive buffer at 0x1000")
	j.refused(r.Call("ncclAllReduce", at, at, 1<<20, float32s.Code, sum, r.Comm, r.Stream), invalidArgument, "is shorter than")
	j.refused(r.Call("ncclAllReduce", at, at+2002, 500, float32s.Code, sum, r.Comm, r.Stream), invalidArgument, "float32 must be aligned to 4 bytes")
	j.refused(r.Call("ncclSend", 0x1000, 8, 0, 1, r.Comm, r.Stream), invalidArgument, "the send buffer at 0x1000")
	j.refused(r.Call("ncclRecv", at, 1<<20, 0, 1, r.Comm, r.Stream), invalidArgument, "the receive buffer .* is shorter than")
	j.everyOtherCollective()
}
