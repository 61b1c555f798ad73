package exec

import (
	"cmp"
	"sync"
	"sync/atomic"

	"github.com/hetlink/hetlink/core/internal/connector"
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/sched"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// Status is the memory through which the host and a rank's running launches talk. Only Signal and Account may follow Close.
type Status struct {
	gpu.Status
	connectors *connector.Set
	rank       int
	owes       atomic.Bool // some launch has left a notice to a later one

	mu        sync.Mutex
	closed    bool
	accounted [work.Vias][2]uint64 // bytes sent and received that are in the metrics
}

// NewStatus returns one with so many bytes of scratch room.
func NewStatus(device gpu.Device, rank int, connectors *connector.Set, scratch int) (*Status, error) {
	words, err := gpu.NewStatus(device, scratch)
	connectors.Proxy.Serve(words.Words)
	return &Status{Status: words, connectors: connectors, rank: rank}, err
}

// Signal sets bits of the control word.
func (s *Status) Signal(bits uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.closed {
		s.Control.Or(bits)
	}
}

// Aborted reports whether launches have been told to stop waiting.
func (s *Status) Aborted() bool { return s.Control.Load()&gpu.Abort != 0 }

// Stall is why a launch cannot go on.
type Stall struct {
	With         *connector.Connector // nil if there is no stall
	Starved      bool                 // the peer is gone
	Damaged      bool                 // one of its chunks is
	Misfit       bool                 // it has sent more or less than its span says
	Complaint    work.Complaint       // about this rank's own call. With none of these, the calls differ
	Ours, Theirs wire.Signature
}

// Stall takes no lock.
func (s *Status) Stall() Stall {
	prev := s.connectors.Prev
	differ := func(c *connector.Connector, ours, theirs *atomic.Uint64) Stall {
		return Stall{With: c, Ours: wire.Signature(ours.Load()), Theirs: wire.Signature(theirs.Load())}
	}
	switch misfit := s.Misfit.Load(); { // once, since a kernel may be setting it
	case s.Mismatched.Load() != 0:
		return differ(s.connectors.On(work.Way(s.Mismatched.Load()-1)), &s.Ours, &s.Theirs)
	case s.Damaged.Load() != 0:
		return Stall{With: s.connectors.On(work.Way(s.Damaged.Load() - 1)), Damaged: true}
	case int64(misfit) < 0:
		return Stall{With: prev, Complaint: work.Complaint(misfit)}
	case misfit != 0: // a copy has no connector
		return Stall{With: cmp.Or(s.connectors.On(work.Way(misfit-1)), &connector.Connector{Path: sched.Path{Peer: s.rank}}), Misfit: true}
	case s.IsDeadlocked():
		return differ(prev, &s.Awaited, &s.Instead)
	case s.Starved.Load() != 0:
		return Stall{With: s.connectors.On(work.Way(s.Starved.Load() - 1)), Starved: true}
	case s.owes.Load():
		if ours, theirs, found := s.Unsettled(prev.FIFO.FIFO); found {
			return Stall{With: prev, Ours: ours, Theirs: theirs}
		}
	}
	return Stall{}
}

// IsDeadlocked reports whether a receive waits for a rank that waits for this one in a collective.
func (s *Status) IsDeadlocked() bool { return s.needsUs(s.Instead.Load()) }

func (s *Status) needsUs(tag uint64) bool {
	return wire.Signature(tag).Needs(s.connectors.Prev.Peer, s.rank)
}

// Unanswered returns a collective of the previous rank's that waits for this one, or 0. No launch may be running.
func (s *Status) Unanswered() wire.Signature {
	in := s.connectors.Prev.FIFO
	for n := range in.Unconsumed {
		if tag := in.Tag(n); s.Owed[n%gpu.MaxOwed].Chunk.Load() != n+1 && s.needsUs(tag) {
			return wire.Signature(tag)
		}
	}
	return 0
}

// Account adds the bytes that went through shared FIFOs to the metrics, and those that a kernel has saved. The link counts those that it carries itself.
func (s *Status) Account() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return
	}
	for via, traffic := range map[uint8]*metrics.Traffic{work.Shared: metrics.SHM, work.OnGPU: metrics.IPC} {
		now := [2]uint64{s.Moved[via][0].Load(), s.Moved[via][1].Load()}
		traffic.Sent.Add(now[0] - s.accounted[via][0])
		traffic.Received.Add(now[1] - s.accounted[via][1])
		s.accounted[via] = now
	}
	for _, c := range s.connectors.All() {
		c.Account()
	}
}

// Close belongs inside gpu.Release.
func (s *Status) Close() {
	s.mu.Lock()
	s.closed = true
	s.mu.Unlock()
	s.Pinned.Close()
}
