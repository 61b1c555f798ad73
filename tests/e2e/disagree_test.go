package e2e

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"regexp"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
	"github.com/hetlink/hetlink/tests/reference"
)

// collective is one rank's call in a program. Rank r's input to call k has value(k, r) in every element.
type collective struct {
	function        string
	count, op, root int
	element         reference.Element
}

var collectiveNames = map[string]string{
	"AllReduce": "all-reduce", "ReduceScatter": "reduce-scatter", "Reduce": "reduce", "Broadcast": "broadcast",
	"AllGather": "all-gather", "Gather": "gather", "Scatter": "scatter", "AlltoAll": "all-to-all",
}

var functions = []string{"AllReduce", "ReduceScatter", "Reduce", "Broadcast", "Gather", "Scatter", "AllGather", "AlltoAll"}

func (c collective) reduces() bool  { return slices.Contains(functions[:3], c.function) }
func (c collective) isRooted() bool { return slices.Contains(functions[2:6], c.function) }

func (c collective) String() string {
	return fmt.Sprintf("%s(%d %s, op %d, root %d)", c.function, c.count, c.element.Name, c.op, c.root)
}

func value(call, rank int) int { return 100*(call+1) + rank }

func repeated(count int, values ...int) (b []byte) {
	for _, v := range values {
		b = append(b, bytes.Repeat(binary.LittleEndian.AppendUint32(nil, uint32(v)), count)...)
	}
	return b
}

// result is what the call must leave, if all ranks made it.
func (c collective) result(call, rank, ranks int) []byte {
	var all []int
	total := 0
	for r := range ranks {
		all, total = append(all, value(call, r)), total+value(call, r)
	}
	switch {
	case rank != c.root && (c.function == "Reduce" || c.function == "Gather"):
		return nil
	case c.reduces():
		return repeated(c.count, map[int]int{sum: total, reference.Max: all[ranks-1]}[c.op])
	case c.function == "Broadcast" || c.function == "Scatter":
		return repeated(c.count, all[c.root])
	}
	return repeated(c.count, all...)
}

func (c collective) start(r *harness.Rank, from, to uint64) harness.Pending {
	args := []any{from, to, c.count, c.element.Code}
	if c.reduces() {
		args = append(args, c.op)
	}
	if c.isRooted() {
		args = append(args, c.root)
	}
	return r.Call("nccl"+c.function, append(args, r.Comm, r.Stream)...)
}

// pattern matches how an error words the call.
func (c collective) pattern() string {
	text := collectiveNames[c.function]
	if c.reduces() {
		text += map[int]string{sum: ` \(sum\)`, reference.Max: ` \(max\)`}[c.op]
	}
	if text += fmt.Sprintf(" of %d %s", c.count, c.element.Name); c.isRooted() {
		text += fmt.Sprintf(`( \w+ rank %d)%s`, c.root, map[bool]string{true: "?"}[c.function == "Gather" || c.function == "Scatter"])
	}
	return text
}

// disagreeOn runs each rank's program and then an all-reduce. Every rank must get an error, and no call that ended may have another's data.
func (j *job) disagreeOn(programs [][]collective) (message string) {
	j.Helper()
	n, ended := len(j.ranks), repeated(1, 1)
	type made struct {
		from, to, mark uint64
		reply          harness.Pending
	}
	calls, one, waiting := make([][]made, n), make([]uint64, n), make([]uint64, n)
	for i, r := range j.ranks {
		programs[i] = append(slices.Clone(programs[i]), collective{"AllReduce", 3, sum, 0, int32s})
		for k, c := range programs[i] {
			room := max(c.count*n, 1)
			calls[i] = append(calls[i], made{from: j.upload(r, repeated(room, value(k, i))), to: j.upload(r, make([]byte, 4*room)), mark: j.upload(r, make([]byte, 4))})
		}
		one[i] = j.upload(r, ended)
	}
	for i, r := range j.ranks {
		for k, c := range programs[i] {
			calls[i][k].reply = c.start(r, calls[i][k].from, calls[i][k].to)
			r.Send(harness.Here, "copy", calls[i][k].mark, one[i], 4, r.Stream)
		}
	}
	for i, r := range j.ranks {
		j.asyncError(r, invalidUsage, "the ranks made different calls")
		message += r.Call("ncclCommGetAsyncError", r.Comm, "out").Wait().Text + "\n"
		waiting[i], r.Stream = r.Stream, j.ok(r.Send(harness.Here, "stream"))
		for k, c := range programs[i] {
			mark, err := r.Get(calls[i][k].mark, 4)
			require.NoError(j, err)
			if want := c.result(k, i, n); calls[i][k].reply.Wait().Code == 0 && bytes.Equal(mark, ended) && len(want) > 0 {
				j.holds(r, calls[i][k].to, want, fmt.Sprintf("call %d of rank %d in %v", k, i, programs))
			}
		}
	}
	for i, r := range j.ranks {
		j.ok(r.Call("ncclCommAbort", r.Comm))
		j.ok(r.Send(harness.Here, "sync", waiting[i]))
	}
	return message
}

