package e2e

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

// hetlink_status, and a timeout_ms.
const (
	groupArgument, groupUsage, groupRemote, groupPending = 1, 2, 3, -1

	noLimit, anyRank = -1, -1
)

// meet makes a hetlink_group of new processes, and leaves its handle in each Comm.
func (j *job) meet(kinds ...harness.Kind) *job {
	for _, kind := range kinds {
		j.add(kind)
	}
	var joins []harness.Pending
	for i, id := 0, j.ranks[0].Do("api_id").Text; i < len(j.ranks); i++ {
		joins = append(joins, j.ranks[i].Send(harness.Here, "meet", len(j.ranks), i, id, noLimit))
	}
	for i, r := range j.ranks {
		if r.Comm = j.ok(joins[i]); r.Kind != harness.Host {
			j.ok(r.API("group_use_gpu", r.Comm))
		}
	}
	return j
}

func startSum(r *harness.Rank, at uint64, count, limit, awaited int) harness.Pending {
	return r.Send(harness.Here, "start_sum", r.Comm, at, count, r.Stream, limit, awaited)
}

func ends(r *harness.Rank, request uint64) harness.Pending {
	return r.API("wait", request, noLimit, "out")
}

// sumTwice awaits only the second of two calls.
func (j *job) sumTwice(count int) {
	var at []uint64
	var last []harness.Pending
	for _, r := range j.ranks {
		at = append(at, j.upload(r, repeated(count, 1)))
	}
	for i, r := range j.ranks {
		startSum(r, at[i], count, noLimit, 0)
		last = append(last, startSum(r, at[i], count, noLimit, 1))
	}
	for i, r := range j.ranks {
		j.ok(ends(r, j.ok(last[i])))
		j.holds(r, at[i], repeated(count, len(j.ranks)*len(j.ranks)), "the sum")
	}
}

func (j *job) closeGroups() {
	for _, r := range j.ranks {
		j.ok(r.API("group_close", r.Comm, noLimit))
		j.eventually(func() bool { return j.metric(r, pinnedBytes)+j.metric(r, imports) == 0 }, "memory is left")
		require.NoError(j, r.Finish())
		require.Empty(j, r.Log())
	}
}

func TestGroupsRunCallsAndMessagesInAnyMemory(t *testing.T) {
	t.Parallel()
	eachLane(t, func(j *job, lane string) {
		j.meet(harness.SimCUDA, harness.SimROCm6, harness.SimXPU, harness.Host)
		for _, r := range j.ranks {
			require.Zero(j, j.metric(r, pinnedBytes), "a group without a collective")
		}
		// Each posts receives from all in one order of the tags, and then sends to all in the other.
		sizes, n := []int{0, 5, 3<<20 + 1}, len(j.ranks)
		room, requests := map[[3]int]uint64{}, make([][]uint64, n)
		for i, r := range j.ranks {
			for peer := range n {
				for tag, size := range sizes {
					room[[3]int{i, peer, tag}] = j.upload(r, make([]byte, size+1))
					requests[i] = append(requests[i], j.ok(r.Send(harness.Here, "receive_from", r.Comm, room[[3]int{i, peer, tag}], size+1, peer, tag)))
				}
			}
		}
		j.sumTwice(100_003) // which none of those holds up
		for i, r := range j.ranks {
			for tag, size := range slices.Backward(sizes) {
				at := j.upload(r, noise(size+1, i+tag))
				for peer := range n {
					requests[i] = append(requests[i], j.ok(r.API("group_send", r.Comm, at, size, peer, tag, "out")))
				}
			}
		}
		for i, r := range j.ranks {
			for k, request := range requests[i] {
				if size := j.ok(ends(r, request)); k < n*len(sizes) {
					require.EqualValues(j, sizes[k%len(sizes)], size)
				}
			}
		}
		for key, at := range room {
			size := sizes[key[2]]
			j.holds(j.ranks[key[0]], at, append(noise(size+1, key[1]+key[2])[:size], 0), key)
		}
		j.carried(lane, 9<<20)
		j.closeGroups()
	})
}

