// Package e2e tests the built libraries in separate processes. `make test`
// builds what it needs. Long tests that only check data run in parallel; those
// that wait for a time-out or kill a rank run alone.
package e2e

import (
	"bytes"
	"fmt"
	"os"
	"runtime/debug"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
	"github.com/hetlink/hetlink/tests/reference"
)

func TestMain(m *testing.M) {
	// A heap that is kept. In a virtual machine, faulting its pages in again costs more than the checks do.
	if !harness.InGuest() {
		debug.SetGCPercent(-1)
		debug.SetMemoryLimit(1 << 30)
	}
	m.Run()
}

// ncclResult_t.
const (
	deviceError     = 1
	invalidArgument = 4
	invalidUsage    = 5
	remoteError     = 6
)

// ncclRedOp_t.
const (
	sum  = reference.Sum
	prod = reference.Prod
	avg  = reference.Avg
)

// ncclDataType_t.
var (
	elements = reference.Elements[:12]

	uint8s, int32s, float16s, float32s = elements[1], elements[2], elements[6], elements[7]
	float64s, bfloats, e4m3s           = elements[8], elements[9], elements[10]
)

const imports, fallbacks = "hetlink_ipc_imports", "hetlink_fallbacks_total"

// thorough is set by `make test-long`, for the cases that take most time and add least.
var thorough = os.Getenv("HETLINK_TEST_LONG") != ""

var noise = reference.Noise

var mixed = []harness.Kind{harness.SimCUDA, harness.SimROCm6, harness.Host}

func hosts(n int) (kinds []harness.Kind) {
	for range n {
		kinds = append(kinds, harness.Host)
	}
	return kinds
}

// job is the processes of one test.
type job struct {
	testing.TB
	options  harness.Options
	ranks    []*harness.Rank
	where    harness.Where
	aligned  bool // buffers start at multiples of 8, as a vendor's library needs
	messages int  // so far, which seeds the next

	afterFirst func() // runs when only the first rank has made a collective call
}

func newJob(t testing.TB, env ...string) *job {
	return &job{TB: t, options: harness.Options{Dir: harness.SocketDir(t), Env: env}, where: harness.Here}
}

// sleepers are subtests that mostly wait. They run all at once, and take only their parent's turn.
type sleepers struct{ sync.WaitGroup }

func (s *sleepers) run(t *testing.T, name string, test func(*testing.T)) {
	s.Go(func() { t.Run(name, test) })
}

// onLanes runs a test with a new job for each of the lanes.
func onLanes(t *testing.T, lanes []string, test func(j *job, lane string)) {
	for _, lane := range lanes {
		t.Run(lane, func(t *testing.T) { test(newJob(t, harness.Lanes(lane)), lane) })
	}
}

// eachLane is onLanes for those that any two ranks can use.
func eachLane(t *testing.T, test func(j *job, lane string)) { onLanes(t, []string{"shm", "tcp"}, test) }

// margin returns the size of a guard, which misaligns what follows it as far as the job allows.
func (j *job) margin(misalign int) int {
	if j.aligned {
		misalign *= 8
	}
	return 256 + misalign
}

// add starts one more process.
func (j *job) add(kind harness.Kind, env ...string) *harness.Rank {
	j.Helper()
	if lacking := kind.Lacks(); lacking != "" {
		j.Skip("needs", lacking)
	}
	options := j.options
	options.Env = append(append([]string{}, options.Env...), env...)
	r, err := harness.Start(kind, options)
	require.NoError(j, err)
	index := len(j.ranks)
	j.Cleanup(func() {
		if r.Kill(); j.Failed() {
			j.Logf("process %d, %v:\n%s", index, kind, r.Log())
		}
	})
	require.NoError(j, r.Open())
	j.ranks = append(j.ranks, r)
	return r
}

// join starts more processes and makes one communicator of all.
func (j *job) join(kinds ...harness.Kind) *job {
	j.Helper()
	for _, kind := range kinds {
		j.add(kind)
	}
	require.NoError(j, harness.Join(j.ranks))
	return j
}

