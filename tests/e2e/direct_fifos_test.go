package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

// Collectives whose FIFOs lie in the GPUs' memory, with simulated GPUs and NICs.

const sentFromGPU, flushes = "hetlink_rdma_sent_from_gpu_bytes_total", "hetlink_rdma_flushes_total"

// node is a simulated machine on which every GPU shares a switch with its own NICs.
type node struct {
	harness.Sysfs
	nics []harness.NIC
}

// addNode starts a rank for each letter, as addIslands does.
func (j *job) addNode(letters string, nicsEach int, env ...string) node {
	h, number, before := node{Sysfs: harness.NewSysfs(j)}, len(j.ranks), j.options.Env
	under := func(i int) string { return fmt.Sprintf("pci0000:80/0000:80:0%d.0/0000:9%[1]d:00.0/", i) }
	for n := range len(letters) * nicsEach {
		h.nics = append(h.nics, h.NIC(fmt.Sprint("sim", n), fmt.Sprintf("10.0.%d.%d", number, n+1), fmt.Sprintf("%s0000:b%d:00.0", under(n/nicsEach), n)))
	}
	for i, letter := range letters {
		j.options.Env = slices.Concat(before, env, []string{on(h.Sysfs), fmt.Sprint("SIM_BUS=", 2*i), fmt.Sprint("NCCL_HOSTID=", number)})
		h.GPU(fmt.Sprintf("%s0000:%x:00.0", under(i), 0xa0+2*i+j.addIslands(string(letter)).ranks[number+i].Kind.Ordinal), 0)
	}
	j.options.Env = before
	return h
}

// total adds a metric up over the ranks.
func (j *job) total(name string) (sum uint64) {
	for _, r := range j.ranks {
		sum += j.metric(r, name)
	}
	return sum
}

// growth returns by how much f raises each total.
func (j *job) growth(f func(), names ...string) (by []uint64) {
	for _, name := range names {
		by = append(by, j.total(name))
	}
	f()
	for i, name := range names {
		by[i] = j.total(name) - by[i]
	}
	return by
}

const longCount = 3 << 19

func (j *job) longSum() { j.allReduce(float32s, longCount, sum, layout{}) }

// isDirect reports whether all that a long sum sends goes from one GPU's memory into another's.
func (j *job) isDirect() bool {
	by := j.growth(j.longSum, sentFromGPU, directToGPU, directToHost, harness.SentOn("tcp"))
	return by[0] > longCount && by[0] == by[1] && by[2]+by[3] == 0 // they may be packed
}

func counts(hosts ...node) (all []harness.Counts) {
	for _, h := range hosts {
		for _, n := range h.nics {
			all = append(all, n.Counts())
		}
	}
	return all
}

func TestSimulatedSumLeavesHostMemoryAloneAndSharesTheNICs(t *testing.T) {
	for _, c := range [][2]string{{"cccccccc", "rrrrrrrr"}, {"rrrrrrrr", "iiii"}} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			j := withNICs(t, "NCCL_IB_TIMEOUT=", "HETLINK_PACK=off")
			ours, theirs := j.addNode(c[0], 1), j.addNode(c[1], 8/len(c[1]))
			j.join()
			const count, calls = 3 << 19, 8
			inputs, want := float32s.Problem(float32s.Exact, len(j.ranks), count, sum)
			var sources, results []uint64
			for i, r := range j.ranks {
				sources, results = append(sources, j.upload(r, inputs[i])), append(results, j.ok(r.Send(harness.Here, "alloc", 4*count)))
			}
			reduce := func(times int) {
				var pending []harness.Pending
				for i, r := range j.ranks {
					for range times {
						pending = append(pending, r.Call("ncclAllReduce", sources[i], results[i], count, float32s.Code, sum, r.Comm, r.Stream))
					}
					pending = append(pending, r.Send(harness.Here, "sync", r.Stream))
				}
				for _, p := range pending {
					j.ok(p)
				}
			}
			reduce(1) // with which a link gets all its rails
			before := counts(ours, theirs)
			const each = calls * 4 * count // an island sends the other as much as a rank has
			by := j.growth(func() { reduce(calls) }, sentFromGPU, directToGPU, harness.SentOn("rdma"), harness.SentOn("tcp"), directToHost)
			require.Equal(t, []uint64{2 * each, 2 * each, 2 * each, 0, 0}, by)
			for i, now := range counts(ours, theirs) {
				require.InEpsilon(t, each/8, now.Received-before[i].Received, 0.1, "NIC %d", i)
				require.Less(t, now.OnHost-before[i].OnHost, uint64(each/8/25), "NIC %d has only headers there", i)
			}
			for i, r := range j.ranks {
				j.holds(r, results[i], want, "the sum")
			}
			require.NotContains(t, j.statusSays("rdma, with GPUDirect"), "without")
		})
	}
}

