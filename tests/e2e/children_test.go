package e2e

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

const inProgress, noColor, configMagic = 7, -1, 0xcafebeef

// among returns a job of some of the ranks, in this order, on communicators that they have just made.
func (j *job) among(calls []harness.Pending, ranks ...int) *job {
	j.Helper()
	child := &job{TB: j.TB, where: j.where}
	for place, i := range ranks {
		r := j.ranks[i]
		r.Comm, child.ranks = j.ok(calls[i]), append(child.ranks, r)
		require.EqualValues(j, place, j.ok(r.Call("ncclCommUserRank", r.Comm, "out")))
		require.EqualValues(j, len(ranks), j.ok(r.Call("ncclCommCount", r.Comm, "out")))
	}
	return child
}

func (j *job) split(wishes ...[2]int) (calls []harness.Pending) {
	for i, r := range j.ranks {
		calls = append(calls, r.Call("ncclCommSplit", r.Comm, wishes[i][0], wishes[i][1], "out", 0))
	}
	return calls
}

func TestSplit(t *testing.T) {
	eachLane(t, func(j *job, _ string) {
		j.join(everyone...)
		calls := j.split([2]int{noColor, 0}, [2]int{7, 5}, [2]int{0, 0}, [2]int{7, -5}, [2]int{7, 5})
		require.Zero(j, j.ok(calls[0]))
		require.NoError(j, j.ranks[0].Finish()) // it led the split, and owes nobody anything now
		three, one := j.among(calls, 3, 1, 4), j.among(calls, 2)
		three.everyOtherCollective()
		one.allReduce(float32s, 1021, sum, layout{})
		three.among(three.split([2]int{1, 0}, [2]int{noColor, 0}, [2]int{1, 0}), 0, 2).allReduce(float32s, 1021, sum, layout{})
	})
}

func TestSplitGivesAnIslandToItsVendor(t *testing.T) {
	j := newJob(t)
	for _, kind := range []harness.Kind{harness.SimCUDA, harness.SimROCm6, harness.SimCUDA, harness.SimROCm6} {
		j.addWithLibrary(kind)
	}
	calls := j.join().split([2]int{0, 0}, [2]int{1, 0}, [2]int{0, 0}, [2]int{1, 0})
	for i, r := range j.ranks {
		parent := r.Comm
		r.Comm = j.ok(calls[i])
		j.ok(r.Call("ncclCommDestroy", parent))
	}
	for first := range 2 {
		(&job{TB: t, where: j.where, ranks: []*harness.Rank{j.ranks[first], j.ranks[first+2]}}).wentToTheVendor()
	}
}

func TestSplitFailsIfARankHasLeft(t *testing.T) {
	j := newJob(t).join(hosts(5)...)
	require.NoError(t, j.ranks[2].Finish())
	for i, call := range j.split(make([][2]int, 5)...) {
		if i != 2 {
			j.refused(call, remoteError, `cannot reach rank 2 \(host`)
		}
	}
}

func (j *job) shrink(r *harness.Rank, flags int, excluded ...any) harness.Pending {
	list := j.ok(r.Send(harness.Here, append([]any{"words", 4}, excluded...)...))
	return r.Call("ncclCommShrink", r.Comm, list, len(excluded), "out", 0, flags)
}

func TestShrinkGoesOnWithoutAKilledRank(t *testing.T) {
	eachLane(t, func(j *job, _ string) {
		j.join(harness.Host, harness.SimCUDA, harness.SimXPU, harness.SimROCm5)
		calls := make([]harness.Pending, 4)
		for _, r := range j.ranks[1:] {
			j.ok(j.startSum(r, harness.Here, 1000))
		}
		j.ranks[0].Kill()
		for i, r := range j.ranks[1:] {
			j.asyncError(r, remoteError, lostRank(0))
			calls[i+1] = j.shrink(r, 1, 0)
		}
		parents := []uint64{j.ranks[1].Comm, j.ranks[2].Comm, j.ranks[3].Comm}
		rest := j.among(calls, 1, 2, 3)
		rest.allReduce(float32s, 100_003, sum, layout{})
		for i, r := range rest.ranks {
			require.Zero(j, j.ok(r.Call("ncclCommGetAsyncError", parents[i], "out")), "PyTorch asks the parent")
			j.refused(r.Call("ncclBcast", j.upload(r, noise(8, 0)), 8, 0, 1, parents[i], r.Stream), remoteError, lostRank(0))
			j.ok(r.Call("ncclCommDestroy", parents[i]))
		}
		rest.allReduce(float32s, 100_003, sum, layout{})
	})
}

func TestShrinkThatMissesADeadRankFailsForAllAndMayBeRetried(t *testing.T) {
	j := newJob(t).join(hosts(4)...)
	j.ranks[1].Kill()
	j.ranks[3].Kill()
	for _, call := range []harness.Pending{j.shrink(j.ranks[0], 1, 3), j.shrink(j.ranks[2], 1, 3)} {
		j.refused(call, remoteError, `rank 1 \(host`)
	}
	j.among([]harness.Pending{0: j.shrink(j.ranks[0], 1, 1, 3), 2: j.shrink(j.ranks[2], 1, 1, 3)}, 0, 2).allReduce(float32s, 7, sum, layout{})
}

