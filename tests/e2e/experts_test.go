package e2e

import (
	"fmt"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

const onMI300 = "SIM_ARCH=gfx942:sramecc+:xnack-" // whose FP8 is FNUZ

// onHosts starts the ranks of some hosts, as addIslands names them, and returns how many each has.
func (j *job) onHosts(hosts ...string) (sizes []int) {
	for _, letters := range hosts {
		j.addNode(letters, 1, onMI300)
		sizes = append(sizes, len(letters))
	}
	return sizes
}

func (j *job) layerOn(seed uint64, hosts ...string) *layer {
	return j.newLayer(seed, 3, 512, 4, j.onHosts(hosts...)...)
}

func (j *job) expertsOn(kinds ...harness.Kind) *layer {
	for _, kind := range kinds {
		j.add(kind)
	}
	return j.newLayer(0, 2, 1024, len(kinds), len(kinds))
}

// everyMode takes a new routing through each, so many times.
func (l *layer) everyMode(rounds, most int) {
	for round := range rounds {
		l.route(most)
		l.forwardAndBack(counted, round%2*4)
		l.forwardAndBack(bounded, (round+1)%2*4)
		l.newFastPass(most, []uint64{toFP8, 0, toFP8 | roundScales | exponentsScales, toFP8 | roundScales}[round%4]).run(round%3 != 1)
	}
}

func TestExpertsMatchTheReferenceAmongSixteenRanksOfThreeVendors(t *testing.T) {
	for seed, lane := range []string{"tcp", "rdma"} {
		t.Run(lane, func(t *testing.T) {
			j := withNICs(t, harness.Lanes(lane), "NCCL_IB_TIMEOUT=")
			j.addNode("cccddd", 1, harness.Lanes("ipc,shm,"+lane)) // so that one message's hops take different lanes
			l := j.newLayer(uint64(seed), 3, 512, 4, append([]int{6}, j.onHosts("rrrr", "xxx", "crx")...)...)
			require.Equal(t, [2]int{e4m3s.Code, fnuzs.Code}, [2]int{l.all[0].fp8.Code, l.all[6].fp8.Code})
			l.everyMode(map[bool]int{false: 2, true: 24}[thorough], 12)
			for _, r := range j.ranks {
				require.Greater(t, j.metric(r, harness.SentOn(lane)), uint64(16<<10))
			}
			require.Positive(t, j.total(harness.SentOn("ipc")))
			other := map[string]string{"tcp": "rdma", "rdma": "tcp"}[lane] // a link starts on TCP
			require.Less(t, j.total(harness.SentOn(other)), j.total(harness.SentOn(lane))/4)
		})
	}
}

// These have messages of many chunks.
func TestExpertsMatchTheReferenceOnEveryKindOfRank(t *testing.T) {
	t.Parallel()
	for seed, c := range []struct {
		setting string
		hosts   []string
	}{
		{harness.Lanes("ipc"), []string{"cdrh"}}, {harness.Lanes("tcp"), []string{"c", "h", "x"}}, {harness.Lanes("rdma"), []string{"c", "r"}},
		{"HETLINK_KERNEL=off", []string{"cr", "h"}}, {harness.Lanes("shm"), []string{"c"}},
	} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			j := withNICs(t, "HETLINK_LANES=shm,tcp", "NCCL_IB_TIMEOUT=", "SIM_JITTER=2000", c.setting)
			j.newLayer(uint64(seed), 2, 1024, 3, j.onHosts(c.hosts...)...).everyMode(3, 90)
			if c.setting == harness.Lanes("rdma") {
				require.Positive(t, j.total(sentFromGPU))
			} else { // with GPUDirect a process keeps what it has probed with
				j.closeGroups()
			}
		})
	}
}

// everywhere has each of so many tokens choose every rank.
func (l *layer) everywhere(tokens int) {
	for _, r := range l.all {
		r.picks = make([][]int64, tokens)
		for t := range r.picks {
			for rank := range l.choices {
				r.picks[t] = append(r.picks[t], int64(rank*l.local()%l.experts))
			}
		}
	}
}

