package handshake

import (
	"container/list"
	"context"
	"errors"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/core/internal/lane"
)

// How long a handshake keeps its place in a full backlog. A peer says hello at once,
// but may then be slow, since a large job's ranks all come together.
const (
	strangersGrace = 10 * time.Millisecond
	grace          = 2 * time.Second
)

var errEvicted = errors.New("it proved nothing while others waited")

// backlog bounds the connections of one listening socket that have proved nothing yet.
type backlog struct {
	room int
	left lane.Bell

	mu                  sync.Mutex
	strangers, expected list.List // oldest first
}

type pending struct {
	backlog *backlog
	since   time.Time
	evict   context.CancelCauseFunc
	place   *list.Element
	nonce   [16]byte
}

// pendingRoom is for all of a node's sockets together, and leaves most descriptors to the host.
func pendingRoom() int {
	limit := unix.Rlimit{Cur: 1024}
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) // fails only for bad arguments
	return int(min(max(limit.Cur/8, 1), 1024))
}

// enter waits for a place. The context ends if the handshake loses it, which it
// cannot once it has left. One goroutine may call it at a time.
func (y *backlog) enter(ctx context.Context) (context.Context, *pending) {
	for wait := y.makeRoom(); wait > 0 && ctx.Err() == nil; wait = y.makeRoom() {
		select {
		case <-y.left:
		case <-time.After(wait):
		case <-ctx.Done():
		}
	}
	g := &pending{backlog: y, since: time.Now()}
	ctx, g.evict = context.WithCancelCause(ctx)
	y.mu.Lock()
	defer y.mu.Unlock()
	g.place = y.strangers.PushBack(g)
	return ctx, g
}

// expect gives a handshake whose hello shows a key the longer grace, unless it repeats another's.
func (g *pending) expect(nonce [16]byte) {
	y := g.backlog
	y.mu.Lock()
	defer y.mu.Unlock()
	for other := y.expected.Front(); other != nil; other = other.Next() {
		if other.Value.(*pending).nonce == nonce {
			return
		}
	}
	y.strangers.Remove(g.place)
	g.place, g.nonce = y.expected.PushBack(g), nonce
}

func (g *pending) leave() {
	y := g.backlog
	y.mu.Lock()
	defer y.mu.Unlock()
	y.strangers.Remove(g.place)
	y.expected.Remove(g.place)
	y.left.Ring()
}

// makeRoom evicts a handshake of a full backlog, or returns how long its grace still lasts.
func (y *backlog) makeRoom() time.Duration {
	y.mu.Lock()
	defer y.mu.Unlock()
	if y.strangers.Len()+y.expected.Len() < y.room {
		return 0
	}
	queue, allowed := &y.strangers, strangersGrace
	if queue.Len() == 0 {
		queue, allowed = &y.expected, grace
	}
	oldest := queue.Front().Value.(*pending)
	wait := allowed - time.Since(oldest.since)
	if wait <= 0 {
		queue.Remove(oldest.place)
		oldest.evict(errEvicted)
	}
	return wait
}
