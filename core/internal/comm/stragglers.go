package comm

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"github.com/hetlink/hetlink/core/internal/bootstrap"
	"github.com/hetlink/hetlink/core/internal/exec"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/fault"
	"github.com/hetlink/hetlink/internal/logging"
	"github.com/hetlink/hetlink/internal/report"
)

// findBehind returns the ranks that have not made a collective. The ring cannot tell, since all wait for their neighbours alike.
func (in *Inspector) findBehind(ctx context.Context, number uint64) (behind []report.Behind, answers []wire.Progress) {
	t := in.health.topology
	all, answers := make([]report.Behind, t.Size), make([]wire.Progress, t.Size)
	in.askEach(ctx, func(ctx context.Context, rank int) {
		var err error
		if all[rank].Member = in.member(rank); rank == t.Rank {
			answers[rank] = wire.Progress{Collectives: number, InCall: true, Captured: in.journal.captured.Load()}
		} else if answers[rank], err = in.health.peers.AskProgress(ctx, rank, bootstrap.AskPatience); err != nil {
			all[rank].Trouble = err.Error()
		}
	})
	// One rank may replay what another calls anew, and then their counts differ for good.
	uncounted := slices.ContainsFunc(answers, func(p wire.Progress) bool { return p.Captured })
	for rank, b := range all {
		b.Collectives, b.Unsure = answers[rank].Collectives, uncounted
		if (uncounted && !answers[rank].InCall) || (!uncounted && b.Collectives < number) {
			behind = append(behind, b)
		}
	}
	return behind, answers
}

// lookForStragglers names the ranks that the oldest call waits for. It fails the communicator if one will never come.
func (in *Inspector) lookForStragglers(ctx context.Context, waited time.Duration) {
	r, open := in.describe()
	if !open {
		return
	}
	h, call := in.health, cmp.Or(r.Call, &report.Call{What: "a graph's calls"})
	var late []string
	note := func(rank int, hasDeserted bool) {
		if late = append(late, h.peers.Name(rank)); hasDeserted && ctx.Err() == nil {
			_ = h.fail(fault.Usage.Errorf("the ranks made different calls: %s waits in %s, but %s is closing the communicator without a call to match",
				h.peers.Name(r.Self.Rank), call.What, h.peers.Name(rank)))
		}
	}
	if call.Number > 0 || r.Call == nil {
		behind, answers := in.findBehind(ctx, call.Number)
		for _, b := range behind {
			note(b.Rank, answers[b.Rank].Final && !b.Unsure)
		}
	}
	for _, m := range call.Awaited {
		note(m.Rank, in.hasDeserted(ctx, m.Rank))
	}
	if names := strings.Join(late[:min(len(late), bootstrap.NamedAtMost)], ", "); ctx.Err() == nil {
		logging.Log.Warn("still waiting for a call to end before closing", "rank", r.Self.Rank, "call", call.What,
			"late", cmp.Or(names, "no rank's program, so some GPU is busy"), "after", waited)
	}
}

// hasDeserted reports whether a peer is closing with fewer transfers than the oldest call needs of it.
func (in *Inspector) hasDeserted(ctx context.Context, peer int) bool {
	theirs, err := in.health.peers.AskProgress(ctx, peer, bootstrap.AskPatience)
	if err != nil || !theirs.Final || theirs.Captured || in.journal.captured.Load() {
		return false
	}
	dues, _ := in.journal.oldestDues(in.dues)
	return slices.ContainsFunc(dues, func(d exec.Due) bool {
		c := d.Connector
		return c.Peer == peer && ((c.Sends && theirs.Received < d.Chunks) || (!c.Sends && theirs.Sent < d.Chunks))
	})
}
