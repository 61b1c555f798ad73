package link

import (
	"sync/atomic"
	"time"
)

// poller is what a polling caller does for its link, on its own thread. With cores to
// spare, goroutines move the large chunks beside it. On a crowded node they would
// have to take its core, so it moves those too.
type poller struct {
	link      *link
	polled    atomic.Bool                   // a caller is reading the primary itself
	due       atomic.Bool                   // and would find something to send
	places    atomic.Bool                   // see Channel.PollAll
	others    atomic.Pointer[[]*connection] // the connections that such a caller may read too
	reminder  *time.Timer                   // runs remind
	reminding bool
	assisted  bool // since the reminder was set
}

// poll sends what waits for a poller and reads the primary, which saves wake-ups.
func (po *poller) poll() {
	if !po.polled.Load() {
		po.polled.Store(true)
	}
	if primary := po.link.conns.primary.Load(); primary != nil {
		primary.tryRead(1)
	}
	for _, s := range po.polledOthers() {
		if !s.polled.Load() {
			s.polled.Store(true)
		}
		s.tryRead(batch)
	}
	if po.due.Load() {
		po.assist()
	}
}

// help reads large chunks beside their goroutines, which take longer to wake than a chunk to copy.
func (po *poller) help() {
	if others := po.others.Load(); others != nil && !po.movesAll() {
		for _, s := range *others {
			s.tryRead(batch)
		}
	}
}

func (po *poller) movesAll() bool {
	return po.link.node.crowded || (po.places.Load() && po.link.conns.isOnRail())
}

func (po *poller) polledOthers() []*connection {
	if others := po.others.Load(); others != nil && po.movesAll() {
		return *others
	}
	return nil
}

func (s *connection) tryRead(reads int) {
	if s.reading.TryLock() {
		for s.read(reads) && s.info.Hoards {
			reads = batch // nothing would wake its reader for the rest
		}
		s.reading.Unlock()
	}
}

// wasPolled reports whether a caller has read the connection since its reader last asked.
func (s *connection) wasPolled() bool {
	if s.link.conns.primary.Load() == s {
		return s.link.poller.polled.Swap(false)
	}
	return s.polled.Swap(false)
}

// assist sends the frames that were held back, and one large chunk if a connection
// is free: its writer has been called, but takes longer to wake than this to write.
func (po *poller) assist() {
	l := po.link
	l.mu.Lock()
	s := l.striper.seizeBulk()
	po.assisted = true
	po.due.Store(s != nil && l.striper.bulk.Len() > 0)
	l.unlock()
	if s != nil {
		more, _ := s.write(false)
		if s.writing.Unlock(); more {
			s.handOver()
		}
	}
}

// handOver leaves the rest of a chunk to the writer, and later chunks to other connections.
func (s *connection) handOver() {
	l := s.link
	l.mu.Lock()
	defer l.mu.Unlock()
	s.idle = false
	s.work.Ring()
	if l.striper.bulk.Len() > 0 {
		l.striper.wakeBulk()
	}
}

// unlockForPoller is unlock for frames that can go together with the next poll.
func (po *poller) unlockForPoller() {
	l := po.link
	if l.runThens(); l.frames.urgent.Len() == 0 || !po.polled.Load() {
		l.unlock()
		return
	}
	po.due.Store(true)
	po.expectPoll()
	l.mu.Unlock()
}

func (po *poller) expectPoll() {
	if !po.reminding {
		po.reminding, po.assisted = true, false
		po.reminder.Reset(pollerGrace)
	}
}

// remind sends what was held back for a poll that has not come.
func (po *poller) remind() {
	l := po.link
	l.mu.Lock()
	defer l.unlock()
	if po.reminding = false; l.frames.urgent.Len() > 0 {
		po.polled.Store(false) // so that the next frames do not wait too
	}
	if po.assisted && l.striper.bulk.Len() > 0 { // a writer would take the core of a poller that is still at work
		po.expectPoll()
	} else {
		l.striper.releaseBulk()
	}
}

// rest gives the connections back to their goroutines.
func (po *poller) rest() {
	if primary := po.link.conns.primary.Load(); po.polled.Swap(false) && primary != nil {
		primary.handback.Ring()
	}
	for _, s := range po.polledOthers() {
		if s.polled.Swap(false) {
			s.handback.Ring()
		}
	}
	po.flush()
}

// flush sends what was held back for a poll.
func (po *poller) flush() {
	l := po.link
	if po.due.Load() {
		l.mu.Lock()
		l.striper.releaseBulk()
		l.unlock()
	}
}
