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
func (b *backlog) enter(ctx context.Context) (context.Context, *pending) {
	for wait := b.makeRoom(); wait > 0 && ctx.Err() == nil; wait = b.makeRoom() {
		select {
		case <-b.left:
		case <-time.After(wait):
		case <-ctx.Done():
		}
	}
	p := &pending{backlog: b, since: time.Now()}
	ctx, p.evict = context.WithCancelCause(ctx)
	b.mu.Lock()
	defer b.mu.Unlock()
	p.place = b.strangers.PushBack(p)
	return ctx, p
}

// expect gives a handshake whose hello shows a key the longer grace, unless it repeats another's.
func (p *pending) expect(nonce [16]byte) {
	b := p.backlog
	b.mu.Lock()
	defer b.mu.Unlock()
	for other := b.expected.Front(); other != nil; other = other.Next() {
		if other.Value.(*pending).nonce == nonce {
			return
		}
	}
	b.strangers.Remove(p.place)
	p.place, p.nonce = b.expected.PushBack(p), nonce
}

func (p *pending) leave() {
	b := p.backlog
	b.mu.Lock()
	defer b.mu.Unlock()
	b.strangers.Remove(p.place)
	b.expected.Remove(p.place)
	b.left.Ring()
}

// makeRoom evicts a handshake of a full backlog, or returns how long its grace still lasts.
func (b *backlog) makeRoom() time.Duration {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.strangers.Len()+b.expected.Len() < b.room {
		return 0
	}
	queue, allowed := &b.strangers, strangersGrace
	if queue.Len() == 0 {
		queue, allowed = &b.expected, grace
	}
	oldest := queue.Front().Value.(*pending)
	wait := allowed - time.Since(oldest.since)
	if wait <= 0 {
		queue.Remove(oldest.place)
		oldest.evict(errEvicted)
	}
	return wait
}
