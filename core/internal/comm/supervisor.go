package comm

import (
	"github.com/hetlink/hetlink/core/internal/connector"
	"github.com/hetlink/hetlink/core/internal/exec"
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/sched"
	"github.com/hetlink/hetlink/core/internal/spin"
)

// supervisor stands between a communicator and the threads that run its launches. It is an exec.Supervisor and a connector.Client.
type supervisor struct {
	*exec.Executor
	health  *health
	audit   *audit
	journal *journal
	seat    *connector.Seat // nil on the host
	done    uint64          // the last serial that NoticeEnds has seen
}

func (s *supervisor) Admit(step *sched.Step) error { return s.health.admit(step) }

func (s *supervisor) Fail(err error) error { return s.health.failOwn(err) }

func (s *supervisor) HasFailed(backoff *spin.Backoff) bool {
	return s.health.troubleAfter(backoff) != nil || s.health.status.Aborted()
}

func (s *supervisor) Launching() {
	if s.seat != nil {
		s.seat.Wake()
	}
}

func (s *supervisor) Launched(captured bool) {
	if captured {
		s.journal.captured.Store(true)
		s.audit.loseTrack(true)
	}
	s.audit.accept()
}

// NoticeEnds times a GPU's calls to their ends, and not to the next call or question.
func (s *supervisor) NoticeEnds() {
	if done := s.health.status.Done.Load(); done != s.done {
		s.done = done
		s.journal.oldest(done)
	}
}

// Check leaves a stall to another goroutine, since naming its cause may take a moment.
func (s *supervisor) Check() bool {
	h := s.health
	if h.peers.Alive.Err() != nil || h.status.Aborted() {
		return false
	}
	stall := h.status.Stall()
	if stall.With != nil {
		go h.failOn(stall)
	}
	return stall.With == nil
}

// pause is the proxy of a host rank, on the thread that runs its launch.
func (s *supervisor) pause(backoff *spin.Backoff) {
	h := s.health
	moved := h.connectors.Proxy.Step()
	if backoff == nil {
		return
	}
	if moved {
		backoff.Reset()
	}
	h.connectors.Proxy.Poll(backoff.Hot())
	if backoff.Pause(); backoff.Hot() {
		return
	}
	s.audit.accept()
	_ = h.diagnose() // a failure cuts the FIFOs
	// The ranks between us and a lost one may be idle, and never pass the failure on.
	if (h.status.IsDeadlocked() || (backoff.Waited() > lossGrace && h.needsEveryRank)) && h.poll() != nil {
		h.status.Signal(gpu.Abort)
	}
}
