package comm

import (
	"cmp"
	"slices"

	"github.com/hetlink/hetlink/core/internal/exec"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/fault"
)

// How a rank names the calls that differ. Those that it meets may come after the first: a call need not
// wait for its peers, and ranks that have differed once are at different positions. So it asks the peer.

const calledButCalled = "%s called %s, but %s called %s"

func (h *health) failOn(stall exec.Stall) { h.unlessLeft(func() { _ = h.failOnLocked(stall) }) }

// failOnLocked may give up the lock for a while.
func (h *health) failOnLocked(stall exec.Stall) error {
	format, ours, theirs := calledButCalled, stall.Ours, stall.Theirs
	switch {
	case stall.Starved:
		return h.failLocked(cmp.Or(h.lost, stall.With.Gone()))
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
	calls, err := h.peers.AskCalls(peer)
	ours, theirs, found := firstDifference(h.ownCalls(), calls)
	switch h.mu.Lock(); {
	case found:
		return h.failLocked(h.disagreement(calledButCalled, peer, ours.String(), theirs.String()))
	case err != nil && h.lost != nil: // the peer has said why it left
		return h.failLocked(h.lost)
	}
	return h.failLocked(met)
}

func (h *health) disagreement(format string, peer int, ours, theirs string) error {
	return fault.Usage.Errorf("the ranks made different calls: "+format, h.peers.Name(h.topology.Rank), ours, h.peers.Name(peer), theirs)
}

// firstDifference compares two ranks' calls, oldest first.
func firstDifference(own, others []byte) (ours, theirs wire.Signature, found bool) {
	at := map[wire.Position]wire.Signature{}
	for raw := range slices.Chunk(others, wire.MadeSize) {
		if made, err := wire.ParseMade(raw); err == nil {
			at[made.Position] = made.Signature
		}
	}
	for raw := range slices.Chunk(own, wire.MadeSize) {
		made, _ := wire.ParseMade(raw) // it is this rank's
		if theirs, known := at[made.Position]; known && !made.Signature.IsSameCall(theirs) {
			return made.Signature, theirs, true
		}
	}
	return 0, 0, false
}
