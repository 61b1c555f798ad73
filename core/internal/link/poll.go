package link

// What a polling caller does for its link, on its own thread. With cores to
// spare, goroutines move the large chunks beside it. On a crowded node they would
// have to take its core, so it moves those too.

// poll sends what waits for a poller and reads the lead, which saves wake-ups.
func (l *link) poll() {
	if !l.polled.Load() {
		l.polled.Store(true)
	}
	if lead := l.lead.Load(); lead != nil {
		lead.tryRead(1)
	}
	for _, s := range l.polledOthers() {
		if !s.polled.Load() {
			s.polled.Store(true)
		}
		s.tryRead(batch)
	}
	if l.due.Load() {
		l.assist()
	}
}

// help reads large chunks beside their goroutines, which take longer to wake than a chunk to copy.
func (l *link) help() {
	if others := l.others.Load(); others != nil && !l.node.crowded {
		for _, s := range *others {
			s.tryRead(batch)
		}
	}
}

func (l *link) polledOthers() []*stream {
	if others := l.others.Load(); others != nil && l.node.crowded {
		return *others
	}
	return nil
}

func (s *stream) tryRead(reads int) {
	if s.reading.TryLock() {
		for s.read(reads) && s.info.Hoards {
			reads = batch // nothing would wake its reader for the rest
		}
		s.reading.Unlock()
	}
}

// wasPolled reports whether a caller has read the stream since its reader last asked.
func (s *stream) wasPolled() bool {
	if s.link.lead.Load() == s {
		return s.link.polled.Swap(false)
	}
	return s.polled.Swap(false)
}

// offerBulk finds the waiting chunks someone to write them. The caller holds mu.
func (l *link) offerBulk() {
	if l.due.Store(true); len(l.polledOthers()) > 0 && l.polled.Load() {
		l.expectPoll()
	} else {
		l.wakeBulk()
	}
}

// assist sends the frames that were held back, and one large chunk if a stream
// is free: its writer has been called, but takes longer to wake than this to write.
func (l *link) assist() {
	l.mu.Lock()
	s := l.seizeBulk()
	l.due.Store(s != nil && l.bulk.Len() > 0)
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
	if l.bulk.Len() > 0 {
		l.wakeBulk()
	}
}

// seizeBulk gives a free stream the next chunk, and returns it with writing held.
func (l *link) seizeBulk() *stream {
	for i := 0; i < len(l.bulky) && l.bulk.Len() > 0; i++ {
		l.assisted = l.assisted%len(l.bulky) + 1
		s := l.bulky[l.assisted-1]
		if s == l.lead.Load() || !s.mayCut() || !s.writing.TryLock() {
			continue
		}
		if s.out.empty() {
			if f := s.nextChunk(); f != nil {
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
	if l.urgent.Len() == 0 || !l.polled.Load() {
		l.unlock()
		return
	}
	l.due.Store(true)
	l.expectPoll()
	l.mu.Unlock()
}

func (l *link) expectPoll() {
	if !l.reminding {
		l.reminding = true
		l.reminder.Reset(pollerGrace)
	}
}

// remind sends what was held back for a poll that has not come.
func (l *link) remind() {
	l.mu.Lock()
	defer l.unlock()
	if l.reminding = false; l.urgent.Len() > 0 {
		l.polled.Store(false) // so that the next frames do not wait too
	}
	l.releaseBulk()
}

// releaseBulk calls a writer to the chunks that were left for a poller.
func (l *link) releaseBulk() {
	if l.node.crowded && l.bulk.Len() > 0 {
		l.polled.Store(false)
		l.wakeBulk()
	}
}

// rest gives the streams back to their goroutines.
func (l *link) rest() {
	if lead := l.lead.Load(); l.polled.Swap(false) && lead != nil {
		signal(lead.handback)
	}
	for _, s := range l.polledOthers() {
		if s.polled.Swap(false) {
			signal(s.handback)
		}
	}
	l.flush()
}

// flush sends what was held back for a poll.
func (l *link) flush() {
	if l.due.Load() {
		l.mu.Lock()
		l.releaseBulk()
		l.unlock()
	}
}
