package e2e

import (
	"fmt"
	"slices"
	"testing"

	"github.com/hetlink/hetlink/tests/harness"
)

func (j *job) driver(r *harness.Rank, function string, args ...any) uint64 {
	j.Helper()
	return j.ok(r.Send(harness.Here, append([]any{"driver", function}, args...)...))
}

// capture returns an executable graph of what f calls. Like PyTorch, it keeps only that.
func (j *job) capture(r *harness.Rank, f func()) uint64 {
	j.driver(r, "StreamBeginCapture", r.Stream, 0)
	f()
	graph := j.driver(r, "StreamEndCapture", r.Stream, "out")
	defer j.driver(r, "GraphDestroy", graph)
	return j.driver(r, "GraphInstantiateWithFlags", "out", graph, 0)
}

// replaysGraphs captures a small and a large all-reduce and an all-to-all, and replays them among eager calls.
func (j *job) replaysGraphs() {
	const small, large, part = 100, 300_007, 50_000
	n := len(j.ranks)
	var buffers, graphs []uint64
	calls := func(i int) (ends []harness.Pending) {
		r, at := j.ranks[i], buffers[i]
		return []harness.Pending{
			r.Call("ncclAllReduce", at, at, small, int32s.Code, sum, r.Comm, r.Stream),
			r.Call("ncclAllReduce", at+4*small, at+4*small, large, int32s.Code, sum, r.Comm, r.Stream),
			r.Call("ncclAlltoAll", at, at+4*(small+large), part, uint8s.Code, r.Comm, r.Stream),
		}
	}
	j.allToAll(func(int, int) int { return 8 }, true) // the first waits for the peers
	for i, r := range j.ranks {
		buffers = append(buffers, j.ok(r.Send(harness.Here, "alloc", 4*(small+large+100)+n*part)))
		graphs = append(graphs, j.capture(r, func() {
			for _, call := range calls(i) {
				j.ok(call)
			}
		}))
	}
	for turn := range 6 {
		inputs, want := int32s.Problem(int32s.Exact, n, small+large+turn, sum)
		for i, r := range j.ranks {
			j.ok(r.Send(harness.Here, "sync", r.Stream))
			if err := r.Put(buffers[i], inputs[i]); err != nil {
				j.Fatal(err)
			}
		}
		for i, r := range j.ranks {
			if (i+turn)%3 == 0 { // a replay matches the same calls made anew
				calls(i)
			} else {
				j.driver(r, "GraphLaunch", graphs[i], r.Stream)
			}
		}
		for i, r := range j.ranks {
			j.holds(r, buffers[i], slices.Concat(want[:4*(small+large)], slices.Repeat(want[i*part:][:part], n)), fmt.Sprint("replay ", turn))
		}
		j.allReduce(float32s, 70_001, sum, layout{})
	}
	for i, r := range j.ranks {
		j.driver(r, "GraphExecDestroy", graphs[i])
	}
}

func TestGraphsReplayAmongEagerCalls(t *testing.T) {
	t.Parallel()
	for _, letters := range []string{"cr", "crrcd"} {
		eachLane(t, func(j *job, _ string) {
			j.joinIslands(letters).replaysGraphs()
			j.finishIslands(letters)
		})
	}
}

func (j *job) captureSums() (graphs []uint64) {
	for _, r := range j.ranks {
		at := j.upload(r, noise(8, 0))
		graphs = append(graphs, j.capture(r, func() { j.ok(r.Call("ncclAllReduce", at, at, 2, int32s.Code, sum, r.Comm, r.Stream)) }))
	}
	return graphs
}

func TestAbortDuringAReplayIsToldToAll(t *testing.T) {
	j := newJob(t).joinIslands("cccr")
	graphs := j.captureSums()
	for _, i := range []int{0, 1, 3} {
		j.driver(j.ranks[i], "GraphLaunch", graphs[i], j.ranks[i].Stream)
	}
	j.ok(j.ranks[1].Call("ncclCommAbort", j.ranks[1].Comm))
	for _, i := range []int{0, 2, 3} {
		j.asyncError(j.ranks[i], remoteError, `rank 1 .* aborted the communicator during a collective`)
	}
}

// The library's communicator is destroyed once its graphs are gone, at the next init.
func TestInitDoesNotWaitForAnEarlierIslandsEnd(t *testing.T) {
	j := newJob(t, "SIM_FAULT=library-destroy").joinIslands("ccr")
	for i, graph := range j.captureSums() {
		j.ok(j.ranks[i].Call("ncclCommDestroy", j.ranks[i].Comm))
		j.driver(j.ranks[i], "GraphExecDestroy", graph)
	}
	j.ranks = j.ranks[1:]
	j.join().allReduce(float32s, 1021, sum, layout{})
}

func TestCaptureIsRefusedOnAnOldROCm(t *testing.T) {
	j := newJob(t).join(harness.SimROCm5, harness.SimCUDA)
	r := j.ranks[0]
	at := j.upload(r, noise(8, 0))
	j.capture(r, func() {
		j.refused(r.Call("ncclAllReduce", at, at, 2, int32s.Code, sum, r.Comm, r.Stream), invalidUsage, "needs ROCm 6.2 or later, and this is 5.7")
	})
	j.allReduce(float32s, 1021, sum, layout{})
}
