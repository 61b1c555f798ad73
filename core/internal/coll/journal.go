package coll

import (
	"slices"
	"sync"
	"time"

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
	j.making = entry{}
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
	for j.launched.Len() > 0 && j.launched.Items()[0].serial <= done {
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
		e = j.launched.Items()[0]
	}
	if e.since != 0 {
		age = metrics.Now() - max(e.since, j.lastEnd)
	}
	return e, age, j.collectives
}

// noticeEnds is for the engine, so that a GPU's calls are timed to their ends and not to the next call.
func (c *Communicator) noticeEnds(seen *uint64) {
	if done := c.status.Done.Load(); done != *seen && metrics.Timed.Load() {
		*seen = done
		c.journal.oldest(done)
	}
}