// finish destroys the communicator and expects clean, silent exits.
func (j *job) finish() {
	j.Helper()
	for _, r := range j.ranks {
		j.ok(r.Call("ncclCommDestroy", r.Comm))
		j.holdsNothing(r)
		require.NoError(j, r.Finish())
		require.Empty(j, r.Log())
	}
}

func (j *job) holdsNothing(r *harness.Rank) {
	j.Helper()
	require.Zero(j, j.metric(r, pinnedBytes))
	require.Zero(j, j.metric(r, imports))
}

func (j *job) ok(p harness.Pending) uint64 {
	j.Helper()
	reply := p.Wait()
	require.NoError(j, reply.Err())
	return reply.Value
}

// refused expects an error with this code and a message that matches.
func (j *job) refused(p harness.Pending, code int, message string) {
	j.Helper()
	reply := p.Wait()
	require.Equal(j, code, reply.Code, reply.Text)
	require.Regexp(j, message, reply.Text)
}

func (j *job) eventually(condition func() bool, what string) {
	j.Helper()
	require.Eventually(j, condition, harness.Patience, 10*time.Millisecond, what)
}

func (j *job) logs(r *harness.Rank, text string) {
	j.Helper()
	j.eventually(func() bool { return strings.Contains(r.Log(), text) }, "the log lacks "+text)
}

// asyncError waits until the rank's communicator reports a matching error.
func (j *job) asyncError(r *harness.Rank, code int, message string) {
	j.Helper()
	var reply harness.Reply
	require.Eventually(j, func() bool {
		reply = r.Call("ncclCommGetAsyncError", r.Comm, "out").Wait()
		return reply.Code != 0 || reply.Value != 0
	}, 15*time.Second, 10*time.Millisecond, "no error; the time-out would come after 30 s")
	require.NoError(j, reply.Err())
	require.EqualValues(j, code, reply.Value, reply.Text)
	require.Regexp(j, message, reply.Text)
}

// failedCall expects a collective to fail: in the call, or on a GPU perhaps later. It reports whether it was later.
func (j *job) failedCall(r *harness.Rank, call harness.Pending, code int, message string) (enqueued bool) {
	j.Helper()
	reply := call.Wait()
	if reply.Code != 0 || r.Kind == harness.Host {
		require.Equal(j, code, reply.Code, reply.Text)
		require.Regexp(j, message, reply.Text)
	}
	j.asyncError(r, code, message)
	return reply.Code == 0
}

func (j *job) metric(r *harness.Rank, name string) uint64 {
	j.Helper()
	metrics, err := r.Metrics()
	require.NoError(j, err)
	require.Contains(j, metrics, name)
	return metrics[name]
}

// carried checks that every rank's data went over this lane and no other.
func (j *job) carried(lane string, atLeast uint64) {
	j.Helper()
	for _, r := range j.ranks {
		require.GreaterOrEqual(j, j.metric(r, harness.SentOn(lane)), atLeast)
		j.usedOnly(r, lane)
	}
}

// usedOnly allows the ipc lane its short messages on shm.
func (j *job) usedOnly(r *harness.Rank, lane string) {
	j.Helper()
	for _, other := range append([]string{"rdma"}, allLanes...) {
		if other != lane && (other != "shm" || lane != "ipc") {
			require.Zero(j, j.metric(r, harness.SentOn(other)), other)
		}
	}
}

// upload returns the address of a copy of data in the rank's memory.
func (j *job) upload(r *harness.Rank, data []byte) uint64 {
	j.Helper()
	address := j.ok(r.Send(harness.Here, "alloc", len(data)))
	require.NoError(j, r.Put(address, data))
	return address
}

// holds checks the rank's memory, and reports only the first difference.
func (j *job) holds(r *harness.Rank, address uint64, want []byte, what any) {
	j.Helper()
	got, err := r.Get(address, len(want))
	require.NoError(j, err)
	if bytes.Equal(got, want) {
		return
	}
	for i := range want {
		if got[i] != want[i] {
			require.Failf(j, "wrong data", "%v on %v: byte %d of %d is %#x, not %#x", what, r.Kind, i, len(want), got[i], want[i])
		}
	}
}

func lostRank(rank int) string { return fmt.Sprintf(`rank %d \(\w+, on .*\) was lost on lane`, rank) }