func TestTokenCrossesToEachHostOnceAndComesBackAsOneSum(t *testing.T) {
	t.Parallel()
	const tokens, width = 40, 1024
	j := newJob(t, "HETLINK_PACK=off", harness.Lanes("tcp")) // inside a host the vendor's library carries them
	l := j.newLayer(0, 1, width, 6, j.onHosts("ccc", "rr", "h")...)
	l.everywhere(tokens)
	crossed := j.growth(func() { l.forwardAndBack(counted, 0) }, harness.SentOn("tcp"))[0]
	require.InEpsilon(t, 4*6*tokens*2*2*width, crossed, 0.04, "two dispatches and two combines, of six ranks, each to two other hosts")
}

func (l *layer) replaysAnyRouting() {
	l.everywhere(20)
	p := l.newFastPass(20, toFP8)
	var graphs []uint64
	for _, r := range l.all {
		l.driver(r.Rank, "StreamBeginCapture", r.Stream, 0)
	}
	p.make(p.dispatches, true) // the first of all
	p.make(p.combines, false)
	for _, r := range l.all {
		graphs = append(graphs, l.driver(r.Rank, "GraphInstantiateWithFlags", "out", l.driver(r.Rank, "StreamEndCapture", r.Stream, "out"), 0))
	}
	for turn := range 5 {
		for _, r := range l.all {
			for _, picks := range r.picks {
				for k := range picks {
					picks[k] = int64(l.rng.IntN(1+turn*l.experts/4)) - 1
				}
			}
		}
		if turn == 2 {
			p.run(true)
		}
		p.load()
		for i, r := range l.all {
			l.driver(r.Rank, "GraphLaunch", graphs[i], r.Stream)
		}
		p.checkDispatch()
		p.checkCombine()
	}
}

func TestLowLatencyCallAndItsHookAreCapturedTogetherOrNotAtAll(t *testing.T) {
	t.Parallel()
	l := newJob(t).layerOn(0, "cr")
	l.everywhere(9)
	p := l.newFastPass(9, 0)
	p.run(true)
	p.choose(p.dispatches)
	r := l.all[0]
	refusesHook := func() {
		l.refused(r.API("experts_finish", r.Comm, r.ticket, r.Stream, forever), apiUsage, "both a low-latency call and its hook")
	}
	l.capture(r.Rank, func() { r.ticket = l.ok(l.startOne(r, true)) })
	refusesHook()
	p.run(false)

	p.load()
	p.choose(p.dispatches)
	l.start(true)
	l.capture(r.Rank, refusesHook)
	l.finishAll()
	p.checkDispatch()
}

func TestLowLatencyGraphFollowsANewRoutingAtEachReplay(t *testing.T) {
	t.Parallel()
	onLanes(t, allLanes, func(j *job, _ string) { j.layerOn(0, "cdrs").replaysAnyRouting() })
}

// sendsAlone has each rank in turn send for two calls, while the others do nothing.
func (l *layer) sendsAlone() {
	l.everywhere(150)
	first, second := l.newFastPass(150, 0), l.newFastPass(150, toFP8)
	first.run(false)
	second.load()
	for _, r := range l.all {
		for _, call := range []expertCall{first.combines[r.number], second.dispatches[r.number]} {
			r.expertCall = call
			r.ticket = l.ok(l.startOne(r, true))
		}
		l.ok(r.Send(harness.Here, "sync", r.Stream))
	}
	l.finishAll() // and with it the earlier one
	first.checkCombine()
	second.checkDispatch()

	first.load()
	for _, calls := range [][]expertCall{first.dispatches, second.combines, first.combines} { // the third must end the first
		first.choose(calls)
		l.start(true)
	}
	first.checkDispatch()
	l.newFastPass(400, 0).run(true) // which no FIFO holds
	second.checkCombine()
	first.checkCombine()
}

