package rdma

import (
	"errors"
	"sync"
	"time"

	"github.com/hetlink/hetlink/core/internal/spin"
	"github.com/hetlink/hetlink/core/internal/verbs"
)

const (
	bounceSize = 256 << 10 // and one byte more, which a flush reads into
	// loopWithin is longer than the NIC's own retries take.
	loopWithin = 5 * time.Second
)

var errLoop = errors.New("the NIC does not answer itself")

// loopback is a queue pair that is connected to itself, so that the NIC copies
// between the host and a GPU. A driver's copy can wait for ever behind a
// kernel that waits for that very copy; the NIC's cannot.
type loopback struct {
	mu     sync.Mutex
	domain *verbs.Domain
	bounce pinned
	pair   *verbs.Pair
	failed time.Time
}

// home returns the loopback's domain, which no peer has a queue pair in.
func (n *nic) home() (verbs.Domain, error) {
	loop := &n.loop
	loop.mu.Lock()
	defer loop.mu.Unlock()
	if loop.domain == nil {
		d, err := n.NewDomain()
		if err != nil {
			return d, err
		}
		if loop.bounce, err = newPinned(d, bounceSize+1); err != nil {
			d.Close()
			return d, err
		}
		loop.domain = &d
	}
	return *loop.domain, nil
}

func (l *Lane) connectLoop(n *nic) error {
	up, err := l.up(n.ports)
	if err != nil {
		return err
	}
	state, err := l.state(up[0])
	if err == nil {
		n.loop.pair, err = n.loop.domain.NewPair(up[0].number, l.PKey, verbs.RemoteWrite|verbs.RemoteRead, nil)
	}
	if err != nil {
		return explain(err)
	}
	route := l.toItself(state, state.GIDs[0])
	route.Pair = n.loop.pair.Number
	route.Timeout, route.Retries = min(route.Timeout, 15), 6 // about a second, since a thread waits; Soft-RoCE takes 7 for endless
	return n.loop.pair.Connect(route)
}

// loop writes from to a GPU, or reads into to. The
// key is of the NIC's home. It ends with a read, which no write can overtake on PCIe.
func (l *Lane) loop(n *nic, address uint64, key uint32, to, from []byte) (err error) {
	loop := &n.loop
	loop.mu.Lock()
	defer loop.mu.Unlock()
	defer func() {
		if loop.failed = (time.Time{}); err != nil {
			loop.failed = time.Now()
			loop.disconnect()
		}
	}()
	if loop.pair == nil {
		if err := l.connectLoop(n); err != nil {
			return err
		}
	}
	last := verbs.Work{Opcode: verbs.Read, Signaled: true, Span: loop.bounce.span(bounceSize, 1), Address: address, Key: key}
	if len(from) > 0 {
		loop.pair.Post(verbs.Work{Opcode: verbs.Write, Span: loop.bounce.span(0, copy(loop.bounce.Bytes, from)), Address: address, Key: key})
	} else if len(to) > 0 {
		last.Span = loop.bounce.span(0, len(to))
	}
	loop.pair.Post(last)
	var backoff spin.Backoff
	defer backoff.Reset()
	for late := false; !late; backoff.Pause() {
		late = backoff.Waited() > loopWithin // before the step, so a process that was stopped blames nobody
		done, _, err := loop.pair.Step(false)
		if err != nil {
			return err
		}
		if len(done) > 0 {
			if err = done[0].Err(); err == nil {
				copy(to, loop.bounce.Bytes)
			}
			return err
		}
	}
	return errLoop
}

// resting reports whether the loopback failed so lately that another way should be taken.
func (loop *loopback) resting() bool {
	loop.mu.Lock()
	defer loop.mu.Unlock()
	return !loop.failed.IsZero() && time.Since(loop.failed) < loopWithin
}

func (loop *loopback) disconnect() {
	if loop.pair != nil {
		loop.pair.Close()
		loop.pair = nil
	}
}

func (loop *loopback) close() {
	if loop.disconnect(); loop.domain != nil {
		loop.bounce.close()
		loop.domain.Close()
	}
}
