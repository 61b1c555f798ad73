package comm

import (
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hetlink/hetlink/core/internal/connector"
	"github.com/hetlink/hetlink/core/internal/exec"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/fifo"
)

// journal holds the calls that have not been seen to end, for those who ask why a job stands still.
// The launch queue bounds it. A call that a graph captures is not in it. Its lock follows health's.
type journal struct {
	connectors *connector.Set // whose lanes the calls take

	mu          sync.Mutex
	launched    fifo.Queue[entry]
	making      entry         // on the caller's thread, if since is set
	collectives uint64        // made so far
	done        uint64        // the last serial that was seen to end
	lastEnd     time.Duration // when the call before the oldest was

	final      atomic.Bool // no further call will be made
	captured   atomic.Bool // a graph has a call, so its replays go uncounted
	regrouping atomic.Pointer[regrouping]
}

// regrouping is a split or a shrink that waits for a rank.
type regrouping struct {
	tag     uint64
	awaited int
	since   time.Duration
}

type entry struct {
	signature wire.Signature
	number    uint64 // 0 for an exchange
	serial    uint64 // of its last launch
	since     time.Duration
}

// begin enters a call that follows the launch with a serial.
func (j *journal) begin(signature wire.Signature, serial uint64) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.making = entry{signature: signature, serial: serial, since: metrics.Now()}
	if !signature.IsTransfer() {
		j.collectives++
		j.making.number = j.collectives
	}
}

// end forgets a call that launched nothing, as one that was refused or captured.
func (j *journal) end(serial uint64, status *exec.Status) {
	j.mu.Lock()
	defer j.mu.Unlock()
	e := j.making
	switch j.making = (entry{}); {
	case serial != e.serial:
		e.serial = serial
		j.launched.Push(e)
		metrics.Calls[e.signature.Kind()].Add(1)
		j.retire(status.Done.Load()) // which a call that was refused may have outlived
	case e.number > 0:
		j.collectives--
	}
}

// retire drops the calls that have ended. The caller holds mu.
func (j *journal) retire(done uint64) {
	for j.done = max(j.done, done); j.launched.Len() > 0 && j.launched.At(0).serial <= j.done; {
		start := max(j.launched.Pop().since, j.lastEnd)
		if j.lastEnd = metrics.Now(); metrics.Timed.Load() {
			j.slowestLane().Collectives.Observe((j.lastEnd - start).Seconds())
		}
	}
}

func (j *journal) slowestLane() *metrics.Traffic {
	slowest := 0
	for _, c := range j.connectors.All() {
		if c.Carries() {
			slowest = max(slowest, slices.Index(metrics.Lanes, c.Traffic()))
		}
	}
	return metrics.Lanes[slowest]
}

// oldest returns the first call that has not ended and for how long it has been that, or 0, and the collectives made.
func (j *journal) oldest(done uint64) (e entry, age time.Duration, collectives uint64) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.retire(done)
	if e = j.making; j.launched.Len() > 0 {
		e = j.launched.At(0)
	}
	if e.since != 0 {
		age = metrics.Now() - max(e.since, j.lastEnd)
	}
	return e, age, j.collectives
}

// oldestDues returns those of the oldest call, and whether that is still on the caller's thread.
func (j *journal) oldestDues(all *exec.Dues) (dues []exec.Due, making bool) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.launched.Len() == 0 {
		return all.Between(j.done, math.MaxUint64), true
	}
	return all.Between(j.done, j.launched.At(0).serial), false
}

// awaitRegroup keeps the time at which the wait began. A rank of -1 ends it.
func (j *journal) awaitRegroup(tag uint64, rank int) {
	next := &regrouping{tag, rank, metrics.Now()}
	if now := j.regrouping.Load(); rank < 0 {
		next = nil
	} else if now != nil {
		next.since = now.since
	}
	j.regrouping.Store(next)
}
