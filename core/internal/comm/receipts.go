package comm

import (
	"context"
	"time"

	"github.com/hetlink/hetlink/core/internal/connector"
	"github.com/hetlink/hetlink/core/internal/exec"
	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/spin"
	"github.com/hetlink/hetlink/internal/awake"
	"github.com/hetlink/hetlink/internal/logging"
)

// receipts are what a rank's host gives to those that have received from it through the island's library. sched/barrier.go says why.
type receipts struct {
	*health
	executor *exec.Executor
}

func (c *Communicator) receipts() receipts { return receipts{c.health, c.executor} }

// owes reports whether the peer has yet to ask for all that the library has sent it.
func (r receipts) owes(c *connector.Connector) bool {
	to := r.connectors.On(work.WayOf(c.Peer, true))
	return to != nil && c.Receipts.Load() < to.Notices.Load()
}

// give answers a peer until the channel ends.
func (r receipts) give(c *connector.Connector) {
	var question, answer link.Request
	channel := c.Channel()
	for answer.Eager = true; ; c.Receipts.Add(1) {
		_, _, err := channel.HearInto(context.Background(), &question, nil)
		if err != nil || r.failure() != nil || channel.Send(&answer, nil, 0) != nil || answer.Sleep(context.Background()) != nil {
			break
		}
	}
	<-channel.Done()
	r.unlessLeft(func() { // the library need not notice that its peer has gone
		if r.executor.Pending() && r.owes(c) {
			_ = r.failLocked(r.peers.Blame(c.Peer, channel.Err()))
		}
	})
}

// await keeps a rank until its island has what it sent, which the library may still hold when the
// send has ended. It first says that it will ask for none, or two such ranks would wait for each other.
func (r receipts) await() {
	var giving []*connector.Connector
	for _, c := range r.connectors.All() {
		switch {
		case !c.Asks() || c.Channel() == nil:
		case c.Sends:
			_ = c.Channel().Close(r.peers.Alive) // it has nothing to deliver
		default:
			giving = append(giving, c)
		}
	}
	var backoff spin.Backoff
	defer backoff.Reset()
	for _, c := range giving {
		stop := awake.Remind(r.peers.Node.Timeout(), func(waited time.Duration) {
			logging.Log.Warn("still waiting for a peer to receive what was sent, before closing", "rank", r.topology.Rank, "peer", r.peers.Name(c.Peer), "after", waited)
		})
		for r.owes(c) && c.Channel().Err() == nil && r.diagnose() == nil {
			backoff.Pause()
		}
		stop()
	}
}
