package e2e

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

const anyRank = -1

// hetlink_kind.
const (
	allReduceKind = iota
	allGatherKind
	broadcastKind
	reduceKind
	reduceScatterKind
	exchangeKind
)

// meet makes a hetlink_group of the job's ranks and some new ones, and leaves its handle in each Comm.
func (j *job) meet(kinds ...harness.Kind) *job {
	for _, kind := range kinds {
		j.add(kind)
	}
	var joins []harness.Pending
	for i, id := 0, j.ranks[0].Do("api_id").Text; i < len(j.ranks); i++ {
		joins = append(joins, j.ranks[i].Send(harness.Here, "meet", len(j.ranks), i, id, forever))
	}
	for i, r := range j.ranks {
		if r.Comm = j.ok(joins[i]); r.Kind != harness.Host {
			j.ok(r.API("group_use_gpu", r.Comm))
		}
	}
	return j
}

func startGroupSum(r *harness.Rank, at uint64, count, limit, awaited int) harness.Pending {
	return r.Send(harness.Here, "start", r.Comm, r.Stream, limit, awaited, allReduceKind, sum, 0, at, at, count)
}

func ends(r *harness.Rank, request uint64) harness.Pending {
	return r.API("wait", request, forever, "out")
}

// sumTwice awaits only the second of two calls.
func (j *job) sumTwice(count int) {
	var at []uint64
	var last []harness.Pending
	for _, r := range j.ranks {
		at = append(at, j.upload(r, repeated(count, 1)))
	}
	for i, r := range j.ranks {
		startGroupSum(r, at[i], count, forever, 0)
		last = append(last, startGroupSum(r, at[i], count, forever, 1))
	}
	for i, r := range j.ranks {
		j.ok(ends(r, j.ok(last[i])))
		j.holds(r, at[i], repeated(count, len(j.ranks)*len(j.ranks)), "the sum")
	}
}

