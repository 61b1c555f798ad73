package link

import (
	"container/list"
	"context"
	"errors"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// grace is how long a guest keeps its place, since a large job's ranks all come at once.
const grace = 2 * time.Second

var errEvicted = errors.New("it proved nothing while others waited")

// lobby bounds the connections of one listening socket that have proved nothing yet.
type lobby struct {
	room int
	left chan struct{}

	mu     sync.Mutex
	guests list.List // oldest first
}

type guest struct {
	since time.Time
	evict context.CancelCauseFunc
}

// lobbyRoom leaves most descriptors to the host.
func lobbyRoom() int {
	limit := unix.Rlimit{Cur: 1024}
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) // fails only for bad arguments
	return int(min(max(limit.Cur/8, 1), 1024))
}

// enter waits for a place. The context ends if the guest loses it, which it
// cannot once it has left. One goroutine may call it at a time.
func (y *lobby) enter(ctx context.Context) (_ context.Context, evict context.CancelCauseFunc, leave func()) {
	for wait := y.makeRoom(); wait > 0 && ctx.Err() == nil; wait = y.makeRoom() {
		select {
		case <-y.left:
		case <-time.After(wait):
		case <-ctx.Done():
		}
	}
	ctx, evict = context.WithCancelCause(ctx)
	y.mu.Lock()
	defer y.mu.Unlock()
	place := y.guests.PushBack(guest{time.Now(), evict})
	return ctx, evict, func() {
		y.mu.Lock()
		defer y.mu.Unlock()
		y.guests.Remove(place)
		signal(y.left)
	}
}

// makeRoom evicts the oldest guest of a full lobby, or returns how long its grace still lasts.
func (y *lobby) makeRoom() time.Duration {
	y.mu.Lock()
	defer y.mu.Unlock()
	if y.guests.Len() < y.room {
		return 0
	}
	oldest := y.guests.Front().Value.(guest)
	wait := grace - time.Since(oldest.since)
	if wait <= 0 {
		y.guests.Remove(y.guests.Front())
		oldest.evict(errEvicted)
	}
	return wait
}
