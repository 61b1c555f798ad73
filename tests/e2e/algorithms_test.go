package e2e

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

// addOnHosts is addIslands with so many ranks on each host, as the cost model sees them.
func (j *job) addOnHosts(letters string, each int) *job {
	env := j.options.Env
	for i, letter := range letters {
		j.options.Env = append(slices.Clip(env), fmt.Sprint("NCCL_HOSTID=", i/each))
		j.addIslands(string(letter))
	}
	j.options.Env = env
	return j
}

// takesEveryRootAndSize has calls with no halving and with all, and more than the butterfly's FIFOs hold.
func (j *job) takesEveryRootAndSize() {
	for root := range j.ranks {
		count := []int{101, 30_011, 300_007}[root%3]
		j.reduceAndReduceScatter(int32s, count, avg, root)
		j.broadcast(float16s, 3*count, root, layouts[root%len(layouts)])
	}
	for i, count := range []int{1, 30_011, 3_000_017} {
		j.allReduce(float32s, count, sum, layouts[i])
		j.allGather(uint8s, count/3+1, layouts[i+1])
	}
}

func TestEveryAlgorithmRunsOnOneQueueAndInGraphs(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ name, letters, lane string }{
		{"butterfly", "crrcd", "tcp"}, {"butterfly", "ccrr", "shm"}, {"ring", "crc", "shm"}, {"library", "crcc", "shm"}, {"auto", "ccrr", "tcp"},
	} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			j := newJob(t, algorithm(c.name), harness.Lanes(c.lane), "SIM_ONE_QUEUE=1").addOnHosts(c.letters, 2).join()
			j.takesEveryRootAndSize()
			j.replaysGraphs()
			j.carried(c.lane, 1<<20)
			j.finish()
		})
	}
}

func TestButterflyJoinsEveryKindOfRank(t *testing.T) {
	t.Parallel()
	j := newJob(t, algorithm("butterfly")).addOnHosts("hxchrhhhh", 4).join()
	require.Equal(t, []uint64{16, 4, 12, 12, 12, 12, 12, 12, 12}, j.sentBy(func() { j.allReduce(int32s, 1, avg, layout{}) }))
	j.takesEveryRootAndSize()
	j.finish()
}

func TestButterflyTakesEveryTypeAndOperation(t *testing.T) {
	t.Parallel()
	newJob(t, algorithm("butterfly")).joinIslands("chcr").islandsTakeEveryTypeAndOperation()
}

func TestButterflyRunsWithoutTheKernel(t *testing.T) {
	t.Parallel()
	j := newJob(t, append(slices.Clone(byCopies), algorithm("butterfly"))...).addOnHosts("crrcd", 2).join()
	j.takesEveryRootAndSize()
	j.replaysGraphs()
}

// endsWithTheSameBits reduces what rounds, overflows and is no number, and compares only the ranks with each other.
func (j *job) endsWithTheSameBits() {
	for _, e := range elements[6:] {
		xs, ys := e.Pairs(500)
		for op := sum; op <= avg; op++ {
			var buffers []uint64
			var calls []harness.Pending
			for i, r := range j.ranks {
				var input []byte
				for k := range xs {
					input = e.Append(input, [...]uint64{xs[k], ys[k], xs[(k+i)%len(xs)]}[min(i, 2)])
				}
				buffers = append(buffers, j.upload(r, input))
				calls = append(calls, r.Call("ncclAllReduce", buffers[i], buffers[i], len(xs), e.Code, op, r.Comm, r.Stream))
			}
			for _, call := range calls {
				j.ok(call)
			}
			first, err := j.ranks[0].Get(buffers[0], len(xs)*e.Size)
			require.NoError(j, err)
			for i, r := range j.ranks {
				j.holds(r, buffers[i], first, fmt.Sprint(e.Name, " by operation ", op))
			}
		}
	}
}

func TestRanksThatEachComputeASumGetTheSameBits(t *testing.T) {
	for _, letters := range []string{"ch", "chrx"} {
		newJob(t, algorithm("auto")).joinIslands(letters).endsWithTheSameBits()
	}
}

func TestShortCallsPassNoLibraryAndLongOnesDo(t *testing.T) {
	j := newJob(t, algorithm("auto"), "HETLINK_LOG=info").joinIslands("ccccr")
	inLibrary := func() uint64 { return j.ok(j.ranks[0].Call("simLatestBytes", "out")) }
	before := inLibrary()
	j.allReduce(bfloats, 4096, sum, layout{})
	j.allGather(uint8s, 1021, layout{})
	j.broadcast(uint8s, 1021, 3, layout{})
	j.reduceAndReduceScatter(float32s, 101, sum, 4)
	require.Equal(t, before, inLibrary())
	j.allReduce(float32s, 8<<20, sum, layout{})
	require.Greater(t, inLibrary(), before+32<<20)
	require.Regexp(t, `chose algorithms.* all_reduce="butterfly, .*hierarchical from \d+ [KM]iB"`, j.ranks[0].Log())
}

func TestButterflyNamesRanksThatDisagree(t *testing.T) {
	for _, other := range [][3]int{{101, float32s.Code, sum}, {1_000_000, float32s.Code, sum}, {100, int32s.Code, sum}, {100, float32s.Code, prod}} {
		j := newJob(t, algorithm("auto")).joinIslands("ccr")
		j.abortAll(j.disagree(100, other[0], other[1], other[2]))
	}
}

func TestRankKilledInAButterflyIsNamedOnAll(t *testing.T) {
	eachLane(t, func(j *job, _ string) {
		j.options.Env = append(j.options.Env, algorithm("butterfly"))
		j.abortAll(j.joinIslands("cccrr").killInsideAnIsland(3))
	})
}
