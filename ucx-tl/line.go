package ucxtl

import (
	"runtime"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/hetlink/hetlink/core/endpoint"
)

// line is an endpoint, and the step that handles its requests when they end. No
// step blocks, and each runs under the interface's lock.
type line struct {
	end       *endpoint.Endpoint
	step      func()
	readyList *readyList
	stirred   atomic.Bool

	payloads int // long messages on their way
	idle     int // polls since it was last used
	hot      bool
}

// stir has the line's step run soon. Anybody may call it, with any lock.
func (l *line) stir() {
	if !l.stirred.Swap(true) {
		l.readyList.add(l)
	}
}

// readyList is the lines whose steps are due, so that progress costs the same with any number of peers.
type readyList struct {
	call func() // tells whoever runs it
	due  atomic.Bool

	mu           sync.Mutex
	lines, spare []*line
}

func (a *readyList) add(l *line) {
	a.mu.Lock()
	a.lines = append(a.lines, l)
	a.due.Store(true)
	a.mu.Unlock()
	a.call()
}

func (a *readyList) run() {
	if !a.due.Load() {
		return
	}
	a.mu.Lock()
	lines := a.lines
	a.lines, a.spare = a.spare[:0], lines
	a.due.Store(false)
	a.mu.Unlock()
	for i, l := range lines {
		lines[i] = nil
		l.stirred.Store(false)
		l.step()
	}
}

// request is a send or a receive on a line.
type request struct {
	endpoint.Message
	ended   atomic.Bool
	quiet   atomic.Bool // its end needs no step
	refused error
	markers *line // is stirred too, by any but an active message
}

// post starts it. A request keeps to one line.
func (p *request) post(l *line, start func(*endpoint.Message) error) {
	if p.OnDone == nil {
		p.OnDone = func(*endpoint.Message) { p.end(l) }
	}
	p.ended.Store(false)
	if p.refused = start(&p.Message); p.refused != nil {
		p.end(l)
	}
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
	p.Eager = true
	p.quiet.Store(true)
	if p.post(l, func(r *endpoint.Message) error { return l.end.Messages().Send(r, bytes, tag) }); !p.ended.Load() {
		p.quiet.Store(false)
	}
	return p.over()
}

func (p *request) receive(l *line, bytes []byte) {
	p.post(l, func(r *endpoint.Message) error { return l.end.Messages().Receive(r, bytes) })
}

// over reports whether the request has ended and may be used again.
func (p *request) over() bool {
	if !p.ended.Load() {
		return false
	}
	for p.refused == nil && !p.Done() { // the link is just leaving its callback
		runtime.Gosched()
	}
	return true
}

func (p *request) err() error {
	if p.refused != nil {
		return p.refused
	}
	return p.Err()
}

const (
	maxHot    = 8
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