// pairOfNodes has one rank and one NIC on each.
func pairOfNodes(t testing.TB, letters string, env ...string) (j *job, nics [2]harness.NIC) {
	j = withNICs(t, env...)
	for i := range nics {
		nics[i] = j.addNode(letters[i:i+1], 1).nics[0]
	}
	return j, nics
}

func TestSimulatedDirectFIFOsPassEveryCollective(t *testing.T) {
	t.Parallel()
	for letters, env := range map[string]string{"ccr": "SIM_JITTER=300", "xr": "SIM_ONE_QUEUE=1", "cxr": "HETLINK_PACK=on", "rcc": "HETLINK_ALGORITHM=ring"} {
		t.Run(letters, func(t *testing.T) {
			j := withNICs(t, "NCCL_IB_TIMEOUT=", env)
			j.addNode(letters[:len(letters)-1], 1)
			j.addNode(letters[len(letters)-1:], 1)
			j.join().sweepLapping(true, layouts[1:3])
			j.everyOtherCollective()
			require.Greater(t, j.total(directToGPU), j.total(harness.SentOn("rdma"))/2)
			for _, r := range j.ranks {
				j.ok(r.Call("ncclCommDestroy", r.Comm))
				require.EqualValues(t, 256<<10, j.metric(r, pinnedBytes), "the probe's stage is the process's")
				require.NoError(t, r.Finish())
				require.Empty(t, r.Log())
			}
		})
	}
}

func TestSimulatedFlushIsLeftOutWhereNeedless(t *testing.T) {
	j := withNICs(t)
	j.addNode("c", 1, "SIM_FAULT=ordered")
	j.addNode("d", 1)
	require.True(t, j.join().isDirect())
	require.Zero(t, j.metric(j.ranks[0], flushes))
	require.Positive(t, j.metric(j.ranks[1], flushes))
}

func TestSimulatedEachEndDecidesOnGPUDirectAndSaysWhy(t *testing.T) {
	for setting, c := range map[string]struct{ state, cause string }{
		"SIM_FAULT=no-dmabuf,no-peermem": {"unfit", "sim0: by dma-buf: "},
		"SIM_FAULT=lost-writes":          {"unfit", "sim0: .*probe came back damaged"},
		"NCCL_NET_GDR_LEVEL=LOC":         {"too_far", "the way to sim0 is PIX, and NCCL_NET_GDR_LEVEL allows only LOC"},
		"HETLINK_KERNEL=off":             {"no_kernel", "the rank does without hetlink's kernel"},
	} {
		t.Run(setting, func(t *testing.T) {
			j := withNICs(t, "HETLINK_PACK=off")
			j.addNode("c", 1)
			j.addNode("r", 1, setting)
			require.Equal(t, []uint64{4 * longCount, 4 * longCount, 4 * longCount}, j.join().growth(j.longSum, sentFromGPU, directToGPU, directToHost))
			require.Zero(t, j.metric(j.ranks[1], sentFromGPU)+j.metric(j.ranks[1], directToGPU))
			require.Regexp(t, `to rank 1 .*: rdma, with GPUDirect`, j.statusSays(`from rank 0 .*: rdma, without GPUDirect: `+c.cause))
			require.Equal(t, []string{"in_use"}, j.directStates(j.ranks[0]))
			require.Equal(t, []string{c.state}, j.directStates(j.ranks[1]))
		})
	}
}

