package e2e

import (
	"fmt"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

const notReady = 600 // from a stream that is still waiting

// startSum starts a sum of count elements on one rank.
func (j *job) startSum(r *harness.Rank, where harness.Where, count int) harness.Pending {
	at := j.upload(r, noise(4*count, 0))
	return r.Send(where, "call", "ncclAllReduce", at, at, count, int32s.Code, sum, r.Comm, r.Stream)
}

// forkChild gives the rank a child that outlives it.
func (j *job) forkChild(r *harness.Rank) (child int) {
	child = int(j.ok(r.Send(harness.Here, "fork")))
	j.Cleanup(func() { require.NoError(j, syscall.Kill(child, syscall.SIGKILL), "the child should have lived") })
	return child
}

func (j *job) killedDuringACollective(victim int) {
	j.allReduce(float32s, 500_009, sum, layout{}) // so that every connection is open
	j.forkChild(j.ranks[victim])
	calls := map[*harness.Rank]harness.Pending{}
	for i, r := range j.ranks {
		if i != victim {
			calls[r] = j.startSum(r, harness.Here, 500_009)
		}
	}
	time.Sleep(50 * time.Millisecond) // usually enough for them to be waiting
	j.ranks[victim].Kill()
	for r, call := range calls {
		reply := call.Wait()
		call <- reply
		j.failedCall(r, call, remoteError, lostRank(victim))
		if reply.Code == 0 {
			require.Equal(j, notReady, r.Do("query", r.Stream).Code, "only an abort may release the stream")
		}
		j.refused(r.Call("ncclBcast", j.ok(r.Send(harness.Here, "alloc", 8)), 8, 0, 0, r.Comm, r.Stream), remoteError, lostRank(victim))
	}
	for r := range calls {
		j.ok(r.Call("ncclCommAbort", r.Comm))
		j.ok(r.Send(harness.Here, "sync", r.Stream))
		require.Regexp(j, lostRank(victim), r.Log())
		require.NoError(j, r.Finish())
	}
}

func TestKilledRankIsNamedOnAllOthers(t *testing.T) {
	for victim := range 3 {
		t.Run(fmt.Sprint("rank ", victim), func(t *testing.T) {
			eachLane(t, func(j *job, _ string) {
				j.join(harness.SimCUDA, harness.SimROCm6, harness.Host, harness.Host).killedDuringACollective(victim)
			})
		})
	}
}

func TestKilledRankIsNamedWhileOthersAreIdle(t *testing.T) {
	eachLane(t, func(j *job, _ string) {
		j.join(harness.Host, harness.Host, harness.SimCUDA, harness.Host, harness.Host)
		j.forkChild(j.ranks[1])
		waiting := j.startSum(j.ranks[4], harness.Here, 10) // behind neighbours that never call
		j.ranks[1].Kill()
		j.refused(waiting, remoteError, lostRank(1))
		for _, i := range []int{0, 2, 3} {
			j.asyncError(j.ranks[i], remoteError, lostRank(1))
		}
	})
}

func TestFrozenRankIsLostButSlowOneIsNot(t *testing.T) {
	eachLane(t, func(j *job, _ string) {
		j.options.Env = append(j.options.Env, "HETLINK_TIMEOUT=2")
		j.join(hosts(2)...)
		early := j.startSum(j.ranks[0], harness.Here, 10)
		time.Sleep(3 * time.Second)
		j.ok(j.startSum(j.ranks[1], harness.Here, 10))
		j.ok(early)

		j.ranks[1].Signal(syscall.SIGSTOP)
		j.refused(j.startSum(j.ranks[0], harness.Here, 10), remoteError, lostRank(1)+".*silent for 2s")
	})
}

func TestRankKilledWhileOthersJoin(t *testing.T) {
	eachLane(t, func(j *job, _ string) {
		j.options.Env = append(j.options.Env, "HETLINK_TIMEOUT=2")
		first, second := j.add(harness.Host), j.add(harness.Host)
		id := first.Do("id").Text
		waiting := first.Send(harness.Here, "init", 3, 0, id)
		second.Send(harness.Here, "init", 3, 1, id)
		require.Eventually(j, func() bool { return first.Log() != "" }, harness.Patience, 10*time.Millisecond)
		require.Contains(j, first.Log(), "still waiting for ranks to join")
		require.Contains(j, first.Log(), "ranks [2]")
		second.Kill()
		j.refused(waiting, remoteError, lostRank(1))
	})
}

// The root is gone before the others have even begun.
func TestRootThatExitsAtOnceLosesNoData(t *testing.T) {
	for _, ending := range []string{"exit", "vanish"} {
		for _, kind := range []harness.Kind{harness.Host, harness.SimCUDA} {
			t.Run(ending+" "+kind.Vendor, func(t *testing.T) {
				eachLane(t, func(j *job, _ string) { j.join(kind, harness.Host, harness.SimROCm6).rootExits(ending) })
			})
		}
	}
}

func (j *job) rootExits(ending string) {
	data, root := noise(3_000_001, 1), j.ranks[0]
	root.Call("ncclBcast", j.upload(root, data), len(data), uint8s.Code, 0, root.Comm, root.Stream)
	if ending == "vanish" {
		root.Send(harness.Here, "sync", root.Stream) // _exit gives nobody the chance to wait
	}
	require.Equal(j, harness.Exited, root.Do(ending, 0).Code)
	require.NoError(j, root.Finish())
	for _, r := range j.ranks[1:] {
		at := j.ok(r.Send(harness.Here, "alloc", len(data)))
		j.ok(r.Call("ncclBcast", at, len(data), uint8s.Code, 0, r.Comm, r.Stream))
		j.holds(r, at, data, "a broadcast from a rank that is gone")
	}
}

func TestRanksThatExitAfterAnAllReduceLoseNoData(t *testing.T) {
	inputs, want := float32s.Problem(float32s.Exact, 3, 1_000_003, sum)
	for stays := range 3 {
		for _, ending := range []string{"exit", "vanish"} {
			t.Run(fmt.Sprint(ending, " all but ", stays), func(t *testing.T) {
				eachLane(t, func(j *job, _ string) {
					j.join(mixed...)
					var buffers []uint64
					for i, r := range j.ranks {
						buffers = append(buffers, j.upload(r, inputs[i]))
					}
					var call harness.Pending
					for i, r := range j.ranks {
						p := r.Call("ncclAllReduce", buffers[i], buffers[i], 1_000_003, float32s.Code, sum, r.Comm, r.Stream)
						if i == stays {
							call = p
							continue
						}
						if ending == "vanish" {
							r.Send(harness.Here, "sync", r.Stream)
						}
						r.Send(harness.Here, ending, 0)
					}
					j.ok(call)
					j.holds(j.ranks[stays], buffers[stays], want, "the last all-reduce")
					for _, r := range j.ranks {
						require.NoError(j, r.Finish())
						require.Empty(j, r.Log())
					}
				})
			})
		}
	}
}

func TestRankThatLeftIsNoErrorUntilItIsNeeded(t *testing.T) {
	eachLane(t, func(j *job, _ string) {
		j.join(mixed...)
		require.NoError(j, j.ranks[1].Finish())
		time.Sleep(700 * time.Millisecond) // a lost rank would have been reported by now
		for _, r := range []*harness.Rank{j.ranks[0], j.ranks[2]} {
			require.Zero(j, j.ok(r.Call("ncclCommGetAsyncError", r.Comm, "out")))
		}
		for _, r := range []*harness.Rank{j.ranks[0], j.ranks[2]} {
			j.failedCall(r, j.startSum(r, harness.Here, 10), remoteError, `rank 1 \(rocm, .* has left`)
		}
	})
}

func TestAbortReleasesACallWithoutAnyPeer(t *testing.T) {
	for _, kind := range []harness.Kind{harness.Host, harness.SimCUDA} {
		t.Run(kind.Vendor, func(t *testing.T) {
			eachLane(t, func(j *job, _ string) {
				r, peer := j.join(kind, harness.Host).ranks[0], j.ranks[1]
				peer.Signal(syscall.SIGSTOP)
				call := j.startSum(r, harness.Background, 100_003)
				require.Eventually(j, func() bool { return len(call) > 0 || kind == harness.Host }, harness.Patience, time.Millisecond)
				time.Sleep(200 * time.Millisecond)
				j.ok(r.Call("ncclCommAbort", r.Comm))
				if reply := call.Wait(); kind == harness.Host {
					require.Positive(j, reply.Code, reply.Text)
				} else {
					require.NoError(j, reply.Err())
				}
				j.ok(r.Send(harness.Here, "sync", r.Stream))
				require.NoError(j, r.Finish())

				peer.Signal(syscall.SIGCONT)
				j.refused(j.startSum(peer, harness.Here, 100_003), remoteError, `rank 0 \(`)
			})
		})
	}
}

func TestDestroyDoesNotWaitForAFrozenPeer(t *testing.T) {
	j := newJob(t, "HETLINK_TIMEOUT=2").join(harness.SimCUDA, harness.Host)
	r := j.ranks[0]
	j.ok(j.startSum(r, harness.Here, 10))
	j.ranks[1].Signal(syscall.SIGSTOP)
	j.refused(r.Call("ncclCommDestroy", r.Comm), remoteError, lostRank(1))
	j.ok(r.Send(harness.Here, "sync", r.Stream))
}

// The peer runs for a moment every half second, so the one call outlasts the time-out.
func TestDestroyWaitsForACallThatStillMoves(t *testing.T) {
	j := newJob(t, "HETLINK_TIMEOUT=2").join(harness.SimCUDA, harness.Host)
	const count = 100 << 20
	var calls []harness.Pending
	for _, r := range j.ranks {
		at := j.ok(r.Send(harness.Here, "alloc", 2*count))
		calls = append(calls, r.Call("ncclAllReduce", at, at, count, float16s.Code, sum, r.Comm, r.Stream))
	}
	destroyed := j.ranks[0].Call("ncclCommDestroy", j.ranks[0].Comm)
	for range 6 {
		j.ranks[1].Signal(syscall.SIGSTOP)
		time.Sleep(500 * time.Millisecond)
		require.Empty(t, destroyed)
		j.ranks[1].Signal(syscall.SIGCONT)
		time.Sleep(40 * time.Millisecond)
	}
	for _, call := range append(calls, destroyed) {
		j.ok(call)
	}
}

func TestRanksThatMakeDifferentCallsAreTold(t *testing.T) {
	eachLane(t, func(j *job, _ string) {
		j.join(mixed...)
		var calls []harness.Pending
		for i, r := range j.ranks {
			calls = append(calls, j.startSum(r, harness.Here, []int{1000, 1001, 1000}[i]))
		}
		for i, r := range j.ranks {
			j.failedCall(r, calls[i], invalidUsage, `different calls: rank . .* all-reduce \(sum\) of 100. int32, but rank . .* of 100. int32`)
		}
	})
}

func TestFP8FamiliesAreCopiedButNeverReducedTogether(t *testing.T) {
	j := newJob(t)
	j.add(harness.SimROCm6, onMI300)
	j.join(harness.SimCUDA).broadcast(e4m3s, 1021, 0, layout{})
	var calls []harness.Pending
	for _, r := range j.ranks {
		at := j.upload(r, noise(64, 0))
		calls = append(calls, r.Call("ncclAllReduce", at, at, 64, e4m3s.Code, sum, r.Comm, r.Stream))
	}
	for i, r := range j.ranks {
		j.failedCall(r, calls[i], invalidUsage, "float8_e4m3fnuz")
	}
}