func TestReceiveFromAnyRankEndsOnlyWithTheLastOther(t *testing.T) {
	j := newJob(t).meet(hosts(3)...)
	r, at := j.ranks[0], j.upload(j.ranks[0], make([]byte, 8))
	receive := func() uint64 { return j.ok(r.Send(harness.Here, "receive_from", r.Comm, at, 8, anyRank, 7)) }
	first := receive()
	j.ranks[1].Kill()
	require.Equal(t, groupPending, r.API("wait", first, 300, 0).Wait().Code)
	last := j.ranks[2]
	j.ok(ends(last, j.ok(last.API("group_send", last.Comm, j.upload(last, noise(8, 2)), 8, 0, 7, "out"))))
	j.ok(ends(r, first))
	require.EqualValues(t, 2, r.Do("sender").Value)
	j.holds(r, at, noise(8, 2), "the message")
	second := receive()
	j.ok(last.API("group_close", last.Comm, noLimit))
	j.refused(ends(r, second), groupRemote, "rank [12]")
}

func TestGroupThatTimesOutKeepsItsStreamWaitingUntilItIsAborted(t *testing.T) {
	j := newJob(t).meet(harness.SimCUDA, harness.Host)
	j.sumTwice(3)
	r, late := j.ranks[0], j.ranks[1]
	j.ok(r.API("group_status", r.Comm))
	at, mark := j.upload(r, repeated(3, 1)), j.upload(r, make([]byte, 4))
	request := j.ok(startSum(r, at, 3, 200, 1))
	r.Send(harness.Here, "copy", mark, at, 4, r.Stream)
	const cause = `rank 0 \(host.* its timeout of 200ms`
	j.refused(ends(r, request), groupRemote, cause)
	j.refused(r.API("group_status", r.Comm), groupRemote, cause)
	j.refused(startSum(r, at, 3, noLimit, 1), groupRemote, cause)
	j.refused(ends(late, j.ok(startSum(late, j.upload(late, repeated(3, 1)), 3, noLimit, 1))), groupRemote, cause)

	waiting := r.Stream
	r.Stream = j.ok(r.Send(harness.Here, "stream"))
	j.holds(r, mark, make([]byte, 4), "what follows the call")
	j.ok(r.API("group_abort", r.Comm, 0))
	j.ok(r.Send(harness.Here, "sync", waiting))
	j.ok(r.API("group_close", r.Comm, noLimit))
	j.holdsNothing(r)
}

func TestGroupsRefuseBadInput(t *testing.T) {
	j := newJob(t).meet(hosts(2)...)
	r := j.ranks[0]
	at := j.upload(r, repeated(3, 1))
	j.refused(r.API("group_send", r.Comm, at, 4, 2, 0, "out"), groupArgument, "peer 2 is not one of the ranks 0 to 1")
	j.refused(r.API("group_send", r.Comm, at, 4, anyRank, 0, "out"), groupArgument, "peer -1")
	j.refused(r.API("group_send", r.Comm, 0, 4, 1, 0, "out"), groupArgument, "NULL")
	j.refused(r.API("group_receive", r.Comm, at, 4, 0, 0, "out"), groupArgument, "the pointer to the peer is NULL")
	j.refused(r.API("group_start", r.Comm, 0, 1, 0, noLimit, "out"), groupArgument, "the array of calls is NULL")
	j.refused(r.API("group_start", r.Comm, j.upload(r, repeated(10, 99)), 1, 0, noLimit, "out"), groupArgument, "99 is not a hetlink_kind")
	j.refused(r.API("group_use_gpu", r.Comm), groupUsage, "has no GPU")
	j.refused(r.API("group_status", r.Comm+2), groupArgument, "is not a group")
	j.sumTwice(3)
	j.refused(ends(r, j.ok(startSum(r, 0, 3, noLimit, 1))), groupArgument, "the send buffer is NULL")
	j.sumTwice(3)
	j.refused(r.Send(harness.Here, "meet", 2, 0, r.Do("api_id").Text, 100), groupRemote, "joining timed out after 100ms")
	j.closeGroups()
}
