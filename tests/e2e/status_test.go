package e2e

import (
	"encoding/json"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/internal/report"
	"github.com/hetlink/hetlink/tests/harness"
)

func (j *job) status(args ...string) string {
	return output(j, hetlink(j, []string{"HETLINK_DIR=" + j.options.Dir}, append([]string{"status", "--interval", "100ms"}, args...)...))
}

// statusSays waits, since a rank makes a call a moment after it is told to.
func (j *job) statusSays(pattern string) (text string) {
	j.Helper()
	require.EventuallyWithT(j, func(c *assert.CollectT) { text = j.status(); assert.Regexp(c, pattern, text) }, harness.Patience, 10*time.Millisecond)
	return text
}

func TestStatusNamesTheRankThatIsMissing(t *testing.T) {
	t.Parallel()
	j := newJob(t).addIslands("cch")
	late := j.add(harness.SimROCm6, "HETLINK_DIR="+harness.SocketDir(t)) // as on another host
	j.join().allReduce(float32s, 100_000, sum, layout{})
	healthy := j.status()
	require.Regexp(t, `(?s)rank 0 of 4 \(cuda\), collectives made: 1\s+island: ranks 0-1, one of 3.*to rank 3 \(rocm, on .*\): tcp`, healthy)
	require.NotContains(t, healthy, "WAITING")

	var calls []harness.Pending
	for _, r := range j.ranks[:3] {
		calls = append(calls, j.startSum(r, harness.Here, 1000))
	}
	j.statusSays(`WAITING: communicator \w+, ranks 0-2: in collective 2, .*all-reduce.*1000.*\n +waiting for rank 3 \(rocm, on .*\), which has not made this call; collectives made: 1\n$`)
	late.Signal(syscall.SIGSTOP)
	j.statusSays(`waiting for rank 3 \(rocm, on .*\), which cannot be asked: .*\n$`)
	late.Signal(syscall.SIGCONT)

	// Being watched has done the job no harm.
	for _, call := range append(calls, j.startSum(late, harness.Here, 1000)) {
		j.ok(call)
	}
	j.allReduce(float32s, 1000, sum, layout{})
	j.finish()
	require.Contains(t, j.status(), "No process of yours")
}

func TestStatusNamesThePeerOfAReceive(t *testing.T) {
	t.Parallel()
	j := newJob(t).join(mixed...)
	r := j.ranks[0]
	r.Call("ncclRecv", j.upload(r, noise(100, 0)), 100, uint8s.Code, 2, r.Comm, r.Stream)
	j.statusSays(`rank 0: in sends and receives for .*\n +waiting for rank 2 \(host, on .*\)\n$`)

	j.ranks[1].Signal(syscall.SIGSTOP)
	j.statusSays(fmt.Sprintf("SILENT: process %d: no answer", j.ranks[1].PID()))
}

func TestStatusNamesOnlyThePeersOfTheOldestCall(t *testing.T) {
	t.Parallel()
	j := newJob(t).join(mixed...)
	j.allToAll(func(int, int) int { return 8 }, true) // which makes the connectors
	r := j.ranks[0]
	at := j.upload(r, noise(100, 0))
	j.ok(r.Call("ncclRecv", at, 100, uint8s.Code, 2, r.Comm, r.Stream))
	j.ok(r.Call("ncclRecv", at, 100, uint8s.Code, 1, r.Comm, r.Stream))
	j.statusSays(`rank 0: in sends and receives for .*\n +waiting for rank 2 \(host, on .*\)\n$`)

	// Its age counts from the end of the call before, and not from the first question.
	j.ok(j.ranks[2].Call("ncclSend", j.upload(j.ranks[2], noise(100, 0)), 100, uint8s.Code, 0, j.ranks[2].Comm, 0))
	time.Sleep(3 * time.Second)
	require.Regexp(t, `rank 0: in sends and receives for [1-9].*s\n +waiting for rank 1 \(rocm, on .*\)\n$`, j.status())
}

func TestStatusDoesNotBlameARankThatHasAShortSend(t *testing.T) {
	t.Parallel()
	j := newJob(t, algorithm("auto")).joinIslands("ccr")
	j.allToAllInPlace(8)
	r := j.ranks[0]
	at := j.upload(r, noise(200, 0))
	r.Call("ncclGroupStart")
	r.Call("ncclSend", at, 100, uint8s.Code, 1, r.Comm, r.Stream)
	r.Call("ncclRecv", at+100, 100, uint8s.Code, 2, r.Comm, r.Stream)
	j.ok(r.Call("ncclGroupEnd"))
	j.statusSays(`rank 0: in sends and receives for .*\n +waiting for rank 2 \(rocm, on .*\)\n$`)
}

