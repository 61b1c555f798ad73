package handshake

import (
	"container/list"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/logging"
	"github.com/hetlink/hetlink/internal/sys"
)

// answer is the acceptor's half of the handshake. It gives a socket that passes to the owner.
func (h *Host) answer(ctx context.Context, ln lane.Dialable, socket *sys.Socket, p *pending) {
	ctx, cancel := h.Bounded(ctx, 0)
	defer cancel()
	var met Greeting
	var admit Admit
	err := socket.Within(ctx, func() (err error) {
		if met, admit, err = h.authenticate(ln, socket, p); err != nil {
			metrics.Refused.Add(1)
		}
		p.leave()
		return err
	})
	if err == nil {
		err = admit(ctx, socket, met)
	} else {
		socket.Close()
	}
	if err != nil {
		logging.Log.Debug("dropped a connection", "lane", ln.Info().Name, "cause", err)
	}
}

func (h *Host) authenticate(ln lane.Dialable, socket *sys.Socket, p *pending) (met Greeting, admit Admit, err error) {
	var hello wire.Hello
	transcript, err := readFull(socket, wire.HelloSize)
	if err == nil {
		hello, err = wire.ParseHello(transcript)
	}
	if err != nil {
		return met, nil, err
	}
	key, admit := h.owner.Lookup(ln, hello)
	key = h.strengthen(key)
	verdict, mismatch := h.vet(hello, key, admit != nil)
	if mismatch != nil { // the dialer has proved nothing, so it may neither end the job nor fill its log
		h.disagreed.Do(func() { logging.Log.Warn("refused a peer", "peer", socket.PeerName(), "cause", mismatch) })
	}
	reply := wire.Reply{MinVersion: wire.Version, MaxVersion: wire.Version, Verdict: verdict, Features: h.features, TimeoutMillis: h.timeoutMillis(), Nonce: Random()}
	out := reply.Append(nil)
	if verdict != wire.Welcome {
		_, _ = socket.Write(out) // a courtesy
		return met, nil, fmt.Errorf("refused with verdict %d", verdict)
	}
	p.expect(hello.Nonce)
	met = Greeting{key, append(transcript, out...), millis(hello.TimeoutMillis), socket.PeerName(), hello.Features}
	if _, err = socket.Write(append(out, key.Prove(wire.LabelAcceptor, met.transcript)...)); err == nil {
		err = expectProof(socket, key.Prove(wire.LabelDialer, met.transcript))
	}
	return met, admit, err
}

// vet checks that a dialer has the same version and guards, and the key that it names.
// Its error is a mismatch that the user should hear of.
func (h *Host) vet(hello wire.Hello, key wire.Key, isKnown bool) (wire.Verdict, error) {
	switch guards := h.agree(hello.Features); {
	case hello.Node != h.ID && hello.Node != 0:
		return wire.WrongNode, nil
	case hello.MinVersion > wire.Version || hello.MaxVersion < wire.Version:
		return wire.WrongVersion, otherVersions(hello.MinVersion, hello.MaxVersion)
	case !isKnown:
		return wire.UnknownKey, nil
	case guards != nil:
		return wire.WrongGuards, guards
	case vouches(hello, key):
		return wire.Welcome, nil
	case h.keyFile == nil:
		return wire.UnknownKey, nil
	}
	return wire.WrongKey, errOtherKey
}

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
