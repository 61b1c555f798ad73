package link

import (
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/hetlink/hetlink/internal/logging"
)

// beatsPerTimeout heartbeats must go missing before a peer counts as lost.
const beatsPerTimeout = 16

// liveness decides whether the peer is lost. This file has the heartbeat and the checks
// of a path, and orphan.go what follows the last connection's end.
type liveness struct {
	link     *link
	beat     time.Duration
	heard    bool        // on a connection that has stopped since the last heartbeat
	checker  *time.Timer // runs check
	checking bool
	wrote    bool       // since the last check
	hungUp   time.Time  // when the peer last closed a connection
	origin   netip.Addr // the peer's end of the connection that best shows where it is
	orphan   *orphan    // while there is no connection
}

// watch beats the heart until the link ends, and then takes it apart. Silence
// is counted in beats, so a process that was itself stopped accuses nobody.
func (lv *liveness) watch() {
	l := lv.link
	ticker := time.NewTicker(lv.beat)
	defer ticker.Stop()
	for silence := time.Duration(0); ; {
		select {
		case <-l.ctx.Done():
			l.dismantle()
			return
		case <-ticker.C:
		}
		if silence += lv.beat; lv.heartbeat(silence) {
			silence = 0
		}
		if silence > l.node.host.Timeout+lv.beat { // an outage may begin a beat after the last word, and its end take a beat to notice
			l.lost(lv.silence())
		}
	}
}

func (lv *liveness) silence() error {
	l := lv.link
	l.mu.Lock()
	defer l.mu.Unlock()
	err := fmt.Errorf("silent for %v (HETLINK_TIMEOUT)", l.node.host.Timeout)
	if o := lv.orphan; o != nil && o.trouble != nil {
		return fmt.Errorf("%w; reconnecting: %s", err, o.trouble.Error())
	}
	return err
}

func (lv *liveness) beatAll() {
	for _, s := range lv.link.conns.live {
		s.owesBeat = true
		s.work.Ring()
	}
}

// heartbeat sends one on every connection, and reports whether anything has come
// since the last. A connection that alone is silent for half the time-out has lost
// its path. If all are, the peer may be stopped, but new ones are tried anyway:
// it may still hear this side, and so see no fault.
func (lv *liveness) heartbeat(silence time.Duration) (heard bool) {
	l := lv.link
	l.mu.Lock()
	defer l.mu.Unlock()
	lv.beatAll()
	half := l.node.host.Timeout / 2
	heard, lv.heard = lv.heard, false
	for _, s := range l.conns.live {
		if s.silence += lv.beat; s.heard.Swap(false) {
			s.silence, heard = 0, true
		}
	}
	afresh := !heard && !l.info.Local && silence >= half && silence < half+lv.beat
	for _, s := range l.conns.live {
		if !heard {
			s.silence = 0 // its connections will wake one by one
			lv.expectAnswer()
		}
		if afresh || s.silence >= half {
			s.lose(errSilent)
		}
	}
	return heard
}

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