func TestStatusDoesNotBlameARankForItsReplays(t *testing.T) {
	t.Parallel()
	j := newJob(t).join(mixed...)
	r := j.ranks[0]
	at := j.upload(r, noise(40, 0))
	graph := j.capture(r, func() { j.ok(r.Call("ncclAllReduce", at, at, 10, int32s.Code, sum, r.Comm, r.Stream)) })
	for range 2 {
		j.driver(r, "GraphLaunch", graph, r.Stream)
		second, third := j.startSum(j.ranks[1], harness.Here, 10), j.startSum(j.ranks[2], harness.Here, 10)
		j.ok(second)
		j.ok(third)
	}
	j.ok(j.startSum(r, harness.Here, 10))
	j.ok(j.startSum(j.ranks[1], harness.Here, 10))
	text := j.statusSays(`(WAITING.*\n +perhaps waiting for rank 2 .*\n){2}$`)
	require.NotContains(t, text, "waiting for rank 0")
}

func TestStatusNamesTheRankThatSkipsASplit(t *testing.T) {
	t.Parallel()
	j := newJob(t).join(hosts(3)...)
	var calls []harness.Pending
	for _, r := range j.ranks[:2] {
		calls = append(calls, r.Send(harness.Background, "call", "ncclCommSplit", r.Comm, 0, 0, "out", 0))
	}
	j.statusSays(`rank 0: in a split for .*\n +waiting for rank 2 `)
	j.eventually(func() bool { return j.metric(j.ranks[1], "hetlink_oldest_call_seconds") > 0 }, "the alert would not fire")

	j.ranks[2].Kill()
	for _, call := range calls {
		j.refused(call, remoteError, `^[^(]*`+lostRank(2))
	}
}

func TestStatusNamesRanksThatHaveNotJoined(t *testing.T) {
	t.Parallel()
	j := newJob(t)
	r := j.add(harness.Host)
	r.Send(harness.Here, "init", 5, 2, r.Do("id").Text)
	j.statusSays(`JOINING: a communicator of 5 ranks has waited .* for ranks 0-1, 3-4\.`)
	r.Kill()
	require.Contains(t, j.status(), "No process of yours", "its socket is left behind")
}

func TestStatusShowsRates(t *testing.T) {
	t.Parallel()
	j := newJob(t).join(hosts(2)...)
	for _, r := range j.ranks {
		at := j.upload(r, noise(4096, 0))
		r.Send(harness.Here, "time_calls", 0, 1<<40, "ncclAllReduce", at, at, 1024, int32s.Code, sum, r.Comm, r.Stream)
	}
	j.eventually(func() bool {
		var s struct{ Processes []report.Process }
		require.NoError(t, json.Unmarshal([]byte(j.status("--json")), &s))
		return len(s.Processes) == 2 && s.Processes[0].Lanes[1].Name == "shm" && s.Processes[0].Lanes[1].SendRate > 0
	}, "no rate")
}

func TestStatusAnswersOnlyTheOwner(t *testing.T) {
	t.Parallel()
	if os.Geteuid() != 0 {
		t.Skip("needs root, to become another user")
	}
	j := newJob(t).join(harness.Host)
	sockets, _ := filepath.Glob(j.options.Dir + "/*" + report.Suffix)
	require.Len(t, sockets, 1)
	require.NoError(t, os.Chmod(j.options.Dir, 0o777))
	require.NoError(t, os.Chmod(sockets[0], 0o777))
	askAs := func(uid uintptr) string {
		// Only this thread changes its user, and it must not end: the ranks that it has started would die with it.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		become := func(uid uintptr) {
			_, _, errno := syscall.RawSyscall(syscall.SYS_SETRESUID, ^uintptr(0), uid, ^uintptr(0))
			require.Zero(t, errno)
		}
		become(uid)
		conn, err := net.Dial("unix", sockets[0])
		become(0)
		require.NoError(t, err)
		_, _ = fmt.Fprintf(conn, "GET %s HTTP/1.0\r\n\r\n", report.Path) // it may have hung up
		text, _ := io.ReadAll(conn)
		require.NoError(t, conn.Close())
		return string(text)
	}
	require.Empty(t, askAs(12345))
	require.Contains(t, askAs(0), `"communicators"`)
}

func TestStatusOutlivesItsFolder(t *testing.T) {
	j := newJob(t).join(hosts(2)...)
	require.NoError(t, os.RemoveAll(j.options.Dir))
	require.Regexp(t, `(?s)rank 0 of 2.*rank 1 of 2`, j.status())
	j.join().allReduce(float32s, 100_003, sum, layout{})
	j.carried("shm", 100_000)
}
