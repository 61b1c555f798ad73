package link

import (
	"context"
	"net/netip"
	"sync"

	"github.com/hetlink/hetlink/core/internal/handshake"
	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// Listener takes the channels that holders of its address open. It is only a
// secret: all listeners share the node's sockets.
type Listener struct {
	node    *Node
	secret  wire.Key
	arrived lane.Bell
	wake    func(*Listener) // of a lazy one
	unbind  func()          // of one with a socket

	mu            sync.Mutex
	backlog       []*Channel
	closed, woken bool
	trouble       error // for the next Accept
}

// Listen returns a listener with a new secret.
func (n *Node) Listen() *Listener { return n.ListenLazily(nil) }

// ListenLazily is Listen for an address that nobody may ever dial. Wake is called when the first peer does, with
// a link locked. Such a listener's Accept also fails once for each peer that is turned away for want of a descriptor.
func (n *Node) ListenLazily(wake func(*Listener)) *Listener {
	n.host.Relisten()
	return n.register(&Listener{secret: handshake.Random(), wake: wake})
}

// ListenAt returns a listener on a socket of its own, for peers that know only where that is and the secret.
func (n *Node) ListenAt(at netip.AddrPort, secret wire.Key) (*Listener, error) {
	serve, unbind, err := n.host.Bind(at)
	if err != nil {
		return nil, err
	}
	defer serve()
	return n.register(&Listener{secret: secret, unbind: unbind}), nil
}

func (n *Node) register(ls *Listener) *Listener {
	ls.node, ls.arrived = n, lane.NewBell()
	n.mu.Lock()
	defer n.mu.Unlock()
	n.listeners[ls.secret.ID()] = ls
	return ls
}

func (n *presence) listener(keyID uint64) *Listener {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.listeners[keyID]
}

// Address returns what a peer needs to dial this listener.
func (ls *Listener) Address() wire.Address {
	a := ls.node.host.Address()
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
	ls.announce()
	return true
}

// Starved implements handshake.Owner.
func (n *presence) Starved(keyID uint64, cause error) {
	if ls := n.listener(keyID); ls != nil && ls.wake != nil {
		ls.mu.Lock()
		defer ls.mu.Unlock()
		ls.trouble = cause
		ls.announce()
	}
}

// announce is for a caller that holds mu.
func (ls *Listener) announce() {
	if ls.arrived.Ring(); ls.wake != nil && !ls.woken {
		ls.woken = true
		ls.wake(ls)
	}
}

// Accept waits for the next channel. One that is there is returned even if ctx has ended.
func (ls *Listener) Accept(ctx context.Context) (*Channel, error) {
	for {
		if c, err := ls.take(); c != nil || err != nil {
			ls.arrived.Ring() // for any other caller
			return c, err
		}
		select {
		case <-ls.arrived:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		case <-ls.node.host.Context.Done():
			return nil, handshake.ErrShutDown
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
	} else {
		err, ls.trouble = ls.trouble, nil
	}
	return c, err
}

// Close refuses further channels and those that were not yet accepted.
func (ls *Listener) Close() { ls.CloseWith(ErrNotListening) }

// CloseWith is Close with a reason for those.
func (ls *Listener) CloseWith(reason error) {
	if ls.unbind != nil {
		ls.unbind()
	}
	ls.node.mu.Lock()
	if ls.node.listeners[ls.secret.ID()] == ls { // and not a later one at the same port
		delete(ls.node.listeners, ls.secret.ID())
	}
	ls.node.mu.Unlock()

	ls.mu.Lock()
	backlog := ls.backlog
	ls.backlog, ls.closed = nil, true
	ls.mu.Unlock()
	ls.arrived.Ring()
	for _, c := range backlog {
		c.Abort(reason)
	}
}
