package e2e

import (
	"encoding/json"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

// steps has each rank work for its own time and then make a call, again and again, for as long as f runs.
func (j *job) steps(work []time.Duration, call func(i int) harness.Pending, f func()) {
	var stepping sync.WaitGroup
	var last, made atomic.Int64
	last.Store(1 << 62)
	for i, r := range j.ranks {
		stepping.Go(func() {
			for step := int64(0); step < last.Load(); step++ {
				made.Store(step)
				time.Sleep(work[i])
				assert.NoError(j, call(i).Wait().Err())
				assert.NoError(j, r.Do("sync", r.Stream).Err())
			}
		})
	}
	defer stepping.Wait()
	defer func() { last.Store(made.Load() + 4) }()
	f()
}

func (j *job) jobStatus(args ...string) string {
	return j.status(append([]string{"--job", "--interval", "1500ms"}, args...)...)
}

// jobStatusSays asks again if need be, since other work on the machine slows ranks too.
func (j *job) jobStatusSays(pattern string) (text string) {
	j.Helper()
	require.EventuallyWithT(j, func(c *assert.CollectT) { text = j.jobStatus(); assert.Regexp(c, pattern, text) }, harness.Patience, time.Millisecond)
	return text
}

func TestJobStatusNamesTheSlowRankOnAnotherHostAndTheShares(t *testing.T) {
	const count, quick = 1 << 16, 100 * time.Millisecond
	j := newJob(t, "HETLINK_PACK=on").addIslands("cch")
	j.add(harness.SimROCm6, "HETLINK_DIR="+harness.SocketDir(t), "SIM_FAULT=blind", "HETLINK_METRICS="+freePort(t)) // as on another host
	j.join()
	var buffers []uint64
	for _, r := range j.ranks {
		buffers = append(buffers, j.upload(r, make([]byte, 4*count)))
	}
	call := func(i int) harness.Pending {
		r := j.ranks[i]
		return r.Call("ncclAllReduce", buffers[i], buffers[i], count, float32s.Code, sum, r.Comm, r.Stream)
	}
	require.Contains(t, j.status("--job"), "No rank has made a call")

	j.steps([]time.Duration{quick, quick, quick, 2 * quick}, call, func() {
		text := j.jobStatusSays(`SLOW: rank 3 \(rocm, on .*\) holds the job up`)
		require.Regexp(t, `\n +1 +\S+ +cuda +0 +\S+ .*\n +2 +\S+ +cpu +1 .*/s +[1-9]\d% .*\n +3 +\S+ +rocm +2 +tcp +[\d.]+ [kM]B/s +[\d.]+ [kM]B/s `, text)
		require.Regexp(t, `FALLBACK: rank 3: no_kernel: \w+`, text)

		require.EventuallyWithT(t, func(c *assert.CollectT) {
			var answer struct {
				Jobs []struct {
					Ranks []struct {
						Share float64
						Time  struct{ Waiting float64 }
					}
				}
			}
			require.NoError(c, json.Unmarshal([]byte(j.jobStatus("--json")), &answer))
			ranks := answer.Jobs[0].Ranks
			for _, r := range ranks[:3] {
				assert.InEpsilon(c, 2, r.Share/ranks[3].Share, 0.2)
				assert.Greater(c, r.Time.Waiting, 2*ranks[3].Time.Waiting)
			}
		}, harness.Patience, time.Millisecond)
	})
	j.steps([]time.Duration{quick, quick, quick, quick}, call, func() { j.jobStatusSays("No rank holds the others up") })
	require.GreaterOrEqual(t, j.metric(j.ranks[3], `hetlink_time_seconds_total{gpu="1",state="computing"}`), uint64(2))

	waiting := call(0)
	require.Eventually(t, func() bool { return strings.Contains(j.status("--job"), "STUCK") }, harness.Patience, time.Millisecond)
	j.ranks[3].Signal(syscall.SIGSTOP)
	require.Regexp(t, `SILENT: rank 3: `, j.status("--job"))
	j.ranks[3].Signal(syscall.SIGCONT)
	for _, end := range []harness.Pending{call(1), call(2), call(3), waiting} {
		j.ok(end)
	}
	j.allReduce(float32s, 1000, sum, layout{})
}

func TestJobStatusCountsAGraphsReplays(t *testing.T) {
	j := newJob(t).join(harness.SimCUDA, harness.SimROCm6)
	var graphs []uint64
	for _, r := range j.ranks {
		at := j.upload(r, make([]byte, 4000))
		graphs = append(graphs, j.capture(r, func() { j.ok(r.Call("ncclAllReduce", at, at, 1000, float32s.Code, sum, r.Comm, r.Stream)) }))
	}
	replay := func(i int) harness.Pending {
		return j.ranks[i].Send(harness.Here, "driver", "GraphLaunch", graphs[i], j.ranks[i].Stream)
	}
	j.steps([]time.Duration{150 * time.Millisecond, 50 * time.Millisecond}, replay, func() { j.jobStatusSays(`SLOW: rank 0 \(cuda`) })
}