func drawCollective(rng *rand.Rand, ranks int) collective {
	return collective{
		functions[rng.IntN(len(functions))], []int{0, 1, 4, 300, 40_000}[rng.IntN(5)], []int{sum, reference.Max}[rng.IntN(2)], rng.IntN(ranks), elements[2+rng.IntN(2)],
	}
}

// mutated differs in one thing that the call has.
func (c collective) mutated(rng *rand.Rand, ranks int) collective {
	for {
		m, other := c, drawCollective(rng, ranks)
		[]func(){
			func() { m.function = other.function }, func() { m.count = other.count }, func() { m.element = other.element },
			func() { m.op = other.op }, func() { m.root = other.root },
		}[rng.IntN(5)]()
		if m.pattern() != c.pattern() {
			return m
		}
	}
}

func TestAnyCallThatDisagreesIsNamed(t *testing.T) {
	t.Parallel()
	for seed := range uint64(map[bool]int{false: 6, true: 60}[thorough]) {
		rng, letters := rand.New(rand.NewPCG(seed, 0)), ""
		for ranks := 2 + rng.IntN(4); len(letters) < ranks || !regexp.MustCompile("[hx]|c.*r|r.*c").MatchString(letters); {
			letters = letters[max(len(letters)-ranks+1, 0):] + string("ccrrhhx"[rng.IntN(7)])
		}
		lane := []string{"shm", "tcp"}[seed%2]
		t.Run(letters+" on "+lane, func(t *testing.T) {
			j, n := newJob(t, harness.Lanes(lane)).addIslands(letters), len(letters)
			for range 10 {
				var program []collective
				for range 6 {
					program = append(program, drawCollective(rng, n))
				}
				programs, victim, k := slices.Repeat([][]collective{program}, n), rng.IntN(n), rng.IntN(len(program))
				programs[victim] = slices.Clone(program)
				programs[victim][k] = program[k].mutated(rng, n)
				theirs, ours := fmt.Sprintf(`rank %d \([^)]*\) called %s`, victim, programs[victim][k].pattern()), `rank \d \([^)]*\) called `+program[k].pattern()
				want := fmt.Sprintf(`^(.*(%s, but %s|%[2]s, but %[1]s)\n){%[3]d}$`, theirs, ours, n)
				t.Logf("rank %d has %v for call %d of %v", victim, programs[victim][k], k, program)
				require.Regexp(t, want, j.join().disagreeOn(programs))
			}
		})
	}
}

// Nobody waits for another in these, so nothing but a comparison shows the difference.
func TestRootsThatDisagreeAreNamed(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		letters, function string
		roots             []int
	}{
		{"hh", "Broadcast", []int{0, 1}}, {"hcrx", "Broadcast", []int{0, 0, 2, 2}}, {"ch", "Reduce", []int{1, 0}},
		{"hrch", "Broadcast", []int{2, 3, 0, 1}}, {"hc", "Scatter", []int{0, 1}}, {"ccr", "Gather", []int{1, 0, 0}},
	} {
		j := newJob(t).addIslands(c.letters)
		for _, count := range []int{4, 5_000_000 / len(c.roots)} {
			var programs [][]collective
			for _, root := range c.roots {
				agreed := collective{c.function, count, sum, 0, int32s}
				programs = append(programs, []collective{{"AlltoAll", 1, sum, 0, int32s}, {c.function, count, sum, root, int32s}, agreed})
			}
			require.Regexp(t, collectiveNames[c.function]+`.* rank \d, but rank .* rank \d\n`, j.join().disagreeOn(programs))
		}
	}
}

