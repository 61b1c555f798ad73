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
			signal(s.work)
		}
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
// If none comes, the reader that stands by sends them.
func (l *link) unlockForPoller() {
	if l.standingBy == 0 || l.urgent.len() == 0 {
		l.unlock()
		return
	}
	l.due.Store(true)
	l.mu.Unlock()
}

// standBy runs wait, during which the lead is left to a poller.
func (l *link) standBy(wait func()) {
	l.mu.Lock()
	l.standingBy++
	l.mu.Unlock()
	wait()
	l.mu.Lock()
	l.standingBy--
	l.unlock()
}

// rest gives the lead back to its goroutine.
func (l *link) rest() {
	if l.polled.Swap(false) {
		signal(l.handback)
	}
}
