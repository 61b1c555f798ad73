package link

import (
	"errors"
	"time"

	"github.com/hetlink/hetlink/internal/logging"
)

// How a path is found to be dead long before the time-out. It is the peer's
// kernel that must answer, so a slow or stopped process raises no alarm.

// stallChecks in a row without an answer end a connection. At the default time-out that is a second.
const stallChecks = 5

var errStalled = errors.New("its host stopped answering")

// checkEvery follows a short time-out, down to where TCP still has time to send a packet again.
func (lv *liveness) checkEvery() time.Duration {
	return min(max(lv.beat, 60*time.Millisecond), 200*time.Millisecond)
}

// expectAnswer has the connections checked until their bytes are delivered. The caller holds mu.
func (lv *liveness) expectAnswer() {
	if lv.wrote = true; !lv.checking && !lv.link.info.Local {
		lv.checking = true
		lv.checker.Reset(lv.checkEvery())
	}
}

func (lv *liveness) check() {
	l := lv.link
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.ctx.Err() != nil {
		return
	}
	lv.checking, lv.wrote = lv.wrote, false
	for _, s := range l.conns.live {
		lv.checking = s.check() || lv.checking
	}
	for _, s := range l.conns.live {
		if s.unanswered >= stallChecks && !s.dead.Load() {
			lv.abandon(s)
		}
	}
	if lv.checking {
		lv.checker.Reset(lv.checkEvery())
	}
	if l.dialer && l.reconnect.needy() != nil { // so an idle link dials nothing
		l.reconnect.short.Ring()
	}
}

// check reports whether the connection has bytes to deliver.
func (s *connection) check() bool {
	if s.remote == nil {
		return false
	}
	now := s.remote.Progress()
	s.still, s.unanswered = s.still+1, s.unanswered+1
	if now.Delivered != s.delivered {
		s.still = 0
	}
	if now.Delivered != s.delivered || !now.Awaiting {
		s.unanswered = 0
	}
	s.delivered = now.Delivered
	return now.Pending
}

// abandon ends a stalled connection, and those on its path that show no life: each would take as long to find out.
func (lv *liveness) abandon(stalled *connection) {
	l := lv.link
	for _, s := range l.conns.live {
		if s.path == stalled.path && s.still >= stallChecks-1 {
			s.lose(errStalled)
		}
	}
	if p := stalled.path; !p.stalled {
		p.stalled = true
		l.info.Traffic.Failovers.Add(1)
		// Not under the lock, since standard error may block.
		go logging.Log.Warn("a path stopped answering; going on with any others, and trying it again", "lane", l.info.Name, "address", stalled.origin)
	}
}
