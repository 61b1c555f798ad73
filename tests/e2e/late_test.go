package e2e

import (
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

func TestLatePeerIsWaitedForAtTheEnd(t *testing.T) {
	t.Parallel()
	var all sleepers
	defer all.Wait()
	for _, ending := range [][]any{{"call", "ncclCommDestroy"}, {"exit", 0}} {
		for _, letters := range []string{"cr", "crr"} {
			all.run(t, letters, func(t *testing.T) {
				j := newJob(t, "HETLINK_TIMEOUT=2").joinIslands(letters)
				last := len(letters) - 1
				var ends []harness.Pending
				for _, r := range j.ranks[:last] {
					at := j.upload(r, repeated(1000, 5))
					j.ok(r.Call("ncclAllReduce", at, at, 1000, int32s.Code, sum, r.Comm, r.Stream))
					ends = append(ends, r.Send(harness.Here, append(ending, r.Comm)...))
				}
				j.logs(j.ranks[0], "after=4s")
				require.Regexp(t, `still waiting.*all-reduce.*late="rank `+string(rune('0'+last)), j.ranks[0].Log())
				r := j.ranks[last]
				at := j.upload(r, repeated(1000, 5))
				j.ok(r.Call("ncclAllReduce", at, at, 1000, int32s.Code, sum, r.Comm, r.Stream))
				j.holds(r, at, repeated(1000, 5*len(letters)), "the late rank's sum")
				for i, end := range ends {
					require.Contains(t, []int{0, harness.Exited}, end.Wait().Code)
					require.NoError(t, j.ranks[i].Finish())
				}
			})
		}
	}
	all.run(t, "channel", func(t *testing.T) {
		j := newJob(t, "HETLINK_TIMEOUT=2")
		a, b := j.connect(j.add(harness.Host), j.add(harness.Host))
		data := noise(3_000_000, 0)
		j.post(a, "send", j.upload(a.Rank, data), len(data))
		closed, to := a.API("channel_close", a.channel), j.upload(b.Rank, make([]byte, len(data)))
		j.logs(a.Rank, "after=4s")
		j.ok(b.wait(j.post(b, "receive", to, len(data))))
		j.holds(b.Rank, to, data, "a message that was received late")
		j.ok(closed)
	})
	for _, how := range []string{"FABRIC_EXIT=", "FABRIC_EXIT=1"} {
		all.run(t, "libfabric", func(t *testing.T) {
			out, err := onLibfabric(t, built("out/fabric"), []string{"HETLINK_TIMEOUT=2", how}, "lingering").CombinedOutput()
			require.NoError(t, err, "%s", out)
			require.Regexp(t, `still waiting for a peer to receive.*peer="process \d+`, string(out))
		})
	}
}

func TestRanksThatCloseDoNotWaitForEachOther(t *testing.T) {
	t.Parallel()
	j := newJob(t, "HETLINK_TIMEOUT=2").joinIslands("cr")
	j.allToAllInPlace(8)
	var ends []harness.Pending
	for i, r := range j.ranks {
		j.ok(j.transfer(r, "ncclRecv", 1-i, 8))
		ends = append(ends, r.Call("ncclCommDestroy", r.Comm))
	}
	for _, end := range ends {
		j.refused(end, invalidUsage, "is closing the communicator without a call to match")
	}

	a, b := j.connect(j.ranks[0], j.ranks[1])
	ends = nil
	for _, e := range []end{a, b} {
		j.post(e, "send", j.upload(e.Rank, noise(1<<20, 0)), 1<<20)
		ends = append(ends, e.API("channel_close", e.channel))
	}
	for _, end := range ends {
		j.refused(end, apiRemote, "both sides closed before every message was received")
	}
}

// The library may still hold a send that has ended.
func TestSenderInsideAnIslandStaysForItsReceiver(t *testing.T) {
	j := newJob(t).joinIslands("ccr")
	j.allToAllInPlace(8)
	j.ok(j.transfer(j.ranks[0], "ncclSend", 1, 8))
	destroyed := j.ranks[0].Call("ncclCommDestroy", j.ranks[0].Comm)
	time.Sleep(300 * time.Millisecond)
	require.Empty(t, destroyed)
	r := j.ranks[1]
	at := j.upload(r, make([]byte, 8))
	j.ok(r.Call("ncclRecv", at, 8, uint8s.Code, 0, r.Comm, r.Stream))
	j.holds(r, at, noise(8, 1), "the last send")
	j.ok(destroyed)
}

// The receiver has more receipts to ask for than their FIFO holds.
func TestSenderInsideAnIslandMayAbortOnceItsSendsHaveEnded(t *testing.T) {
	j := newJob(t).joinIslands("ccr")
	var ends []harness.Pending
	for i, r := range j.ranks[:2] {
		at := j.upload(r, noise(200, 0))
		r.Call("ncclGroupStart")
		for k := range uint64(200) {
			r.Call([]string{"ncclSend", "ncclRecv"}[i], at+k, 1, uint8s.Code, 1-i, r.Comm, r.Stream)
		}
		ends = append(ends, r.Call("ncclGroupEnd"))
	}
	for i, r := range j.ranks[:2] {
		j.ok(ends[i])
		j.ok(r.Send(harness.Here, "sync", r.Stream))
		j.ok(r.Call("ncclCommAbort", r.Comm))
		require.Empty(t, r.Log())
	}
}

func TestMateThatClosesWithoutReceivingIsNamed(t *testing.T) {
	j := newJob(t).joinIslands("ccr")
	j.allToAllInPlace(8)
	j.ok(j.transfer(j.ranks[0], "ncclSend", 1, 1<<20))
	j.ok(j.ranks[1].Call("ncclCommDestroy", j.ranks[1].Comm))
	j.refused(j.ranks[0].Call("ncclCommDestroy", j.ranks[0].Comm), remoteError, "rank 1 .* has left")
}

// suspend stops one rank, lets the others run into it, and then stops them too for twice the time-out.
func (j *job) suspend(first int, start func() []harness.Pending) {
	j.ranks[first].Signal(syscall.SIGSTOP)
	calls := start()
	time.Sleep(300 * time.Millisecond)
	for _, r := range j.ranks {
		r.Signal(syscall.SIGSTOP)
	}
	time.Sleep(6 * time.Second)
	for _, r := range append(slices.Delete(slices.Clone(j.ranks), first, first+1), j.ranks[first]) {
		r.Signal(syscall.SIGCONT)
		time.Sleep(50 * time.Millisecond)
	}
	j.among(calls, 0, 1, 2, 3).allToAllInPlace(100_000)
}

func TestSuspendedJobGoesOn(t *testing.T) {
	t.Parallel()
	var all sleepers
	defer all.Wait()
	for _, lane := range []string{"shm", "tcp"} {
		all.run(t, "joining on "+lane, func(t *testing.T) {
			j := newJob(t, "HETLINK_TIMEOUT=3", harness.Lanes(lane)).addIslands("hchr")
			id := j.ranks[0].Do("id").Text
			j.suspend(0, func() []harness.Pending { return j.inits(id, [2]int{4, 0}, [2]int{4, 1}, [2]int{4, 2}, [2]int{4, 3}) })
		})
		all.run(t, "first transfer on "+lane, func(t *testing.T) {
			j := newJob(t, "HETLINK_TIMEOUT=3", harness.Lanes(lane)).joinIslands("hchr")
			at := j.upload(j.ranks[2], noise(8, 0))
			j.suspend(2, func() []harness.Pending {
				j.transfer(j.ranks[0], "ncclSend", 2, 8)
				j.ranks[2].Call("ncclRecv", at, 8, uint8s.Code, 0, j.ranks[2].Comm, 0)
				return j.split(make([][2]int, 4)...)
			})
			j.holds(j.ranks[2], at, noise(8, 1), "the first transfer")
		})
	}
}

// Rank 1 is late, and must not hide the death of rank 2.
func TestRankKilledWhileAChildIsMadeIsNamed(t *testing.T) {
	for name, start := range map[string]func(j *job, r *harness.Rank) harness.Pending{
		"split":  func(_ *job, r *harness.Rank) harness.Pending { return r.Call("ncclCommSplit", r.Comm, 0, 0, "out", 0) },
		"shrink": func(j *job, r *harness.Rank) harness.Pending { return j.shrink(r, 0, 4) },
	} {
		t.Run(name, func(t *testing.T) {
			eachLane(t, func(j *job, _ string) {
				j.join(hosts(5)...)
				calls := []harness.Pending{start(j, j.ranks[0]), start(j, j.ranks[3])}
				j.ranks[2].Kill()
				killed := time.Now()
				for _, call := range calls {
					j.refused(call, remoteError, `rank 2 \(`)
				}
				require.Less(j, time.Since(killed), promptly)
			})
		})
	}
}

func TestRankKilledBetweenCommunicatorsIsNamedAndMayBeReplaced(t *testing.T) {
	eachLane(t, func(j *job, _ string) {
		for _, r := range j.join(hosts(2)...).ranks {
			j.ok(r.Call("ncclCommDestroy", r.Comm))
		}
		j.ranks[1].Kill()
		killed, id := time.Now(), j.ranks[0].Do("id").Text
		first := j.ranks[0].Send(harness.Here, "init", 2, 0, id)
		j.logs(j.ranks[0], "of the last communicator is gone")
		require.Less(j, time.Since(killed), promptly)
		require.Contains(j, j.ranks[0].Log(), "rank 1 (host")
		j.ok(j.add(harness.Host).Send(harness.Here, "init", 2, 1, id))
		j.ok(first)
	})
}
