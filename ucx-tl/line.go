package ucxtl

import (
	"runtime"
	"slices"
	"sync/atomic"

	"github.com/hetlink/hetlink/core/endpoint"
)

// line is an endpoint, and the step that handles its requests when they end. No
// step blocks, and each runs under the interface's lock.
type line struct {
	end        *endpoint.Endpoint
	step       func()
	readyList  *readyList
	stirred    atomic.Bool
	connection *connection // if it is one's

	payloads int // long messages on their way
	idle     int // polls since it was last used
	hot      bool
}

// stir has the line's step run soon. Anybody may call it, with any lock.
func (l *line) stir() {
	if !l.stirred.Swap(true) {
		l.readyList.Add(l)
		l.readyList.call()
	}
}

func (l *line) stopPolling() {
	if l.connection != nil {
		l.connection.closeShortcut()
	}
}

// readyList is the lines whose steps are due, so that progress costs the same with any number of peers.
type readyList struct {
	endpoint.Inbox[*line]
	call func() // tells whoever runs it
}

func (a *readyList) run() {
	a.Drain(func(l *line) {
		l.stirred.Store(false)
		l.step()
	})
}

// request is a send or a receive on a line.
type request struct {
	endpoint.Slot
	ended   atomic.Bool
	quiet   atomic.Bool // its end needs no step
	markers *line       // is stirred too, by any but an active message
}

// begin comes before each post. A request keeps to one line.
func (p *request) begin(l *line) {
	if p.OnDone == nil {
		p.OnDone = func(*endpoint.Message) { p.end(l) }
	}
	p.ended.Store(false)
}

func (p *request) end(l *line) {
	marks := p.markers != nil && p.Tag() < tagMessage
	if p.ended.Store(true); !p.quiet.Load() {
		l.stir()
	}
	if marks {
		p.markers.stir()
	}
}

// send spares the line a step if the request ends at once, and reports whether it did.
func (p *request) send(l *line, bytes []byte, tag uint64) bool {
	p.quiet.Store(true)
	if p.begin(l); !p.Send(l.end.Messages(), bytes, tag, true, nil) {
		p.end(l)
	} else if !p.ended.Load() {
		p.quiet.Store(false)
	}
	return p.over()
}

func (p *request) receive(l *line, bytes []byte) {
	if p.begin(l); !p.Receive(l.end.Messages(), bytes, nil) {
		p.end(l)
	}
}

// over reports whether the request has ended and may be used again.
func (p *request) over() bool {
	if !p.ended.Load() {
		return false
	}
	for !p.Done() { // the link is just leaving its callback
		runtime.Gosched()
	}
	return true
}

const (
	yieldsAt  = 64   // idle polls, after which a line gives its place to another
	coolsDown = 4096 // and after which it is left anyway
)

// hotLines are those that the worker's thread reads itself, which saves a wake-up for
// each message and costs a system call for each poll. The links' own threads read the rest.
type hotLines []*line

func (h *hotLines) touch(l *line) {
	if l.idle = 0; l.hot || l.end.Messages() == nil {
		return
	}
	if len(*h) == maxHot {
		coldest := slices.MaxFunc(*h, func(a, b *line) int { return a.idle - b.idle })
		if coldest.idle < yieldsAt {
			return
		}
		h.drop(coldest)
	}
	l.hot, *h = true, append(*h, l)
}

func (h *hotLines) drop(l *line) {
	if l.hot {
		l.hot, *h = false, slices.DeleteFunc(*h, func(other *line) bool { return other == l })
		l.stopPolling()
		l.end.Messages().Rest()
	}
}

func (h *hotLines) poll() {
	var cold *line
	for _, l := range *h {
		if l.end.Messages().Poll(); l.payloads == 0 {
			l.idle++
		}
		if l.idle > coolsDown && (cold == nil || l.idle > cold.idle) {
			cold = l
		}
	}
	if cold != nil && len(*h) > 1 {
		h.drop(cold)
	}
}

func (h *hotLines) rest() {
	for _, l := range *h {
		l.end.Messages().Rest()
	}
}