func TestLowLatencySendsEndWithoutAnyPeer(t *testing.T) {
	t.Parallel()
	for lane, hosts := range map[string][]string{"ipc": {"cdr"}, "shm": {"cxh"}, "tcp": {"c", "r", "h"}, "rdma": {"c", "r", "d"}} {
		t.Run(lane, func(t *testing.T) {
			j := withNICs(t, harness.Lanes(lane), "NCCL_IB_TIMEOUT=")
			j.newLayer(0, 2, 512, 3, j.onHosts(hosts...)...).sendsAlone()
		})
	}
}

// groupFails waits for each rank's error: from its call on the host, and from the group on a GPU, whose stream must then wait.
func (l *layer) groupFails(ends []harness.Pending, message string, ranks ...*expertRank) {
	l.Helper()
	for _, r := range ranks {
		reply := ends[r.number].Wait()
		if reply.Code == 0 && r.Kind != harness.Host {
			l.eventually(func() bool { reply = r.API("group_status", r.Comm).Wait(); return reply.Code != 0 }, "the group has no error")
			require.NotZero(l, r.Do("query", r.Stream).Code, "the stream has gone on")
		}
		require.Regexp(l, message, reply.Text)
		l.ok(r.API("group_abort", r.Comm, 0))
		l.ok(r.Send(harness.Here, "sync", r.Stream)) // the simulation ends a process whose kernel strays
	}
}

func TestExpertOutOfRangeIsNamedAndWritesNothing(t *testing.T) {
	t.Parallel()
	for culprit, bad := range []int64{12, -2, 1 << 40} {
		t.Run(fmt.Sprint(bad), func(t *testing.T) {
			l := newJob(t).layerOn(0, "cx", "hr")
			spoil := func() { l.everywhere(9); l.all[culprit].picks[7][2] = bad }
			message := fmt.Sprintf(`rank %d .*token 7 chooses expert %d, which is out of range`, culprit, min(bad, 1<<31-1))
			for flags, message := range map[uint64]string{withExperts: message, 0: `token 7 chooses an expert that is out of range`} {
				spoil()
				l.begin(counted, 0)
				l.lay()
				l.load(flags, 0)
				l.readyToCount()
				for _, end := range l.startAll(false) {
					l.refused(end, apiArgument, message)
				}
			}
			l.everyMode(1, 9) // nothing is lost

			spoil()
			p := l.newFastPass(9, 0)
			p.choose(p.dispatches)
			l.groupFails(l.startAll(false), message, l.all...)
		})
	}
}

func TestTooManyTokensAreNamedAndWriteNothing(t *testing.T) {
	t.Parallel()
	for _, ranks := range []string{"crh", "c", "h"} {
		t.Run(ranks, func(t *testing.T) {
			j := newJob(t)
			l := j.newLayer(0, 2, 512, len(ranks), j.onHosts(ranks)...)
			l.everywhere(9)
			l.begin(lowLatency, 8)
			l.all[0].Does = dispatchKind
			l.refused(l.startOne(l.all[0], false), apiArgument, "9 tokens are more than the 8 that a rank may dispatch")

			l.begin(bounded, 9*len(ranks)-1)
			l.lay()
			l.load(withExperts, 0)
			l.readyToDispatch()
			l.groupFails(l.startAll(false), fmt.Sprint(9*len(ranks), " tokens would arrive, which is more than the dispatch has room for"), l.all...)
		})
	}
}

