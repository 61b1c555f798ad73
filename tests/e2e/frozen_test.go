package e2e

import (
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

func TestFrozenPeerIsLostThroughEveryFrontEnd(t *testing.T) {
	t.Parallel()
	const peer = `(process \d+ on this host|(127.0.0.1|\[::1]):\d+): ` // where a front end knows no ranks
	var all sleepers
	defer all.Wait()
	for frontEnd, test := range map[string]func(j *job, lost string){
		"net plugin": func(j *job, lost string) {
			j.failedOnce(j.startNet("killed_receiver", newestNet)[0], remoteError, peer+lost)
		},
		"libfabric": func(j *job, lost string) {
			require.Regexp(j, peer+lost, output(j, onLibfabric(j, built("out/fabric"), j.options.Env, "leaving")))
		},
		"UCX": func(j *job, lost string) {
			require.Regexp(j, "(?s)"+peer+lost+".*the callback had: Connection reset", ucx22.run(j, "killed", j.options.Env...))
		},
		"oneCCL": func(j *job, lost string) {
			_, call := j.waitingXPU(harness.Preloaded, false, false)
			j.ranks[1].Signal(syscall.SIGSTOP)
			j.refused(call, cclSystemError, `rank 1 \(cuda, on .*\) was `+lost)
		},
		"joining": func(j *job, lost string) {
			first, second := j.add(harness.Host), j.add(harness.Host)
			id := first.Do("id").Text
			waiting := second.Send(harness.Here, "init", 3, 1, id)
			j.eventually(func() bool { return first.Log() != "" }, "the root does not miss the others")
			first.Signal(syscall.SIGSTOP)
			j.refused(waiting, remoteError, "the process that made the unique id was "+lost)
		},
	} {
		all.run(t, frontEnd, func(t *testing.T) {
			eachLane(t, func(j *job, lane string) {
				j.options.Env = append(j.options.Env, "HETLINK_TIMEOUT=2", "FREEZE=4")
				test(j, "lost on lane "+lane+": silent for 2s")
			})
		})
	}
	t.Run("PyTorch", func(t *testing.T) {
		require.Contains(t, torchrun(t, 2, "faults.py frozen", "HETLINK_TIMEOUT=2"), "failed well")
	})
	t.Run("IPC", func(t *testing.T) {
		j := newJob(t, "HETLINK_TIMEOUT=2")
		a, b := j.connect(j.add(harness.SimCUDA), j.add(harness.SimCUDA))
		j.message(a, b, 3_000_000)
		j.join().allReduce(float32s, 1<<18, sum, layout{})
		j.carried("ipc", 1<<20)
		at := j.upload(a.Rank, noise(3_000_000, 0))
		b.Signal(syscall.SIGSTOP)
		send := j.post(a, "send", at, 3_000_000)
		j.failedCall(a.Rank, j.startSum(a.Rank, harness.Here, 10), remoteError, lostRank(1)+" shm: silent for 2s")
		j.refused(a.wait(send), apiRemote, "lost on lane shm: silent for 2s")
	})
}

func TestKilledRankIsAnErrorPromptly(t *testing.T) {
	for victim := range 2 {
		onLanes(t, allLanes, func(j *job, _ string) {
			j.join(harness.SimCUDA, harness.SimCUDA).allReduce(float32s, 500_009, sum, layout{})
			j.ranks[victim].Kill()
			start := time.Now()
			j.asyncError(j.ranks[1-victim], remoteError, lostRank(victim))
			require.Less(j, time.Since(start), promptly)
			require.Positive(j, j.metric(j.ranks[1-victim], "hetlink_lost_peers_total"))
		})
	}
}

// A broken connection looks like a killed peer's, and a stopped peer cannot make a new one.
func TestStoppedPeerWhoseConnectionsBreakIsNotLost(t *testing.T) {
	t.Parallel()
	var all sleepers
	defer all.Wait()
	for stopped, name := range []string{"dialer", "acceptor"} {
		all.run(t, name, func(t *testing.T) {
			j := newJob(t, harness.Lanes("tcp"))
			x := j.newProxy(nil)
			a, b := x.connect(harness.Host, harness.Host)
			j.message(a, b, 3_000_000)
			j.ranks[stopped].Signal(syscall.SIGSTOP)
			x.hangUp()
			time.Sleep(3 * time.Second)
			j.ranks[stopped].Signal(syscall.SIGCONT)
			j.message(b, a, 3_000_000)
			require.Positive(j, j.metric(a.Rank, reconnects))
		})
	}
}