func (j *job) closeGroups() {
	for _, r := range j.ranks {
		j.ok(r.API("group_close", r.Comm, forever))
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

// everyKind gives each rank a block for every rank, whose elements are its own number from 1, plus 10 times the block's.
func (j *job) everyKind(count int) {
	n := len(j.ranks)
	blocks := func(value func(block int) int) (all []byte) {
		for block := range n {
			all = append(all, repeated(count, value(block))...)
		}
		return all
	}
	total, root := n*(n+1)/2, n-1
	for _, c := range []struct {
		kind, op, root int
		want           func(rank int) []byte
	}{
		{allReduceKind, sum, 0, func(int) []byte { return repeated(count, total) }},
		{allReduceKind, avg, 0, func(int) []byte { return repeated(count, total/n) }},
		{allGatherKind, sum, 0, func(int) []byte { return blocks(func(b int) int { return b + 1 }) }},
		{broadcastKind, sum, root, func(int) []byte { return repeated(count, n) }},
		{reduceKind, sum, root, func(rank int) []byte { return repeated(count, total*(rank/root)) }},
		{reduceScatterKind, sum, 0, func(rank int) []byte { return repeated(count, total+10*n*rank) }},
		{exchangeKind, sum, n, func(rank int) []byte { return blocks(func(b int) int { return b + 1 + 10*rank }) }},
	} {
		var from, to []uint64
		var started []harness.Pending
		for i, r := range j.ranks {
			from = append(from, j.upload(r, blocks(func(b int) int { return i + 1 + 10*b })))
			to = append(to, j.upload(r, make([]byte, 4*count*n)))
		}
		for i, r := range j.ranks {
			started = append(started, r.Send(harness.Here, "start", r.Comm, r.Stream, forever, 1, c.kind, c.op, c.root, from[i], to[i], count))
		}
		for i, r := range j.ranks {
			j.ok(ends(r, j.ok(started[i])))
			j.holds(r, to[i], c.want(i), c.kind)
		}
	}
}

func TestGroupsUseTheLibraryInsideIslands(t *testing.T) {
	t.Parallel()
	for _, letters := range []string{"ccc", "rr", "crchr"} {
		for name, env := range map[string][]string{"preloaded": nil, "alone": {"LD_PRELOAD="}} {
			t.Run(letters+" "+name, func(t *testing.T) {
				j := newJob(t, env...).addIslands(letters).meet()
				j.everyKind(3)
				j.everyKind(70_001)
				sent := j.sentBy(func() { j.sumTwice(1 << 18) })
				for i, r := range j.ranks {
					if size := strings.Count(letters, letters[i:i+1]); r.Kind != harness.Host {
						require.EqualValues(j, size, j.ok(r.Call("simLatestRanks", "out")))
						require.Greater(j, j.ok(r.Call("simLatestBytes", "out")), uint64(1<<20))
						require.Equal(j, size == len(letters), sent[i] < 1<<10, "hetlink carried %d bytes", sent[i])
					}
				}
				for _, r := range j.ranks {
					if j.ok(r.API("group_close", r.Comm, forever)); r.Kind != harness.Host {
						j.holdsNothing(r)
						require.Zero(j, j.ok(r.Call("simLive", "out")))
					}
					require.NoError(j, r.Finish())
					require.Empty(j, r.Log())
				}
			})
		}
	}
}

// The library by itself would hang, or mix up their bytes.
func TestGroupOfOneIslandNamesCallsThatDisagreeAndLostRanks(t *testing.T) {
	for name, cause := range map[string]string{"disagrees": "different calls.*1001 int32", "dies": "rank 2"} {
		t.Run(name, func(t *testing.T) {
			j := newJob(t).addIslands("ccc").meet()
			j.sumTwice(1000)
			live := j.ranks
			if name == "dies" {
				live = live[:2]
			}
			var started []harness.Pending
			for i, r := range live {
				started = append(started, startGroupSum(r, j.upload(r, repeated(1001, 1)), 1000+i/2, forever, 1))
			}
			for i, r := range live {
				reply := started[i].Wait()
				if name == "dies" && i == 0 {
					j.ranks[2].Kill()
				}
				if reply.Code == 0 {
					reply = ends(r, reply.Value).Wait()
				}
				require.NotZero(j, reply.Code)
				require.Regexp(j, cause, reply.Text)
			}
			for _, r := range live {
				j.ok(r.API("group_abort", r.Comm, 0))
				j.ok(r.Send(harness.Here, "sync", r.Stream))
				j.ok(r.API("group_close", r.Comm, forever))
				j.holdsNothing(r)
			}
		})
	}
}

// Programs for NCCL rely on its buffers in this way.
func TestShortSendsEndBeforeTheirReceivesAndOutliveTheSender(t *testing.T) {
	t.Parallel()
	for _, kind := range []harness.Kind{harness.Host, harness.SimCUDA} {
		j := newJob(t).meet(kind, kind)
		r, sender := j.ranks[0], j.ranks[1]
		send := func(size, tag int) uint64 {
			return j.ok(sender.API("group_send", sender.Comm, j.upload(sender, noise(size+1, tag)), size, 0, tag, "out"))
		}
		receive := func(size, tag int) {
			at := j.upload(r, make([]byte, size+1))
			require.EqualValues(j, size, j.ok(ends(r, j.ok(r.Send(harness.Here, "receive_from", r.Comm, at, size+1, 1, tag)))))
			j.holds(r, at, append(noise(size+1, tag)[:size], 0), size)
		}
		first := send(1, 0)
		receive(1, 0)
		j.ok(ends(sender, first))
		sizes := []int{0, 7, 3<<20 + 1}
		for round := range 2 { // the room comes back
			for tag, size := range sizes {
				j.ok(ends(sender, send(size, tag)))
			}
			require.Equal(j, apiPending, sender.API("wait", send(1<<20, 9), 200, 0).Wait().Code, "it keeps more than 4 MiB")
			if round == 0 {
				receive(1<<20, 9)
			} else {
				j.ok(ends(sender, send(1, 9)))
				sender.Kill()
				j.eventually(func() bool { return r.Send(harness.Here, "receive_from", r.Comm, 0, 0, 1, 99).Wait().Code != 0 }, "the loss is not seen")
				j.refused(r.Send(harness.Here, "receive_from", r.Comm, j.upload(r, noise(8, 0)), 8, 1, 9), apiRemote, "rank 1")
			}
			for tag, size := range sizes {
				receive(size, tag)
			}
		}
		j.ok(r.API("group_close", r.Comm, forever))
		j.holdsNothing(r)
	}
}

func TestReceiveFromAnyRankEndsOnlyWithTheLastOther(t *testing.T) {
	j := newJob(t).meet(hosts(3)...)
	r, at := j.ranks[0], j.upload(j.ranks[0], make([]byte, 8))
	receive := func() uint64 { return j.ok(r.Send(harness.Here, "receive_from", r.Comm, at, 8, anyRank, 7)) }
	first := receive()
	j.ranks[1].Kill()
	require.Equal(t, apiPending, r.API("wait", first, 300, 0).Wait().Code)
	last := j.ranks[2]
	j.ok(ends(last, j.ok(last.API("group_send", last.Comm, j.upload(last, noise(8, 2)), 8, 0, 7, "out"))))
	j.ok(ends(r, first))
	require.EqualValues(t, 2, r.Do("sender").Value)
	j.holds(r, at, noise(8, 2), "the message")
	second := receive()
	j.ok(last.API("group_close", last.Comm, forever))
	j.refused(ends(r, second), apiRemote, "rank [12]")
}

func TestGroupThatTimesOutKeepsItsStreamWaitingUntilItIsAborted(t *testing.T) {
	j := newJob(t).meet(harness.SimCUDA, harness.Host)
	j.sumTwice(3)
	r, late := j.ranks[0], j.ranks[1]
	j.ok(r.API("group_status", r.Comm))
	at, mark := j.upload(r, repeated(3, 1)), j.upload(r, make([]byte, 4))
	request := j.ok(startGroupSum(r, at, 3, 200, 1))
	r.Send(harness.Here, "copy", mark, at, 4, r.Stream)
	const cause = `rank 0 \(host.* its timeout of 200ms`
	j.refused(ends(r, request), apiRemote, cause)
	j.refused(r.API("group_status", r.Comm), apiRemote, cause)
	j.refused(startGroupSum(r, at, 3, forever, 1), apiRemote, cause)
	j.refused(ends(late, j.ok(startGroupSum(late, j.upload(late, repeated(3, 1)), 3, forever, 1))), apiRemote, cause)

	waiting := r.Stream
	r.Stream = j.ok(r.Send(harness.Here, "stream"))
	j.holds(r, mark, make([]byte, 4), "what follows the call")
	j.ok(r.API("group_abort", r.Comm, 0))
	j.ok(r.Send(harness.Here, "sync", waiting))
	j.ok(r.API("group_close", r.Comm, forever))
	j.holdsNothing(r)
}

func TestGroupsRefuseBadInput(t *testing.T) {
	j := newJob(t).meet(hosts(2)...)
	r := j.ranks[0]
	at := j.upload(r, repeated(3, 1))
	j.refused(r.API("group_send", r.Comm, at, 4, 2, 0, "out"), apiArgument, "peer 2 is not one of the ranks 0 to 1")
	j.refused(r.API("group_send", r.Comm, at, 4, anyRank, 0, "out"), apiArgument, "peer -1")
	j.refused(r.API("group_send", r.Comm, 0, 4, 1, 0, "out"), apiArgument, "NULL")
	j.refused(r.API("group_receive", r.Comm, at, 4, 0, 0, "out"), apiArgument, "the pointer to the peer is NULL")
	j.refused(r.API("group_start", r.Comm, 0, 1, 0, forever, "out"), apiArgument, "the array of calls is NULL")
	j.refused(r.API("group_start", r.Comm, j.upload(r, repeated(10, 99)), 1, 0, forever, "out"), apiArgument, "99 is not a hetlink_kind")
	j.refused(r.API("group_use_gpu", r.Comm), apiUsage, "has no GPU")
	j.refused(r.API("group_status", r.Comm+2), apiArgument, "is not a group")
	j.sumTwice(3)
	j.refused(ends(r, j.ok(startGroupSum(r, 0, 3, forever, 1))), apiArgument, "the send buffer is NULL")
	j.sumTwice(3)
	j.refused(r.Send(harness.Here, "meet", 2, 0, r.Do("api_id").Text, 100), apiRemote, "joining timed out after 100ms")
	j.closeGroups()
}
