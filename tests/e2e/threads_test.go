package e2e

import (
	"fmt"
	"os"
	"regexp"
	"slices"
	"strconv"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

// signalsIn returns one of the sets in a thread's status.
func signalsIn(t require.TestingT, status, name string) uint64 {
	set, err := strconv.ParseUint(regexp.MustCompile(name + `:\t(\w+)`).FindStringSubmatch(status)[1], 16, 64)
	require.NoError(t, err)
	return set
}

// With GOGC=1 Go stops the world all the time, for which it would use signals.
func TestHostMayRemoveItsSignalStack(t *testing.T) {
	for _, microseconds := range []int{0, 200} {
		j := newJob(t, "GOGC=1").join(hosts(2)...)
		var calls []harness.Pending
		for _, r := range j.ranks {
			at := j.upload(r, noise(1<<20, 0))
			j.ok(r.Send(harness.Here, "no_signal_stack"))
			j.ok(r.Send(harness.Here, "tick", microseconds))
			calls = append(calls, r.Send(harness.Background, "time_calls", 0, 3000, "ncclGetUniqueId", j.upload(r, noise(128, 0))),
				r.Send(harness.Here, "time_calls", 0, 300, "ncclAllReduce", at, at, 1<<18, int32s.Code, sum, r.Comm, 0))
		}
		for _, call := range calls {
			j.ok(call)
		}
		j.allReduce(float32s, 100_003, sum, layout{})
		j.finish()
	}
}

func TestHostKeepsItsMaskAndItsHandlers(t *testing.T) {
	j := newJob(t)
	r := j.add(harness.Host)
	j.ok(r.Send(harness.Here, "block", int(syscall.SIGCHLD)))
	before := proc(t, r, "status")
	j.join(harness.Host).allReduce(float32s, 1009, sum, layout{})
	after := proc(t, r, "status")
	require.Equal(t, signalsIn(t, before, "SigBlk"), signalsIn(t, after, "SigBlk"))
	require.Zero(t, signalsIn(t, after, "SigCgt")&(1<<(syscall.SIGURG-1)|1<<(syscall.SIGPIPE-1)))
}

// Or they would take them from a host that waits for them, and run its handlers on a goroutine's stack.
func TestGosThreadsBlockTheHostsSignals(t *testing.T) {
	j := newJob(t, harness.Lanes("tcp"))
	r := j.add(harness.Host)
	own := entries(t, r, "task")
	j.join(harness.Host).allReduce(float32s, 5_000_003, sum, layout{})
	all := entries(t, r, "task")
	require.Greater(t, len(all), len(own)+2)
	for _, task := range all {
		if slices.ContainsFunc(own, func(e os.DirEntry) bool { return e.Name() == task.Name() }) {
			continue
		}
		blocked := signalsIn(t, proc(t, r, "task/"+task.Name()+"/status"), "SigBlk")
		for _, signal := range []syscall.Signal{syscall.SIGCHLD, syscall.SIGPROF, 34, syscall.SIGALRM, syscall.SIGTERM} {
			require.NotZero(t, blocked&(1<<(signal-1)), "%v", signal)
		}
	}
}

func TestCallsFromASmallStackOrAFibre(t *testing.T) {
	for _, where := range []harness.Where{harness.SmallThread, harness.Fibre} {
		j := newJob(t).addIslands("hcc")
		id := j.ranks[0].Send(where, "id").Wait()
		require.NoError(t, id.Err())
		var calls []harness.Pending
		for i, r := range j.ranks {
			on := where
			if on == harness.SmallThread && r.Kind != harness.Host { // a new thread has no GPU current
				on = harness.Here
			}
			calls = append(calls, r.Send(on, "init", 3, i, id.Text))
		}
		j.among(calls, 0, 1, 2)
		inputs, want := int32s.Problem(int32s.Exact, 3, 100_003, sum)
		j.each("a sum", inputs, [][]byte{want, want, want}, func(_ int, r *harness.Rank, from, to uint64) harness.Pending {
			return r.Send(where, "call", "ncclAllReduce", from, to, 100_003, int32s.Code, sum, r.Comm, r.Stream)
		})
	}
}

// A rank that is given its id first enters Go on a spare stack. Go then asks for the stack's bounds on every call.
func TestCallsReadNoFile(t *testing.T) {
	j := newJob(t).join(harness.Host, harness.Host)
	r := j.ranks[1]
	reads := func() int {
		count, err := strconv.Atoi(regexp.MustCompile(`syscr: (\d+)`).FindStringSubmatch(proc(t, r, fmt.Sprintf("task/%d/io", r.PID())))[1])
		require.NoError(t, err)
		return count
	}
	for _, where := range []harness.Where{harness.Here, harness.Fibre} {
		before := reads()
		for range 100 {
			require.NoError(t, r.Send(where, "call", "ncclAllReduce", 0, 0, 0, int32s.Code, sum, r.Comm, r.Stream).Wait().Err())
			require.NoError(t, j.ranks[0].Do("call", "ncclAllReduce", 0, 0, 0, int32s.Code, sum, j.ranks[0].Comm, j.ranks[0].Stream).Err())
		}
		require.Less(t, reads()-before, 150, "each command is one read")
	}
}

func TestUnusedIDsCostNextToNothing(t *testing.T) {
	const ids = 20_000
	j := newJob(t)
	r := j.add(harness.Host)
	require.NoError(t, r.Do("id").Err())
	before := statusKiB(t, r, "RssAnon")
	j.ok(r.Send(harness.Here, "time_calls", 0, ids, "ncclGetUniqueId", j.upload(r, noise(128, 0))))
	require.Less(t, statusKiB(t, r, "RssAnon"), before+ids)
}