func TestExpertCallsRefuseBadArgumentsAndHarmNothing(t *testing.T) {
	t.Parallel()
	l := newJob(t).layerOn(0, "cxh", "r")
	l.everywhere(5)
	p := l.newFastPass(5, toFP8)
	for message, spoil := range map[string]func(*expertCall){
		"kind 4":                         func(c *expertCall) { c.Does = 4 },
		"13 experts cannot be shared":    func(c *expertCall) { c.Experts = 13 },
		"1 to 63 experts, not 64":        func(c *expertCall) { c.Choices = 64 },
		"too many for 4 ranks":           func(c *expertCall) { c.Most = 1 << 62 },
		"multiple of 128 values":         func(c *expertCall) { c.Width = 496 },
		"multiple of 16 bytes":           func(c *expertCall) { c.Width = 511 },
		"only if they are rounded":       func(c *expertCall) { c.Flags |= exponentsScales },
		"takes bfloat16":                 func(c *expertCall) { c.Flags, c.Type = 0, uint64(float16s.Code) },
		"and the call needs":             func(c *expertCall) { c.RoomSize-- },
		"sent values .* aligned to 16":   func(c *expertCall) { c.Sent.Values += 2 },
		"sent experts":                   func(c *expertCall) { c.Sent.Experts = 0 },
		"received scales":                func(c *expertCall) { c.Receive.Scales = 0x1000 },
		"counts .* are not aligned host": func(c *expertCall) { c.Mode, c.Flags, c.Scales, c.Counts = counted, 0, 4, 0x1000 },
	} {
		p.choose(p.dispatches)
		for _, r := range l.all {
			spoil(&r.expertCall)
			l.refused(l.startOne(r, false), apiArgument, message)
		}
	}
	l.refused(l.all[0].API("experts_finish", l.all[0].Comm, 99, l.all[0].Stream, forever), apiArgument, "no call has given the ticket 99")
	p.run(true)
}

func TestExpertCallsThatDifferAreNamed(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		message string
		warm    bool
		spoil   func(p *fastPass)
	}{
		"at first": {"first low-latency dispatches differ", false, func(p *fastPass) { p.dispatches[1].Tokens, p.dispatches[1].Most = 1, 1 }},
		"later":    {"dispatch of tokens of 1048 bytes among 6 experts, each with 3 choices, and at most 99 from a rank", true, func(p *fastPass) { p.dispatches[1].Tokens, p.dispatches[1].Most = 1, 99 }},
		"choices": {"more or fewer tokens from rank", true, func(p *fastPass) {
			p.dispatches = p.combines
			require.NoError(p, p.all[1].Put(p.combines[1].Sent.Experts, bytesOf(int64(-1))))
		}},
	} {
		t.Run(name, func(t *testing.T) {
			j := newJob(t)
			l := j.newLayer(0, 2, 512, 3, j.onHosts("chr")...)
			l.everywhere(100)
			p := l.newFastPass(100, 0)
			if p.load(); c.warm {
				p.run(false)
			}
			c.spoil(p)
			p.choose(p.dispatches)
			l.groupFails(l.startAll(false), c.message, l.all[1])
		})
	}
}

func TestCombineWithWeightsOnOneRankAloneFailsOnBoth(t *testing.T) {
	t.Parallel()
	for _, width := range []int{8, 512} { // the first has as many bytes as the weights
		j := newJob(t)
		l := j.newLayer(0, 2, width, 3, j.onHosts("ch")...)
		l.everywhere(9)
		l.forwardAndBack(counted, 0)
		l.readyToCombine(withWeights, 0)
		l.all[1].Flags = 0
		l.groupFails(l.startAll(false), "different calls", l.all...)
	}
}

func TestExpertsNameADeadPeer(t *testing.T) {
	for _, mode := range []string{"count", "low latency"} {
		t.Run(mode, func(t *testing.T) {
			l := newJob(t).layerOn(0, "cx", "rh")
			l.everywhere(9)
			p := l.newFastPass(9, 0)
			p.run(false)
			if p.choose(p.dispatches); mode == "count" {
				l.begin(counted, 0)
				l.lay()
				l.readyToCount()
			}
			ends, survivors := make([]harness.Pending, len(l.all)), slices.Delete(slices.Clone(l.all), 2, 3)
			for _, r := range survivors {
				ends[r.number] = l.startOne(r, false)
			}
			l.all[2].Signal(syscall.SIGKILL)
			l.groupFails(ends, lostRank(2), survivors...)
		})
	}
}