// Rank 0 would see the first difference, but is late. The others meet only later ones.
func TestFirstCallsThatDifferAreNamed(t *testing.T) {
	j := newJob(t).join(hosts(3)...)
	for rank, program := range map[int][]string{1: {"Gather", "AllGather", "Scatter"}, 2: {"AllGather", "Scatter"}} {
		at := j.upload(j.ranks[rank], noise(16, rank))
		for _, function := range program {
			collective{function, 0, sum, rank, int32s}.start(j.ranks[rank], at, at).Wait()
		}
	}
	for _, r := range j.ranks[1:] {
		j.asyncError(r, invalidUsage, `called gather of 0 int32 to rank 1, but .* all-gather|called all-gather of 0 int32, but .* gather of 0 int32 to rank 1`)
	}
}

// Rank 2 finds the difference while rank 1 waits for rank 0, which is idle.
func TestDisagreementEndsAWaitAmongOtherRanks(t *testing.T) {
	j := newJob(t).join(hosts(3)...)
	waiting := j.transfer(j.ranks[1], "ncclRecv", 0, 16)
	for rank, root := range map[int]int{2: 0, 0: 2} {
		at := j.upload(j.ranks[rank], noise(16, rank))
		collective{"Gather", 0, sum, root, int32s}.start(j.ranks[rank], at, at)
	}
	j.refused(waiting, invalidUsage, "the ranks made different calls")
}

func TestRootHearsOfADisagreementWithoutAnotherCall(t *testing.T) {
	for _, kind := range []harness.Kind{harness.Host, harness.SimCUDA} {
		j := newJob(t).join(kind, kind)
		for i, r := range j.ranks {
			at := j.upload(r, noise(16, i))
			r.Call("ncclBroadcast", at, at, 4, int32s.Code, i, r.Comm, r.Stream).Wait()
		}
		j.asyncError(j.ranks[0], invalidUsage, "from rank 0.*from rank 1|from rank 1.*from rank 0")
	}
}

func TestSizesAreComparedInsideAnIsland(t *testing.T) {
	j := newJob(t).joinIslands("ccr")
	send := j.transfer(j.ranks[0], "ncclSend", 1, 8)
	j.failedCall(j.ranks[1], j.transfer(j.ranks[1], "ncclRecv", 0, 16), invalidUsage, "rank 1 .* receives a transfer of 16 bytes, but rank 0 .* sends a transfer of 8 bytes")
	send.Wait()
	j.abortAll(j.ranks[1:2])
}

// After sends and receives, each of two ranks names the other as the root, so that both only send.
func TestStaleGatherDoesNotPassACollective(t *testing.T) {
	j := newJob(t).joinIslands("cr")
	gather := func(roots ...int) {
		for i, r := range j.ranks {
			collective{"Gather", 4, sum, roots[i], int32s}.start(r, j.upload(r, noise(16, i)), j.upload(r, make([]byte, 32))).Wait()
		}
	}
	j.allToAll(func(int, int) int { return 8 }, false)
	gather(1, 0)
	j.allReduce(float32s, 7, sum, layout{})
	j.allToAll(func(int, int) int { return 0 }, false)
	gather(0, 0)
	j.asyncError(j.ranks[0], invalidUsage, "they disagree on an earlier gather")
}

func TestGathersInOneGroupAreEachCompared(t *testing.T) {
	j := newJob(t).join(hosts(2)...)
	for i, r := range j.ranks {
		from, to := j.upload(r, noise(16, i)), j.upload(r, make([]byte, 64))
		r.Call("ncclGroupStart")
		collective{"Gather", 4, sum, 1 - i, int32s}.start(r, from, to)
		collective{"Gather", 4, sum, i, int32s}.start(r, from, to+32)
		r.Call("ncclGroupEnd")
	}
	j.asyncError(j.ranks[0], invalidUsage, "gather of 4 int32 to rank ., but")
}

