package link

import (
	"context"
	"sync"

	"github.com/hetlink/hetlink/core/internal/fault"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// ErrNotListening means that the process is there but the listener is not.
var ErrNotListening = fault.Usage.Errorf("nobody listens at this address any more")

// Listener takes the channels that holders of its address open. It is only a
// secret: all listeners share the node's sockets.
type Listener struct {
	node    *Node
	secret  wire.Key
	arrived chan struct{}

	mu      sync.Mutex
	backlog []*Channel
	closed  bool
}

// Listen returns a listener with a new secret.
func (n *Node) Listen() *Listener {
	ls := &Listener{node: n, secret: random(), arrived: make(chan struct{}, 1)}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.listeners[ls.secret.ID()] = ls
	return ls
}

func (n *Node) listener(keyID uint64) *Listener {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.listeners[keyID]
}

// Address returns what a peer needs to dial this listener.
func (ls *Listener) Address() wire.Address {
	a := ls.node.self
	a.Secret, a.NICs = ls.secret, ls.node.nics
	return a
}

func (ls *Listener) offer(c *Channel) bool {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if ls.closed || len(ls.backlog) >= wire.MaxRanks {
		return false
	}
	ls.backlog = append(ls.backlog, c)
	signal(ls.arrived)
	return true
}

// Accept waits for the next channel. One goroutine may call it at a time.
func (ls *Listener) Accept(ctx context.Context) (*Channel, error) {
	for {
		if c, err := ls.take(); c != nil || err != nil {
			return c, err
		}
		select {
		case <-ls.arrived:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		case <-ls.node.ctx.Done():
			return nil, errShutDown
		}
	}
}

// TryAccept returns the next channel, or nil if there is none yet.
func (ls *Listener) TryAccept() *Channel {
	c, _ := ls.take()
	return c
}

func (ls *Listener) take() (c *Channel, err error) {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if ls.closed {
		return nil, ErrNotListening
	}
	if len(ls.backlog) > 0 {
		c, ls.backlog = ls.backlog[0], ls.backlog[1:]
	}
	return c, nil
}

// Close refuses further channels and those that were not yet accepted.
func (ls *Listener) Close() {
	ls.node.mu.Lock()
	delete(ls.node.listeners, ls.secret.ID())
	ls.node.mu.Unlock()

	ls.mu.Lock()
	backlog := ls.backlog
	ls.backlog, ls.closed = nil, true
	ls.mu.Unlock()
	signal(ls.arrived)
	for _, c := range backlog {
		c.Abort(ErrNotListening)
	}
}
