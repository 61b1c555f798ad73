package coll

import (
	"sync"
	"time"

	"github.com/hetlink/hetlink/core/internal/fault"
	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/fifo"
)

const (
	reportEvery = 20 * time.Millisecond // so that a call sends nothing itself
	maxHeard    = 4096
)

// audit finds ranks that disagree on a gather, a scatter or an all-to-all. Those put no notice on the
// ring, because another rank may spell them out as sends and receives. Instead each call is numbered
// by its position, which keeps it from another call's bytes, and is reported to the previous rank, which names both calls.
//
// A rank knows only half its position from a send or a receive until its next collective on the ring,
// and none ever again once a graph can replay its calls. Its lock follows health's.
type audit struct {
	mu              sync.Mutex
	next            wire.Position
	unsure, replays bool

	made  [256]wire.Made // the latest
	count uint
	heard fifo.Queue[wire.Made] // the next rank's, from positions that this one has yet to reach

	unsent, sending []byte
	request         link.Request
	timer           *time.Timer
}

// number returns the signature that the next call puts on its chunks.
func (a *audit) number(s wire.Signature) wire.Signature {
	a.mu.Lock()
	defer a.mu.Unlock()
	switch {
	case a.replays:
		return s.Unnumbered()
	case a.unsure:
		return s.After(a.next)
	}
	return s.At(a.next)
}

func (a *audit) loseTrack(forGood bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.unsure, a.replays = true, a.replays || forGood
}

// enterCall takes a call that has not been refused.
func (c *Communicator) enterCall(s wire.Signature, onRing bool) {
	a := &c.audit
	a.mu.Lock()
	made, known := wire.Made{Position: a.next, Signature: s}, !a.unsure && !a.replays && c.size > 1
	if known {
		a.made[a.count%uint(len(a.made))] = made
		a.count++
	}
	if a.next++; onRing {
		a.next, a.unsure = (made.Position>>32+1)<<32, false
	} else if known && len(a.unsent) < wire.MaxCalls {
		if a.unsent = made.Append(a.unsent); len(a.unsent) == wire.MadeSize {
			a.timer.Reset(reportEvery)
		}
	}
	c.compareCalls()
}

// reportCalls runs on the timer, and before the goodbye.
func (c *Communicator) reportCalls() {
	a := &c.audit
	a.mu.Lock()
	defer a.mu.Unlock()
	switch {
	case len(a.unsent) == 0:
	case len(a.sending) > 0 && !a.request.Done():
		a.timer.Reset(reportEvery)
	default:
		a.unsent, a.sending = a.sending[:0], a.unsent
		if c.from.channel.Send(&a.request, a.sending, wire.TagCalls) != nil { // whoever watches the channel says why
			a.sending = a.sending[:0]
		}
	}
}

// hearCalls takes the next rank's report.
func (c *Communicator) hearCalls(report []byte) {
	a := &c.audit
	a.mu.Lock()
	for ; len(report) >= wire.MadeSize && a.heard.Len() < maxHeard; report = report[wire.MadeSize:] {
		made, _ := wire.ParseMade(report) // it is long enough
		a.heard.Push(made)
	}
	c.compareCalls()
}

// compareCalls releases the audit's lock.
func (c *Communicator) compareCalls() {
	ours, theirs, differ := c.audit.firstDifference()
	if c.audit.mu.Unlock(); differ {
		_ = c.fail(c.disagreement(calledButCalled, c.next(), ours.String(), theirs.String()))
	}
}

func (a *audit) firstDifference() (ours, theirs wire.Signature, found bool) {
	for a.heard.Len() > 0 && int64(a.heard.At(0).Position-a.next) < 0 {
		heard := a.heard.Pop()
		for back := uint(1); back <= min(a.count, uint(len(a.made))); back++ {
			made := a.made[(a.count-back)%uint(len(a.made))]
			if made.Position == heard.Position && !made.Signature.IsSameCall(heard.Signature) {
				return made.Signature, heard.Signature, true
			}
			if int64(made.Position-heard.Position) <= 0 {
				break
			}
		}
	}
	return 0, 0, false
}

const calledButCalled = "%s called %s, but %s called %s"

func (c *Communicator) disagreement(format string, peer int, ours, theirs string) error {
	return fault.Usage.Errorf("the ranks made different calls: "+format, c.name(c.rank), ours, c.name(peer), theirs)
}

// failOnMismatch is for a caller that holds health's mu. Calls from different positions are not
// the ones that first differed, so it gives that up while the audit has a moment to name those.
func (c *Communicator) failOnMismatch(peer int, ours, theirs wire.Signature) error {
	format := calledButCalled
	switch {
	case ours.IsTransfer() && theirs.IsTransfer():
		format = "%s receives a %s, but %s sends a %s"
	case ours.IsTransfer():
		format = "%s receives a %s, but its sender, %s, called %s"
	case ours.IsOutOfStep(theirs):
		format = "%s called %s, and %s called %s, but they disagree on an earlier gather, scatter or all-to-all"
		c.mu.Unlock()
		select {
		case <-c.alive.Done():
		case <-time.After(lossGrace):
		}
		if c.mu.Lock(); c.lost != nil { // which is how another rank's finding comes
			return c.failLocked(c.lost)
		}
	}
	return c.failLocked(c.disagreement(format, peer, ours.OfChunk(), theirs.OfChunk()))
}
