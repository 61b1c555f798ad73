package bootstrap

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/awake"
	"github.com/hetlink/hetlink/internal/logging"
	"github.com/hetlink/hetlink/internal/report"
)

// What a root can say about ranks that have not come.

// Limits on naming and asking them.
const (
	NamedAtMost  = 8  // ranks in one message
	AskAtOnce    = 32 // ranks, each of which takes a descriptor
	AskPatience  = 2 * time.Second
	firstWarning = 5 * time.Second
	lookEvery    = 500 * time.Millisecond
	withoutUs    = "a rank that was started without `hetlink run`, or its LD_PRELOAD, never will"
)

// describe is for Pending. It reports whether any rank has come.
func (r *root) describe() (report.Joining, bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return report.Joining{Rank: -1, Ranks: int(r.size), Seconds: time.Since(r.start).Seconds(), Missing: r.absent()}, r.size > 0
}

func (r *root) absent() (ranks []int) {
	for rank := range r.size {
		if _, joined := r.byRank[rank]; !joined {
			ranks = append(ranks, int(rank))
		}
	}
	return ranks
}

func nameSome(ranks []int) string {
	if len(ranks) > NamedAtMost {
		return fmt.Sprintf("ranks %v and %d more", ranks[:NamedAtMost], len(ranks)-NamedAtMost)
	}
	return fmt.Sprintf("ranks %v", ranks)
}

// predecessors has, by their number, the ranks of the last communicator that met in this process.
var predecessors sync.Map

// predecessor returns those ranks if the ones that have come so far are the same processes.
func (r *root) predecessor() []wire.Member {
	found, _ := predecessors.Load(r.size)
	members, _ := found.([]wire.Member)
	for rank, m := range r.byRank {
		if members == nil || members[rank].Address.Node != m.Address.Node {
			return nil
		}
	}
	return members
}

// mourn names the missing ranks whose processes have ended since the last communicator of these ranks. It cannot
// fail the new one: a program may have ended them itself, and be starting others in their places.
func (r *root) mourn() {
	members, missing := r.predecessor(), r.absent()
	if members == nil {
		return
	}
	for _, rank := range missing[:min(len(missing), AskAtOnce)] {
		if _, busy := r.mourning.LoadOrStore(rank, nil); busy {
			continue
		}
		go func() {
			ctx, cancel := awake.WithTimeout(r.ctx, AskPatience, context.DeadlineExceeded)
			defer cancel()
			address := members[rank].Address
			address.Secret, address.NICs = wire.Key{}, 0 // which no listener has
			if _, err := r.node.Dial(ctx, address); errors.Is(err, link.ErrAbsent) && ctx.Err() == nil {
				logging.Log.Warn(nameOf(members[rank]) + " of the last communicator is gone; waiting for another process to join in its place")
			} else {
				r.mourning.Delete(rank)
			}
		}()
	}
}
