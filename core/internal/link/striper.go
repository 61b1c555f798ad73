package link

import (
	"slices"
	"time"

	"github.com/hetlink/hetlink/internal/fifo"
)

// striper decides which connection takes the next chunk of a large message.
type striper struct {
	link     *link
	bulk     fifo.Queue[*Channel] // channels with a large message to cut, in turn
	bulky    []*connection        // the connections for large chunks
	carriers []*path              // and their paths
	turn     int                  // where the search for an idle connection starts
	assisted int                  // the connection that a poller last wrote to
	pace
}

// How paths share large chunks. Room in a socket is not enough: a slow
// interface beside a fast one would hold up every message by a chunk's time.

const (
	// gaugeMemory is about how much of a path's busy time its rate is taken from.
	gaugeMemory = 200 * time.Millisecond
	// retryRate is how long a path is left out for being slow, before it gets one chunk again.
	retryRate = 5 * time.Second
)

// gauge measures a path by the acknowledgements of its chunks.
type gauge struct {
	flight      float64 // bytes
	bytes, busy float64 // and seconds
	since       time.Time
	lead        float64 // by how many bytes it has carried more than the carrier with the least
}

// A chunk crosses a rail in less time than its acknowledgement takes to be noticed, so a rail's rate says little. The one with the least
// in flight takes the next chunk, which passes over a slow or congested one. Its lead counts for a few chunks, so equal rails get equal shares.
const heaviestLead, longestLead = 4 * chunkSize, 64 * chunkSize

func (g *gauge) burden() float64 { return g.flight + min(g.lead, heaviestLead) }

func (st *striper) depart(on *path, bytes uint32) {
	on.depart(bytes, time.Now())
	on.lead += float64(bytes)
	least := on.lead
	for _, p := range st.carriers {
		least = min(least, p.lead)
	}
	for _, p := range st.carriers {
		p.lead = min(p.lead-least, longestLead)
	}
}

func (g *gauge) rate() float64 { return g.bytes / max(g.busy, 1e-9) }

func (g *gauge) isStale(now time.Time) bool { return g.flight == 0 && now.Sub(g.since) > retryRate }

func (g *gauge) depart(bytes uint32, now time.Time) {
	if g.isStale(now) {
		g.bytes, g.busy = g.bytes/16, g.busy/16
	}
	if g.flight == 0 {
		g.since = now
	}
	g.flight += float64(bytes)
}

func (g *gauge) arrive(bytes uint32, now time.Time) {
	keep := min(gaugeMemory.Seconds()/g.busy, 1)
	g.bytes, g.busy = keep*g.bytes+float64(bytes), keep*g.busy+now.Sub(g.since).Seconds()
	g.flight, g.since = g.flight-float64(bytes), now
}

// mayCut reports whether a connection should take the next chunk. The fastest path
// always does, and another if the rest would not be done without it sooner.
func (s *connection) mayCut() bool {
	l, p := s.link, s.path
	switch {
	case len(l.striper.carriers) < 2:
		return true
	case p.isRail():
		return !slices.ContainsFunc(l.striper.bulky, func(other *connection) bool {
			return !other.full && !other.dead.Load() && other.path.burden() < p.burden()
		})
	case p.isStale(time.Now()):
		return true
	}
	var flight, rate, fastest float64
	for _, other := range l.striper.carriers {
		if other != p {
			flight, rate, fastest = flight+other.flight, rate+other.rate(), max(fastest, other.rate())
		}
	}
	if p.bytes == 0 { // its first chunk measures it
		return p.flight == 0
	}
	return p.rate() >= fastest || l.striper.hasWaiting((p.flight+chunkSize)/p.rate()*rate-flight)
}

// stepAside leaves the chunks to other rails, which may have been waiting for this connection to take its share.
func (s *connection) stepAside() {
	if l := s.link; s.rail != nil {
		l.mu.Lock()
		defer l.mu.Unlock()
		if s.full = true; l.striper.bulk.Len() > 0 {
			l.striper.wakeBulk()
		}
	}
}

// hasWaiting reports whether so many bytes of large messages could be sent now.
func (st *striper) hasWaiting(bytes float64) bool {
	for i := 0; i < st.bulk.Len() && bytes > 0; i++ {
		c := st.bulk.At(i)
		for k := c.cutting; k < c.sends.Len() && c.sends.At(k).seq < c.credit && bytes > 0; k++ {
			bytes -= float64(c.sends.At(k).size - c.sends.At(k).claimed)
		}
	}
	return bytes <= 0
}

func (st *striper) wakeBulk() {
	connections := st.bulky
	for range connections {
		st.turn = (st.turn + 1) % len(connections)
		if s := connections[st.turn]; s.idle && s.mayCut() {
			s.idle = false
			s.work.Ring()
			return
		}
	}
}

// offerBulk finds the waiting chunks someone to write them. The caller holds mu.
func (st *striper) offerBulk() {
	l := st.link
	if l.poller.due.Store(true); len(l.poller.polledOthers()) > 0 && l.poller.polled.Load() {
		l.poller.expectPoll()
	} else {
		st.wakeBulk()
	}
}

// seizeBulk gives a free connection the next chunk, and returns it with writing held.
func (st *striper) seizeBulk() *connection {
	for i := 0; i < len(st.bulky) && st.bulk.Len() > 0; i++ {
		st.assisted = st.assisted%len(st.bulky) + 1
		s := st.bulky[st.assisted-1]
		if s == st.link.conns.primary.Load() || !s.mayCut() || !s.writing.TryLock() {
			continue
		}
		if s.out.empty() {
			if f := s.nextChunk(); f != nil {
				s.out.header = s.out.raw[:0]
				s.queueFrame(f)
				return s
			}
		}
		s.writing.Unlock()
	}
	return nil
}

// releaseBulk calls a writer to the chunks that were left for a poller.
func (st *striper) releaseBulk() {
	if (st.link.node.crowded || st.link.poller.places.Load()) && st.bulk.Len() > 0 {
		st.link.poller.polled.Store(false)
		st.wakeBulk()
	}
}