// A group runs its broadcast first.
func TestRanksMayGroupTheirCallsDifferently(t *testing.T) {
	j := newJob(t).join(hosts(2)...)
	j.allToAllInPlace(8)
	var last []harness.Pending
	for i, r := range j.ranks {
		from, to := j.upload(r, noise(16, i)), j.upload(r, make([]byte, 64))
		if i == 0 {
			r.Call("ncclGroupStart")
		}
		collective{"Gather", 4, sum, 0, int32s}.start(r, from, to)
		if last = append(last, collective{"Broadcast", 4, sum, 0, int32s}.start(r, from, to+32)); i == 0 {
			last[0] = r.Call("ncclGroupEnd")
		}
	}
	j.ok(last[0])
	j.ok(last[1])
	time.Sleep(100 * time.Millisecond) // for the ranks' reports
	j.allToAllInPlace(8)
	j.allReduce(float32s, 7, sum, layout{})
	j.finish()
}

func TestReceiveFromARankThatWaitsForABroadcastIsTold(t *testing.T) {
	j := newJob(t).join(hosts(2)...)
	at := j.upload(j.ranks[1], noise(16, 0))
	collective{"Broadcast", 4, sum, 0, int32s}.start(j.ranks[1], at, at)
	j.refused(j.transfer(j.ranks[0], "ncclRecv", 1, 16), invalidUsage, "its sender, rank 1 .* called broadcast of 4 int32 from rank 0")
}

// A call of no elements sends nothing, and after a plain send the ranks no longer count their calls.
func TestEmptyCallAfterASendMixesNoTwoSteps(t *testing.T) {
	for _, kind := range []harness.Kind{harness.Host, harness.SimCUDA} {
		for _, function := range []string{"AlltoAll", "Scatter"} {
			j := newJob(t).join(kind, kind)
			sent := j.transfer(j.ranks[0], "ncclSend", 1, 8)
			j.ok(j.transfer(j.ranks[1], "ncclRecv", 0, 8))
			j.ok(sent)
			full, empty := collective{function, 4, sum, 0, int32s}, collective{function, 0, sum, 0, int32s}
			require.Contains(t, j.disagreeOn([][]collective{{empty, full}, {full, full}}), "they disagree on an earlier")
		}
	}
}

func TestRankMaySpellOutAnEmptyCall(t *testing.T) {
	j := newJob(t).join(harness.Host, harness.SimCUDA)
	a, b := j.ranks[0], j.ranks[1]
	j.ok(a.Call("ncclAlltoAll", 0, 0, 0, uint8s.Code, a.Comm, a.Stream))
	j.ok(b.Call("ncclSend", 0, 0, uint8s.Code, 0, b.Comm, b.Stream))
	j.allToAllInPlace(8)
	j.finish()
}

func TestUnevenAllToAllMixesNoTwoSteps(t *testing.T) {
	j := newJob(t).join(hosts(2)...)
	call := func(r *harness.Rank, toSecond int) harness.Pending {
		words := func(a, b int) uint64 { return j.upload(r, repeated(1, a, 0, b, 0)) }
		from, to := j.upload(r, noise(8, 0)), j.upload(r, noise(8, 1))
		return r.Call("ncclAllToAllv", from, words(4, toSecond), words(0, 4), to, words(4, 4), words(0, 4), uint8s.Code, r.Comm, r.Stream)
	}
	j.allToAllInPlace(8) // which connects them
	waiting := call(j.ranks[1], 4)
	j.ok(call(j.ranks[0], 0))
	call(j.ranks[0], 4)
	j.refused(waiting, invalidUsage, "the ranks made different calls")
}

func TestGroupsEndReportsACallThatWasRefused(t *testing.T) {
	j := newJob(t).join(hosts(2)...)
	r := j.ranks[0]
	at := j.upload(r, noise(16, 0))
	r.Call("ncclGroupStart")
	j.refused(r.Call("ncclAllReduce", at, at, 4, int32s.Code, 77, r.Comm, 0), invalidArgument, "77")
	j.refused(r.Call("ncclGroupEnd"), invalidArgument, "77")
	j.allToAll(func(int, int) int { return 8 }, false) // in a group again
}

func TestSplitThatWaitsNamesTheRank(t *testing.T) {
	t.Parallel()
	j := newJob(t, "HETLINK_TIMEOUT=2").join(hosts(2)...)
	r := j.ranks[0]
	r.Call("ncclCommSplit", r.Comm, 0, 0, "out", 0)
	said := regexp.MustCompile(`still waiting for every rank to make a communicator.*awaited="rank 1 `)
	require.Eventually(t, func() bool { return said.MatchString(r.Log()) }, harness.Patience, 50*time.Millisecond)
}
