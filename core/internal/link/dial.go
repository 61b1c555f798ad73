package link

import (
	"context"
	"errors"
	"net/netip"

	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/sys"
)

// target tells the dialer's links apart. A peer that names another of its
// interfaces first gets another link, and so do another traffic class and other RDMA ports.
type target struct {
	node        uint64
	first       netip.Addr
	port        uint16
	class       uint8
	own, theirs wire.NICs
}

// dialing is a link that exists or is being made.
type dialing struct {
	done chan struct{}
	link *link // guarded by the node's mu; nil if the attempt failed
}

// DialOptions adjust a dial.
type DialOptions struct {
	Class    uint8 // of the dialer's packets
	Siblings int   // further channels to open with the first
	// Ask, if set, is called once if the peer cannot be dialed. It may get the peer to dial instead.
	Ask func()
}

// Dial opens a channel to the listener at an address, on the link to that
// process if there is one.
func (n *Node) Dial(ctx context.Context, to wire.Address) (*Channel, error) {
	return n.DialWith(ctx, to, DialOptions{})
}

// DialWith is Dial with options.
func (n *Node) DialWith(ctx context.Context, to wire.Address, o DialOptions) (*Channel, error) {
	t := target{node: to.Node, port: to.Port, class: o.Class, own: n.nics, theirs: to.NICs}
	if len(to.IPs) > 0 {
		t.first = to.IPs[0]
	}
	ctx, cancel := n.host.Bounded(ctx, 2*n.host.Patience()) // to connect after the longest outage
	defer cancel()
	for {
		l, fresh, err := n.linkTo(ctx, to, t, o)
		if err != nil {
			return nil, err
		}
		l.reconnect.awaitRail(ctx)
		c, err := l.channels.open(ctx, to.Secret, o.Siblings)
		if err == nil || l.ctx.Err() == nil || (fresh && !errors.Is(err, errUnused) && !errors.Is(err, errGivenUp)) {
			return c, err
		}
		n.forget(l) // it ended as we came, or its first connection broke before the peer had it
	}
}

func (n *Node) linkTo(ctx context.Context, to wire.Address, t target, o DialOptions) (l *link, fresh bool, err error) {
	n.mu.Lock()
	for d := n.dialed[t]; d != nil; d = n.dialed[t] {
		l = d.link
		n.mu.Unlock()
		if l != nil {
			return l, false, nil
		}
		select {
		case <-d.done:
		case <-ctx.Done():
			return nil, false, context.Cause(ctx)
		}
		n.mu.Lock()
	}
	d := &dialing{done: make(chan struct{})}
	defer close(d.done)
	n.dialed[t] = d
	n.mu.Unlock()

	won, l := n.meet(ctx, to, o)
	if fresh, err = l == nil, won.Err; fresh && err == nil {
		l = n.newLink(won.Lane, won.Greeting)
		l.dialer, l.reconnect.peer, l.reconnect.addr = true, t, won.Addr
		l.start(won.Conn, sys.IP(won.Addr))
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if d.link = l; l == nil {
		delete(n.dialed, t)
	} else if fresh && l.ctx.Err() == nil {
		n.opened[l.key.ID()] = l
	}
	return l, fresh, err
}
