package e2e

import (
	"cmp"
	"io"
	"math"
	"math/rand/v2"
	"net"
	"os"
	"regexp"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

// saboteur breaks every connection at a seeded offset, in the handshake too.
type saboteur struct {
	seed              uint64
	encrypted         bool
	armed             atomic.Bool
	directions, count atomic.Uint64
}

func (s *saboteur) meddler(from, to *net.TCPConn) meddle {
	rng := rand.New(rand.NewPCG(s.seed, s.directions.Add(1)))
	left := int(math.Exp2(2 + 21*math.Sqrt(rng.Float64()))) // from 4 bytes to 8 MiB
	swallow := func() { _, _ = io.Copy(io.Discard, from) }
	faults := []func(){
		func() { reset(from); reset(to) },
		func() { _, _ = from.Close(), to.Close() },
		func() { reset(from); _ = to.Close() },
		func() { reset(to); _ = from.Close() },
	}
	fault := faults[rng.IntN(len(faults))]
	if left > 1<<16 && rng.IntN(100) == 0 { // these can cost half a time-out
		fault = []func(){swallow, func() { reset(to); swallow() }}[rng.IntN(2)]
	}
	flips := s.encrypted && left > 1<<16 && rng.IntN(4) == 0
	return func(bytes []byte) (int, func()) {
		if !s.armed.Load() {
			return len(bytes), nil
		}
		if left -= len(bytes); left >= 0 {
			return len(bytes), nil
		}
		s.count.Add(1)
		if flips {
			bytes[len(bytes)+left] ^= 1
			left = math.MaxInt
			return len(bytes), nil
		}
		return len(bytes) + left, fault
	}
}

func number(t testing.TB, variable, fallback string) uint64 {
	n, err := strconv.ParseUint(cmp.Or(os.Getenv(variable), fallback), 10, 64)
	require.NoError(t, err, variable)
	return n
}

func residentKiB(t require.TestingT, r *harness.Rank) uint64 { return statusKiB(t, r, "VmRSS") }

func statusKiB(t require.TestingT, r *harness.Rank, field string) uint64 {
	kiB, err := strconv.ParseUint(regexp.MustCompile(field + `:\s+(\d+)`).FindStringSubmatch(proc(t, r, "status"))[1], 10, 64)
	require.NoError(t, err)
	return kiB
}

// With a threshold that moves, malloc keeps the test's freed buffers, in amounts that depend on the seed.
const fixedMalloc = "MALLOC_MMAP_THRESHOLD_=131072"

// randomCollectives has sizes for each algorithm.
func (j *job) randomCollectives(rng *rand.Rand) {
	j.allReduce(float32s, 1+rng.IntN(1<<rng.IntN(21)), sum, layout{})
	j.allGather(uint8s, 1+rng.IntN(2<<20), layout{})
	j.broadcast(uint8s, 1+rng.IntN(4<<20), rng.IntN(3), layout{})
	size := 1 + rng.IntN(1<<20)
	j.allToAll(func(from, to int) int { return size / (1 + from + 2*to) }, false)
}

// TestSoakOfProcesses suspends a rank in each call. Now and then it kills the last, and the others go on with a new one.
func TestSoakOfProcesses(t *testing.T) {
	faults, seed := number(t, "HETLINK_TEST_FAULTS", "200")/50, number(t, "HETLINK_TEST_SEED", "1")
	onLanes(t, []string{"ipc", "tcp"}, func(j *job, _ string) {
		j.options.Env = append(j.options.Env, "HETLINK_PACK=on", fixedMalloc)
		j.joinIslands("cchrr")
		var suspended, killed uint64
		var resuming sync.WaitGroup
		rng := rand.New(rand.NewPCG(seed, 1))
		j.afterFirst = func() {
			r, after, lasts := j.ranks[rng.IntN(len(j.ranks))], rng.IntN(3000), rng.IntN(40_000)
			suspended++
			resuming.Go(func() {
				time.Sleep(time.Duration(after) * time.Microsecond)
				r.Signal(syscall.SIGSTOP)
				time.Sleep(time.Duration(lasts) * time.Microsecond)
				r.Signal(syscall.SIGCONT)
			})
		}
		j.soak(func() bool {
			for range 1 + min(faults/8, 3) {
				j.randomCollectives(rng)
			}
			resuming.Wait()
			j.replaceTheLast(rng)
			killed++
			return suspended+killed < faults/2
		}, "RssAnon", faults >= 400) // the simulated library never unmaps its files
		j.Logf("%d suspensions and %d kills", suspended, killed)
	})
}

// replaceTheLast kills it while the others are in a call.
func (j *job) replaceTheLast(rng *rand.Rand) {
	last := len(j.ranks) - 1
	count := 1 + rng.IntN(1<<rng.IntN(20))
	var buffers []uint64
	var calls []harness.Pending
	for i, r := range j.ranks[:last] {
		buffers = append(buffers, j.upload(r, noise(4*count, 0)))
		calls = append(calls, r.Call("ncclAllReduce", buffers[i], buffers[i], count, int32s.Code, sum, r.Comm, r.Stream))
	}
	j.ranks[last].Kill()
	for i, r := range j.ranks[:last] {
		j.failedCall(r, calls[i], remoteError, lostRank(last))
	}
	for i, r := range j.ranks[:last] {
		j.ok(r.Call("ncclCommAbort", r.Comm))
		j.ok(r.Send(harness.Here, "sync", r.Stream))
		j.ok(r.Send(harness.Here, "free", buffers[i]))
		j.eventually(func() bool { return j.metric(r, pinnedBytes)+j.metric(r, imports) == 0 }, "an aborted communicator keeps memory")
	}
	j.ranks = j.ranks[:last]
	j.joinIslands("r")
}

// TestSoak is short here, and long in `make soak`.
func TestSoak(t *testing.T) {
	t.Parallel()
	faults, seed := number(t, "HETLINK_TEST_FAULTS", "200"), number(t, "HETLINK_TEST_SEED", "1")
	for name, traffic := range map[string]func(j *job, x *proxy) func(rng *rand.Rand){
		"channels": func(j *job, x *proxy) func(*rand.Rand) {
			a, b := x.connect(harness.SimCUDA, harness.Host)
			return func(rng *rand.Rand) {
				a, b = b, a
				j.flow(a, b, 24, []int{1 + rng.IntN(2<<20), 1 + rng.IntN(100), 1 + rng.IntN(100_000)}, func() {})
			}
		},
		"collectives": func(j *job, x *proxy) func(*rand.Rand) {
			for _, kind := range mixed {
				x.add(kind)
			}
			return j.join().randomCollectives
		},
	} {
		for _, encrypt := range []string{"off", "on"} {
			t.Run(name+", encryption "+encrypt, func(t *testing.T) {
				j := newJob(t, harness.Lanes("tcp"), "HETLINK_TIMEOUT=4", "HETLINK_ENCRYPT="+encrypt, "HETLINK_PACK=on", fixedMalloc)
				s := &saboteur{seed: seed, encrypted: encrypt == "on"}
				round, rng := traffic(j, j.newProxy(s.meddler)), rand.New(rand.NewPCG(seed, 0))
				round(rng) // so that every link has found the proxy
				s.armed.Store(true)
				var rounds uint64
				j.soak(func() bool {
					round(rng)
					rounds++
					require.Greater(t, s.count.Load()+20, rounds, "the traffic does not pass the proxy")
					return s.count.Load() < faults/4
				}, "VmRSS", faults >= 4000)
				t.Logf("%d faults, and %d reconnects of the first rank", s.count.Load(), j.metric(j.ranks[0], reconnects))
				require.Greater(t, j.metric(j.ranks[0], reconnects), faults/40)
				require.Positive(t, j.metric(j.ranks[0], "hetlink_retries_total"))
				if name == "collectives" && encrypt == "off" {
					require.Less(t, j.total("hetlink_sent_wire_bytes_total"), j.total("hetlink_sent_bytes_total"), "nothing was packed")
				}
			})
		}
	}
}

// soak runs rounds for as long as they say, and compares what the ranks held in the second quarter with the last.
func (j *job) soak(round func() bool, memory string, long bool) {
	var held [3][]uint64
	for more := true; more; {
		more = round()
		var sums [3]uint64
		for _, r := range j.ranks {
			sums[0], sums[1], sums[2] = sums[0]+statusKiB(j, r, memory), sums[1]+uint64(len(descriptors(r.PID()))), sums[2]+j.metric(r, "hetlink_goroutines")
		}
		for i, sum := range sums {
			held[i] = append(held[i], sum)
		}
	}
	for i, what := range []string{"KiB", "descriptors", "goroutines"} {
		quarter := (len(held[i]) + 3) / 4
		early, late := median(held[i][len(held[i])/4:][:quarter]), median(held[i][len(held[i])-quarter:])
		j.Logf("%s of all ranks over %d rounds: %.0f, then %.0f, at most %d", what, len(held[i]), early, late, slices.Max(held[i]))
		if long || i > 0 { // a short run ends before Go's heap has settled
			require.Less(j, late, 1.1*early+30, what)
		}
	}
}
