package link

import (
	"container/list"
	"context"
	"errors"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// How long a guest keeps its place in a full lobby. A peer says hello at once,
// but may then be slow, since a large job's ranks all come together.
const (
	strangersGrace = 10 * time.Millisecond
	grace          = 2 * time.Second
)

var errEvicted = errors.New("it proved nothing while others waited")

// lobby bounds the connections of one listening socket that have proved nothing yet.
type lobby struct {
	room int
	left chan struct{}

	mu                  sync.Mutex
	strangers, expected list.List // oldest first
}

type guest struct {
	lobby *lobby
	since time.Time
	evict context.CancelCauseFunc
	place *list.Element
	nonce [16]byte
}

// lobbyRoom is for all of a node's sockets together, and leaves most descriptors to the host.
func lobbyRoom() int {
	limit := unix.Rlimit{Cur: 1024}
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) // fails only for bad arguments
	return int(min(max(limit.Cur/8, 1), 1024))
}

// enter waits for a place. The context ends if the guest loses it, which it
// cannot once it has left. One goroutine may call it at a time.
func (y *lobby) enter(ctx context.Context) (context.Context, *guest) {
	for wait := y.makeRoom(); wait > 0 && ctx.Err() == nil; wait = y.makeRoom() {
		select {
		case <-y.left:
		case <-time.After(wait):
		case <-ctx.Done():
		}
	}
	g := &guest{lobby: y, since: time.Now()}
	ctx, g.evict = context.WithCancelCause(ctx)
	y.mu.Lock()
	defer y.mu.Unlock()
	g.place = y.strangers.PushBack(g)
	return ctx, g
}

// expect gives a guest whose hello shows a key the longer grace, unless it repeats another's.
func (g *guest) expect(nonce [16]byte) {
	y := g.lobby
	y.mu.Lock()
	defer y.mu.Unlock()
	for other := y.expected.Front(); other != nil; other = other.Next() {
		if other.Value.(*guest).nonce == nonce {
			return
		}
	}
	y.strangers.Remove(g.place)
	g.place, g.nonce = y.expected.PushBack(g), nonce
}

func (g *guest) leave() {
	y := g.lobby
	y.mu.Lock()
	defer y.mu.Unlock()
	y.strangers.Remove(g.place)
	y.expected.Remove(g.place)
	signal(y.left)
}

// makeRoom evicts a guest of a full lobby, or returns how long its grace still lasts.
func (y *lobby) makeRoom() time.Duration {
	y.mu.Lock()
	defer y.mu.Unlock()
	if y.strangers.Len()+y.expected.Len() < y.room {
		return 0
	}
	guests, allowed := &y.strangers, strangersGrace
	if guests.Len() == 0 {
		guests, allowed = &y.expected, grace
	}
	oldest := guests.Front().Value.(*guest)
	wait := allowed - time.Since(oldest.since)
	if wait <= 0 {
		guests.Remove(oldest.place)
		oldest.evict(errEvicted)
	}
	return wait
}
