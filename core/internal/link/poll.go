package link

// What a polling caller does for its link, on its own thread.

// poll sends what waits for a poller and reads the lead, which saves wake-ups.
func (l *link) poll() {
	if !l.polled.Load() {
		l.polled.Store(true)
	}
	if lead := l.lead.Load(); lead != nil && lead.reading.TryLock() {
		lead.read(1)
		lead.reading.Unlock()
	}
	if l.due.Load() {
		l.assist()
	}
}

// assist sends the frames that were held back, and one large chunk if a stream
// is free: its writer has been called, but takes longer to wake than this to write.
func (l *link) assist() {
	l.mu.Lock()
	s := l.seizeBulk()
	l.due.Store(s != nil && l.bulk.len() > 0)
	l.unlock()
	if s != nil {
		more, _ := s.write(false)
		if s.writing.Unlock(); more {
			s.handOver()
		}
	}
}

// handOver leaves the rest of a chunk to the writer, and later chunks to other streams.
func (s *stream) handOver() {
	l := s.link
	l.mu.Lock()
	defer l.mu.Unlock()
	s.idle = false
	signal(s.work)
	if l.bulk.len() > 0 {
		l.wakeBulk()
	}
}

// seizeBulk gives a free stream the next chunk, and returns it with writing held.
func (l *link) seizeBulk() *stream {
	for i := 1; i < len(l.live) && l.bulk.len() > 0; i++ {
		l.assisted = l.assisted%(len(l.live)-1) + 1
		s := l.live[l.assisted]
		if !s.writing.TryLock() {
			continue
		}
		if s.out.empty() {
			if f := l.nextChunk(); f != nil {
				s.out.head = s.out.raw[:0]
				s.queueFrame(f)
				return s
			}
		}
		s.writing.Unlock()
	}
	return nil
}

// unlockForPoller is unlock for frames that can go together with the next poll.
func (l *link) unlockForPoller() {
	if l.urgent.len() == 0 || !l.polled.Load() {
		l.unlock()
		return
	}
	l.due.Store(true)
	if !l.reminding {
		l.reminding = true
		l.reminder.Reset(pollerGrace)
	}
	l.mu.Unlock()
}

// remind sends what was held back for a poll that has not come.
func (l *link) remind() {
	l.mu.Lock()
	defer l.unlock()
	if l.reminding = false; l.urgent.len() > 0 {
		l.polled.Store(false) // so that the next frames do not wait too
	}
}

// rest gives the lead back to its goroutine.
func (l *link) rest() {
	if l.polled.Swap(false) {
		signal(l.handback)
	}
	l.flush()
}

// flush sends what was held back for a poll.
func (l *link) flush() {
	if l.due.Load() {
		l.mu.Lock()
		l.unlock()
	}
}