// directStates returns those that the rank's metrics have for its peers.
func (j *job) directStates(r *harness.Rank) (states []string) {
	metrics, err := r.Metrics()
	require.NoError(j, err)
	for name := range metrics {
		if _, state, found := strings.Cut(name, `state="`); found && strings.HasPrefix(name, "hetlink_gpudirect_peers") {
			states = append(states, strings.TrimSuffix(state, `"}`))
		}
	}
	slices.Sort(states)
	return slices.Compact(states)
}

func TestSimulatedNICBeyondTheRootComplexStagesUnlessAllowed(t *testing.T) {
	for level, direct := range map[string]bool{"": false, "PHB": true} {
		machine := harness.NewSysfs(t)
		machine.NIC("sim0", "10.0.0.1", "pci0000:10/0000:10:01.0/0000:11:00.0")
		for _, bus := range []string{"a0", "a1"} {
			machine.GPU("pci0000:10/0000:10:02.0/0000:"+bus+":00.0", 0)
		}
		j := withNICs(t, on(machine), "NCCL_NET_GDR_LEVEL="+level).joinIslands("cr")
		require.Equal(t, direct, j.isDirect(), level)
	}
}

// sumThrough lets something happen to a long sum that only the first rank has begun.
func (j *job) sumThrough(event func()) {
	j.afterFirst = func() { j.afterFirst = nil; event() }
	j.longSum()
}

func TestSimulatedGPUDirectThatBreaksFallsToPinnedMemoryThenToTCPAndReturns(t *testing.T) {
	t.Parallel()
	var all sleepers
	defer all.Wait()
	for letters, env := range map[string]string{"cr": "SIM_ONE_QUEUE=1", "rx": "HETLINK_PACK=on", "xc": "SIM_JITTER=300"} {
		all.run(t, letters, func(t *testing.T) {
			j, nics := pairOfNodes(t, letters, env)
			require.True(t, j.join().isDirect())
			j.sumThrough(func() { nics[0].Set("no-gpu", "") })
			j.eventually(func() bool {
				by := j.growth(j.longSum, directToHost, harness.SentOn("tcp"))
				return by[0] > longCount && by[1] == 0
			}, "the pinned slots are not written in place")
			require.Contains(t, j.ranks[0].Log(), "GPUDirect has stopped")

			j.sumThrough(func() { nics[1].Set("down", "") })
			require.Zero(t, j.growth(j.longSum, harness.SentOn("rdma"))[0])
			require.Equal(t, []string{"no_rdma"}, j.directStates(j.ranks[0]))

			nics[0].Clear("no-gpu")
			nics[1].Clear("down")
			j.eventually(j.isDirect, "GPUDirect does not return")
			j.sumThrough(func() { nics[0].Set("deaf", "") }) // straight to TCP
		})
	}
}

// A graph's kernels were told of the GPU's slots when it was captured.
func TestSimulatedReplaysOutliveGPUDirect(t *testing.T) {
	j, nics := pairOfNodes(t, "cr")
	j.join().replaysGraphs()
	require.Positive(t, j.total(directToGPU))
	j.afterFirst = func() { nics[1].Set("no-gpu", "") } // in the first eager call, which follows the first replay
	require.Positive(t, j.growth(j.replaysGraphs, directToHost)[0])
}

func TestSimulatedPauseIsWaitedOut(t *testing.T) {
	t.Parallel()
	j, nics := pairOfNodes(t, "cr", "NCCL_IB_TIMEOUT=", "HETLINK_PACK=off")
	require.True(t, j.join().isDirect())
	j.waitsOut(func() { nics[0].Set("deaf", "") }, func() { nics[0].Clear("deaf") })
}

