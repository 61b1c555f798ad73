package comm

import (
	"sync"
	"sync/atomic"
	"time"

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
	health   *health
	proposed atomic.Uint64 // the signature of a collective that the queue may still refuse

	mu              sync.Mutex
	next            wire.Position
	unsure, replays bool
	empties         uint // calls with a count of 0 since the last on the ring
	spelledEmpty    bool // a transfer of no bytes may have stood for a further one

	made  [256]wire.Made // the latest
	count uint
	heard fifo.Queue[wire.Made] // the next rank's, from positions that this one has yet to reach

	unsent, sending []byte
	request         link.Request
	timer           *time.Timer
}

func newAudit(h *health) *audit {
	a := &audit{health: h}
	a.timer = time.AfterFunc(time.Hour, a.report)
	a.timer.Stop()
	return a
}

// propose numbers a collective on the ring. Accept follows once the queue can no longer refuse it, and withdraw at its end.
func (a *audit) propose(s wire.Signature) wire.Signature {
	a.proposed.Store(uint64(s))
	return a.number(s)
}

func (a *audit) accept() {
	if s := a.proposed.Load(); s != 0 {
		a.enter(wire.Signature(s), true)
	}
}

func (a *audit) withdraw() { a.proposed.Store(0) }

// enterPattern numbers a call that is made of transfers, and accepts it.
func (a *audit) enterPattern(s wire.Signature) wire.Signature {
	defer a.enter(s, false)
	return a.number(s)
}

// number returns the signature that the next call puts on its chunks.
func (a *audit) number(s wire.Signature) wire.Signature {
	a.mu.Lock()
	defer a.mu.Unlock()
	switch {
	case a.replays:
		return s.Unnumbered()
	case a.unsure:
		s = s.After(a.next)
	default:
		s = s.At(a.next)
	}
	if a.spelledEmpty {
		return s
	}
	return s.AfterEmpties(a.empties)
}

func (a *audit) loseCountOfEmpties() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.spelledEmpty = true
}

func (a *audit) loseTrack(forGood bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.unsure, a.replays = true, a.replays || forGood
}

// enter takes a call that has not been refused.
func (a *audit) enter(s wire.Signature, onRing bool) {
	a.mu.Lock()
	made, known := wire.Made{Position: a.next, Signature: s}, !a.unsure && !a.replays && a.health.topology.Size > 1
	if known {
		a.made[a.count%uint(len(a.made))] = made
		a.count++
	}
	if s.IsEmpty() {
		a.empties++
	}
	if a.next++; onRing {
		a.withdraw()
		a.next, a.unsure, a.empties, a.spelledEmpty = (made.Position>>32+1)<<32, false, 0, false
	} else if known && len(a.unsent) < wire.MaxCalls {
		if a.unsent = made.Append(a.unsent); len(a.unsent) == wire.MadeSize {
			a.timer.Reset(reportEvery)
		}
	}
	a.compare()
}

// latest returns the calls whose positions are known, oldest first. One that is only proposed may have sent a chunk already.
func (a *audit) latest() (calls []wire.Made) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for i := a.count - min(a.count, uint(len(a.made))); i < a.count; i++ {
		calls = append(calls, a.made[i%uint(len(a.made))])
	}
	if s := a.proposed.Load(); s != 0 && !a.unsure && !a.replays {
		calls = append(calls, wire.Made{Position: a.next, Signature: wire.Signature(s)})
	}
	return calls
}

// report runs on the timer, and before the goodbye.
func (a *audit) report() {
	a.mu.Lock()
	defer a.mu.Unlock()
	switch {
	case len(a.unsent) == 0:
	case len(a.sending) > 0 && !a.request.Done():
		a.timer.Reset(reportEvery)
	default:
		a.unsent, a.sending = a.sending[:0], a.unsent
		if a.health.connectors.Prev.Channel().Send(&a.request, a.sending, wire.TagCalls) != nil { // whoever watches the channel says why
			a.sending = a.sending[:0]
		}
	}
}

// hear takes the next rank's report.
func (a *audit) hear(calls []byte) {
	a.mu.Lock()
	for made := range wire.ParseCalls(calls) {
		if a.heard.Len() < maxHeard {
			a.heard.Push(made)
		}
	}
	a.compare()
}

// compare releases the audit's lock.
func (a *audit) compare() {
	ours, theirs, differ := a.checkHeard()
	if a.mu.Unlock(); differ {
		h, next := a.health, a.health.topology.Next()
		h.mu.Lock()
		defer h.mu.Unlock()
		_ = h.disagreeLocked(next, h.disagreement(calledButCalled, next, ours.String(), theirs.String()))
	}
}

func (a *audit) checkHeard() (ours, theirs wire.Signature, found bool) {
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
