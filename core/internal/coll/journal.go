package coll

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/fifo"
)

// journal holds the calls that have not been seen to end, for those who ask why a job stands still.
// The launch queue bounds it. A call that a graph captures is not in it. Its lock follows health's.
type journal struct {
	mu          sync.Mutex
	launched    fifo.Queue[entry]
	making      entry         // on the caller's thread, if since is set
	collectives uint64        // made so far
	lastEnd     time.Duration // when the call before the oldest was seen to end
	peers       []*neighbour  // whose lanes the calls take
	dues        fifo.Queue[due]

	final      atomic.Bool // no further call will be made
	captured   atomic.Bool // a graph has a call, so its replays go uncounted
	regrouping atomic.Pointer[regrouping]
}

// due is a send or a receive, which is done once so many chunks have passed on its route.
type due struct {
	way            gpu.Way
	serial, chunks uint64
}

// regrouping is a split or a shrink that waits for a rank.
type regrouping struct {
	tag     uint64
	awaited int
	since   time.Duration
}

type entry struct {
	kind      metrics.Call
	signature wire.Signature
	number    uint64 // 0 for an exchange
	serial    uint64 // of its last launch
	since     time.Duration
}

func (sh shape) kind() metrics.Call {
	switch {
	case sh.rooted && sh.reduces:
		return metrics.Reduce
	case sh.rooted:
		return metrics.Broadcast
	case !sh.reduces:
		return metrics.AllGather
	case sh.blocks:
		return metrics.ReduceScatter
	}
	return metrics.AllReduce
}

// begin enters a call. The caller holds calling until it has called end.
func (c *Communicator) begin(kind metrics.Call, signature wire.Signature) {
	j := &c.journal
	j.mu.Lock()
	defer j.mu.Unlock()
	j.making = entry{kind: kind, signature: signature, serial: c.launched.Load(), since: metrics.Now()}
	if kind != metrics.Exchange {
		j.collectives++
		j.making.number = j.collectives
	}
}

// end forgets a call that launched nothing, as one that was refused or captured.
func (c *Communicator) end() {
	j := &c.journal
	j.mu.Lock()
	defer j.mu.Unlock()
	e, last := j.making, c.launched.Load()
	j.making, c.unentered = entry{}, 0
	switch {
	case last != e.serial:
		e.serial = last
		j.launched.Push(e)
		metrics.Calls[e.kind].Add(1)
		j.retire(c.status.Done.Load())
	case e.number > 0:
		j.collectives--
	}
}

// retire drops the calls that have ended. The caller holds mu.
func (j *journal) retire(done uint64) {
	for j.dues.Len() > 0 && j.dues.At(0).serial <= done {
		j.dues.Pop()
	}
	for j.launched.Len() > 0 && j.launched.At(0).serial <= done {
		start := max(j.launched.Pop().since, j.lastEnd)
		if j.lastEnd = metrics.Now(); metrics.Timed.Load() {
			j.slowestLane().Collectives.Observe((j.lastEnd - start).Seconds())
		}
	}
}

func (j *journal) slowestLane() *metrics.Traffic {
	slowest := 0
	for _, n := range j.peers {
		slowest = max(slowest, slices.Index(metrics.Lanes, n.traffic()))
	}
	return metrics.Lanes[slowest]
}

func (j *journal) addPeer(n *neighbour) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.peers = append(j.peers, n)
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

// enterDues notes the user's legs of the exchange that is about to be launched, or with undo takes that back. The caller holds calling.
func (c *Communicator) enterDues(undo bool) {
	j := &c.journal
	j.mu.Lock()
	defer j.mu.Unlock()
	for _, l := range c.exchange.Legs[:c.exchange.Count] {
		switch r := c.routes[l.Way]; {
		case l.Ring == 0 || l.Way.Peer() >= c.size:
		case undo:
			r.due -= l.Chunks()
			j.dues.DropNewest()
		default:
			r.due += l.Chunks()
			j.dues.Push(due{l.Way, c.launched.Load() + 1, r.due})
		}
	}
}

// dueOn returns the chunks that have been launched on a route, which may be nil.
func (j *journal) dueOn(r *route) uint64 {
	j.mu.Lock()
	defer j.mu.Unlock()
	if r == nil {
		return 0
	}
	return r.due
}

// oldestDues returns those of the oldest call, and whether that is still on the caller's thread.
func (j *journal) oldestDues() (dues []due, making bool) {
	j.mu.Lock()
	defer j.mu.Unlock()
	dues = slices.Clone(j.dues.Items())
	if j.launched.Len() == 0 {
		return dues, true
	}
	return slices.DeleteFunc(dues, func(d due) bool { return d.serial > j.launched.At(0).serial }), false
}

// awaitRegroup keeps the time at which the wait began.
func (j *journal) awaitRegroup(tag uint64, rank int) {
	next := regrouping{tag, rank, metrics.Now()}
	if now := j.regrouping.Load(); now != nil {
		next.since = now.since
	}
	j.regrouping.Store(&next)
}

// noticeEnds is for the engine, so that a GPU's calls are timed to their ends and not to the next call or question.
func (c *Communicator) noticeEnds(seen *uint64) {
	if done := c.status.Done.Load(); done != *seen {
		*seen = done
		c.journal.oldest(done)
	}
}
