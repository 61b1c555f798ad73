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

// sendsOfEveryLength has them on both sides of the limit for the library, in one group too.
func (j *job) sendsOfEveryLength() {
	for _, size := range []int{1, 16<<10 + 1, 64 << 10, 64<<10 + 1} {
		j.allToAll(func(int, int) int { return size }, true)
		j.allToAllInPlace(size)
	}
	for turn := range 40 { // more than a FIFO has slots
		j.allToAll(func(from, to int) int { return []int{100, 70_000, 40_000}[(turn+from+2*to)%3] }, false)
	}
}

func TestShortSendsPassNoLibraryAndLongOnesDo(t *testing.T) {
	t.Parallel()
	for _, env := range [][]string{{harness.Lanes("shm")}, {harness.Lanes("tcp"), "SIM_ONE_QUEUE=1"}, byCopies} {
		j := newJob(t, append(slices.Clone(env), algorithm("auto"))...).joinIslands("cccr")
		inLibrary := func(size int) uint64 {
			before := j.ok(j.ranks[0].Call("simLatestBytes", "out"))
			j.allToAll(func(int, int) int { return size }, true)
			return j.ok(j.ranks[0].Call("simLatestBytes", "out")) - before
		}
		require.EqualValues(t, 4*8, inLibrary(8), "the first connects the library")
		require.Zero(t, inLibrary(64<<10))
		require.EqualValues(t, 4*(64<<10+1), inLibrary(64<<10+1))
		j.sendsOfEveryLength()
		j.finish()
	}
}

// Rank 0 has one send in a graph, and rank 1 a new receive for each replay. Rank 2 gives rank 0 two sends in one group, and that receives them apart.
func TestShortSendsMeetHoweverTheirFirstWasMade(t *testing.T) {
	j := newJob(t, algorithm("auto")).joinIslands("cccr")
	receive := func(r *harness.Rank, from int) {
		at := j.upload(r, make([]byte, 100))
		j.ok(r.Call("ncclRecv", at, 100, uint8s.Code, from, r.Comm, r.Stream))
		j.holds(r, at, noise(100, 1), "what was sent")
	}
	first, third := j.ranks[0], j.ranks[2]
	at, results := j.upload(first, noise(100, 1)), j.upload(j.ranks[1], make([]byte, 100))
	received := j.ranks[1].Call("ncclRecv", results, 100, uint8s.Code, 0, j.ranks[1].Comm, j.ranks[1].Stream)
	graph := j.capture(first, func() { j.ok(first.Call("ncclSend", at, 100, uint8s.Code, 1, first.Comm, first.Stream)) })
	j.ok(received)
	j.driver(first, "GraphLaunch", graph, first.Stream)
	j.holds(j.ranks[1], results, noise(100, 1), "the first replay")
	j.driver(first, "GraphLaunch", graph, first.Stream)
	receive(j.ranks[1], 0)

	at = j.upload(third, noise(100, 1))
	third.Call("ncclGroupStart")
	for range 2 {
		third.Call("ncclSend", at, 100, uint8s.Code, 0, third.Comm, third.Stream)
	}
	sent := third.Call("ncclGroupEnd")
	receive(first, 2)
	receive(first, 2)
	j.ok(sent)
}

func TestAllToAllInPlaceAfterASendOneWay(t *testing.T) {
	j := newJob(t, algorithm("auto"), "SIM_JITTER=300").joinIslands("ccr")
	send := j.transfer(j.ranks[0], "ncclSend", 1, 8)
	j.ok(j.transfer(j.ranks[1], "ncclRecv", 0, 8))
	j.ok(send)
	j.allToAllInPlace(64 << 10)
	j.finish()
}

func TestSenderWaitsForNoReceiptOfAShortSend(t *testing.T) {
	j := newJob(t, algorithm("auto")).joinIslands("ccr")
	j.allToAll(func(int, int) int { return 100_000 }, true)
	from, to := j.ranks[0], j.ranks[1]
	j.ok(j.transfer(from, "ncclSend", 1, 40_000))
	j.ok(from.Call("ncclCommDestroy", from.Comm))
	at := j.upload(to, make([]byte, 40_000))
	j.ok(to.Call("ncclRecv", at, 40_000, uint8s.Code, 0, to.Comm, to.Stream))
	j.ok(to.Send(harness.Here, "sync", to.Stream))
	j.holds(to, at, noise(40_000, 1), "what was sent")
}

func TestShortAndLongTransferThatMeetAreTold(t *testing.T) {
	for _, sizes := range [][2]int{{8, 100_000}, {100_000, 8}} {
		j := newJob(t, algorithm("auto")).joinIslands("ccr")
		j.allToAllInPlace(8)
		send := j.transfer(j.ranks[0], "ncclSend", 1, sizes[0])
		message := fmt.Sprintf("receives a transfer of %d bytes, but rank 0 .* sends a transfer of %d bytes", sizes[1], sizes[0])
		enqueued := j.failedCall(j.ranks[1], j.transfer(j.ranks[1], "ncclRecv", 0, sizes[1]), invalidUsage, message)
		if send.Wait(); enqueued {
			j.abortAll(j.ranks[1:2])
		}
	}
}

func TestLibrariesThatHaveOnlyTCPAreLeftOut(t *testing.T) {
	for _, c := range []struct {
		env            string
		perHost, mates int
	}{{"NCCL_NET=Socket", 1, 1}, {"NCCL_NET=Socket", 2, 2}, {"NCCL_NET=IB", 1, 2}} {
		j := newJob(t, algorithm("auto"), c.env).addOnHosts("ccrr", c.perHost).join()
		require.EqualValues(t, c.mates, j.ok(j.ranks[0].Call("simLatestRanks", "out")), c)
		j.allReduce(float32s, 3_000_017, sum, layout{})
		j.finish()
	}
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