// waitsOut stops the network for five seconds in the middle of a sum.
func (j *job) waitsOut(stop, resume func()) {
	start := time.Now()
	by := j.growth(func() {
		j.sumThrough(func() {
			stop()
			time.AfterFunc(5*time.Second, resume)
		})
	}, harness.SentOn("tcp"), reconnects, directToGPU)
	require.Greater(j, time.Since(start), 5*time.Second, "nothing had to wait")
	require.Equal(j, []uint64{0, 0, 8 * longCount}, by)
	require.True(j, j.isDirect())
}

func TestSimulatedNICsGetPartitionOptionsAndOrdering(t *testing.T) {
	for settings, tuned := range map[string]bool{"": true, "NCCL_IB_ECE_ENABLE=0 NCCL_IB_PCI_RELAXED_ORDERING=0": false} {
		both, nics := machines(t, "10.0.0.%d")
		for m, options := range []string{"713 6", "713 3"} {
			nics[m][0].Set("pkey", "2")
			nics[m][0].Set("ece", options)
		}
		j := withNICs(t, append(strings.Fields(settings), "NCCL_IB_PKEY=2")...)
		a, b := j.across(both, harness.SimCUDA)
		require.True(t, j.takes("rdma", a, b, directSize))
		require.EqualValues(t, directSize, j.metric(b.Rank, directToGPU))
		for _, nic := range slices.Concat(nics[:]...) {
			require.Equal(t, [2]bool{tuned, tuned}, [2]bool{nic.Counts().Agreed > 0, nic.Counts().Relaxed > 0})
		}
	}
}

// Each pair agrees on options, and so is counted.
func TestSimulatedRailHasAsManyQueuePairsAsAsked(t *testing.T) {
	both, nics := machines(t, "10.0.0.%d")
	for _, nic := range slices.Concat(nics[:]...) {
		nic.Set("ece", "713 1")
	}
	j := withNICs(t, "NCCL_IB_QPS_PER_CONNECTION=5")
	a, b := j.across(both, harness.Host)
	j.eventually(func() bool { return j.takes("rdma", a, b, 1<<20) && nics[0][0].Counts().Agreed == 1+5 }, "one is for short messages")
}

func TestSimulatedNICsOfTwoVendorsDoWithoutOptions(t *testing.T) {
	for _, theirs := range []string{"4098 6", ""} {
		both, nics := machines(t, "10.0.0.%d")
		nics[0][0].Set("ece", "713 6")
		nics[1][0].Set("ece", theirs)
		j := withNICs(t)
		a, b := j.across(both, harness.Host)
		require.True(t, j.takes("rdma", a, b, 1<<20))
		require.Zero(t, nics[0][0].Counts().Agreed)
	}
}

func TestSimulatedFIFOThatStartsOnTCPGetsGPUDirectLater(t *testing.T) {
	j, nics := pairOfNodes(t, "cr")
	j.join().sumThrough(func() { nics[1].Set("deaf", "") }) // after the GPUs' probes
	require.False(t, j.join().isDirect())
	nics[1].Clear("deaf")
	j.eventually(j.isDirect, "the FIFO keeps to pinned memory")
}

func TestSimulatedRailThatPausesHoldsUpNoOther(t *testing.T) {
	both, nics := machines(t, "10.0.0.%d", "10.1.0.%d")
	j := withNICs(t, "NCCL_IB_TIMEOUT=", "NCCL_IB_QPS_PER_CONNECTION=1", "HETLINK_TIMEOUT=1h")
	a, b := j.across(both, harness.Host)
	j.comesToUse(a, b, nics[1], "sim0 sim1")
	nics[1][1].Set("deaf", "")
	const size = 32 << 20
	before, p := nics[1][0].Carried(), j.prepare(a.Rank, b.Rank, size)
	j.post(b, "receive", p.result, size)
	j.post(a, "send", p.source, size)
	require.Eventually(t, func() bool { return nics[1][0].Carried()-before > size*3/4 }, 20*time.Second, 10*time.Millisecond, "the NIC gives up only after 34 s")
}
