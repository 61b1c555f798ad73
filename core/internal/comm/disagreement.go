package comm

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/hetlink/hetlink/core/internal/codec"
	"github.com/hetlink/hetlink/core/internal/exec"
	"github.com/hetlink/hetlink/core/internal/experts"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/fault"
)

// How a rank names the calls that differ. Those that it meets may come after the first: a call need not
// wait for its peers, and ranks that have differed once are at different positions. So it asks the peer.

// callsPatience is for a peer that is short of CPU time.
const callsPatience = 5 * time.Second

const calledButCalled = "%s called %s, but %s called %s"

func (h *health) failOn(stall exec.Stall) { h.unlessLeft(func() { _ = h.failOnLocked(stall) }) }

// failOnLocked may give up the lock for a while.
func (h *health) failOnLocked(stall exec.Stall) error {
	format, ours, theirs := calledButCalled, stall.Ours, stall.Theirs
	switch {
	case stall.Starved:
		return h.failLocked(cmp.Or(h.lost, stall.With.Gone()))
	case stall.Damaged:
		return h.failLocked(fmt.Errorf("from %s: %w", h.peers.Name(stall.With.Peer), codec.ErrDamaged))
	case stall.Complaint != 0:
		return h.failLocked(h.peers.Ours(experts.Explain(stall.Complaint)))
	case stall.Misfit:
		return h.failLocked(fault.Usage.Errorf("%s has got more or fewer tokens from %s than its route says: a call must have the route and the choices of its dispatch",
			h.peers.Name(h.topology.Rank), h.peers.Name(stall.With.Peer)))
	case ours.IsTransfer() && theirs.IsTransfer():
		format = "%s receives a %s, but %s sends a %s"
	case ours.IsTransfer():
		format = "%s receives a %s, but its sender, %s, called %s"
	case ours.IsOutOfStep(theirs):
		format = "%s called %s, and %s called %s, but they disagree on an earlier gather, scatter or all-to-all"
	}
	return h.disagreeLocked(stall.With.Peer, h.disagreement(format, stall.With.Peer, ours.OfChunk(), theirs.OfChunk()))
}

// disagreeLocked fails with the first calls that are known to differ from a peer's, or else with what was met.
func (h *health) disagreeLocked(peer int, met error) error {
	h.mu.Unlock()
	theirs, err := h.peers.AskProgress(h.peers.Alive, peer, callsPatience)
	h.mu.Lock()
	for _, own := range h.ownCalls() {
		at := slices.IndexFunc(theirs.Calls, func(m wire.Made) bool { return m.Position == own.Position })
		if at >= 0 && !own.Signature.IsSameCall(theirs.Calls[at].Signature) {
			return h.failLocked(h.disagreement(calledButCalled, peer, own.Signature.String(), theirs.Calls[at].Signature.String()))
		}
	}
	if err != nil && h.lost != nil { // the peer has said why it left
		return h.failLocked(h.lost)
	}
	return h.failLocked(met)
}

func (h *health) disagreement(format string, peer int, ours, theirs string) error {
	return fault.Usage.Errorf("the ranks made different calls: "+format, h.peers.Name(h.topology.Rank), ours, h.peers.Name(peer), theirs)
}