func TestTwoSplitsInOneGroup(t *testing.T) {
	j := newJob(t).join(hosts(4)...)
	for range 8 {
		var children []uint64
		var calls []harness.Pending
		for i, r := range j.ranks {
			children = append(children, j.ok(r.Send(harness.Here, "words", 8)))
			r.Call("ncclGroupStart")
			r.Call("ncclCommSplit", r.Comm, i/2, 0, children[i], 0)
			r.Call("ncclCommSplit", r.Comm, i%2, 0, children[i]+8, 0)
			calls = append(calls, r.Call("ncclGroupEnd"))
		}
		for i, r := range j.ranks {
			j.ok(calls[i])
			for k, rank := range []int{i % 2, i / 2} {
				child := r.Do("word_at", children[i], k).Value
				require.EqualValues(t, rank, j.ok(r.Call("ncclCommUserRank", child, "out")))
				require.EqualValues(t, 2, j.ok(r.Call("ncclCommCount", child, "out")))
			}
		}
	}
}

func TestBadShrinksAreRefused(t *testing.T) {
	j := newJob(t).join(hosts(4)...)
	j.refused(j.shrink(j.ranks[0], 0, 0), invalidArgument, "rank 0 cannot exclude rank 0")
	j.refused(j.shrink(j.ranks[0], 0, 4), invalidArgument, "cannot exclude rank 4 of 4")
	j.refused(j.shrink(j.ranks[0], 2, 1), invalidArgument, "flags of 0 or")
	j.refused(j.ranks[0].Call("ncclCommSplit", j.ranks[0].Comm, -2, 0, "out", 0), invalidArgument, "the colour -2 is negative")
	for _, call := range []harness.Pending{j.shrink(j.ranks[0], 0, 2, 3), j.shrink(j.ranks[1], 0, 3)} {
		j.refused(call, invalidUsage, "rank 0 .* and rank 1 .* exclude different ranks")
	}
}

// startInit returns at once, with a handle that is not ready.
func (j *job) startInit(r *harness.Rank, size, rank int, id string) {
	j.Helper()
	reply := r.Do("init", size, rank, id, 0, configMagic, 1)
	require.Equal(j, inProgress, reply.Code, reply.Text)
	r.Comm = reply.Value
}

func (j *job) outcome(r *harness.Rank) (reply harness.Reply) {
	j.eventually(func() bool {
		reply = r.Call("ncclCommGetAsyncError", r.Comm, "out").Wait()
		return reply.Value != inProgress
	}, "the init does not end")
	return reply
}

func TestInitThatDoesNotBlock(t *testing.T) {
	for _, kind := range []harness.Kind{harness.SimROCm6, harness.SimCUDA} {
		j := newJob(t)
		first, second := j.addWithLibrary(harness.SimCUDA), j.addWithLibrary(kind)
		id := first.Do("id").Text
		j.startInit(first, 2, 0, id)
		require.EqualValues(t, inProgress, j.ok(first.Call("ncclCommGetAsyncError", first.Comm, "out")))
		j.startInit(second, 2, 1, id)
		require.Zero(t, j.outcome(first).Value)
		require.EqualValues(t, 2, j.ok(second.Call("ncclCommCount", second.Comm, "out")), "a call that comes early waits")
		if kind == harness.SimROCm6 {
			j.everyOtherCollective()
		} else { // the simulated library ends the process on any handle but its own
			j.refused(first.Call("ncclAllReduce", 0, 0, 8, float32s.Code, sum, first.Comm, 0), invalidArgument, "^the simulated library refused$")
		}
		j.finish()
	}
}

func TestInitThatDoesNotBlockFailsOrIsAborted(t *testing.T) {
	j := newJob(t)
	first, second := j.add(harness.SimCUDA), j.add(harness.Host)
	id := first.Do("id").Text
	j.startInit(first, 3, 0, id)
	j.startInit(second, 3, 1, id)
	time.Sleep(200 * time.Millisecond) // for both to have reached the root
	j.ok(second.Call("ncclCommAbort", second.Comm))
	j.refused(second.Call("ncclCommCount", second.Comm, "out"), invalidArgument, "has been destroyed")
	reply := j.outcome(first)
	require.EqualValues(t, remoteError, reply.Value)
	require.Contains(t, reply.Text, "aborted while its ranks were joining")
	j.ok(first.Call("ncclCommDestroy", first.Comm))
}

func TestInitThatDoesNotBlockHidesNoErrorOfItsGroup(t *testing.T) {
	j := newJob(t).join(hosts(2)...)
	r := j.ranks[0]
	id := r.Do("id").Text
	j.ok(r.Call("ncclGroupStart"))
	j.ok(r.Send(harness.Here, "init", 1, 0, id, 1, configMagic, 1))
	j.ok(r.Call("ncclAllReduce", 0, 0, 8, float32s.Code, sum, r.Comm, r.Stream))
	j.refused(r.Call("ncclGroupEnd"), invalidArgument, "the send buffer is NULL")
}

// One thread drives both GPUs, with no vendor's library behind it.
func TestInitAll(t *testing.T) {
	for _, kind := range []harness.Kind{harness.SimCUDA, harness.SimROCm6, harness.Host} {
		j := newJob(t)
		r := j.add(kind)
		comms := j.ok(r.Send(harness.Here, "words", 8))
		if kind != harness.Host {
			j.refused(r.Call("ncclCommInitAll", comms, 3, 0), invalidArgument, "there is no .* GPU 2")
		}
		j.ok(r.Call("ncclCommInitAll", comms, 2, j.ok(r.Send(harness.Here, "words", 4, 1, 0))))
		data := noise(20<<20, 0)
		j.ok(r.Call("ncclGroupStart"))
		var at uint64
		for rank, function := range []string{"ncclSend", "ncclRecv"} {
			r.Kind.Ordinal = kind.Ordinal * (1 - rank)
			require.NoError(t, r.Open())
			at = j.upload(r, noise(len(data), rank))
			j.ok(r.Call(function, at, len(data), uint8s.Code, 1-rank, r.Do("word_at", comms, rank).Value, r.Stream))
		}
		j.ok(r.Call("ncclGroupEnd"))
		j.holds(r, at, data, "a send within one process")
	}
}
