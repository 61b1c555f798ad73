package link

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"github.com/hetlink/hetlink/core/internal/handshake"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/fault"
	"github.com/hetlink/hetlink/internal/logging"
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

// How a process reaches a peer that it cannot dial, as behind a NAT: on a link that the peer has dialed.

const (
	ownChance   = 400 * time.Millisecond // for a connection, before the peer's link will do
	peersChance = time.Second            // for the peer's link, once dialing has failed
	// railsChance replaces ownChance if only the new link would have rails. One SYN that is lost must not cost a job its RDMA.
	railsChance = 4 * time.Second
)

// meet returns the first connection of a new link, or else a link of the peer's.
func (n *Node) meet(ctx context.Context, to wire.Address, o DialOptions) (won handshake.Attempt, theirs *link) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var connected atomic.Int32
	result := make(chan handshake.Attempt)
	go func() { result <- n.host.Reach(ctx, to, o.Class, &connected) }()
	mayAsk := o.Ask != nil && slices.ContainsFunc(to.IPs, n.host.IsForeign)
	ticker := time.NewTicker(retryEvery)
	defer ticker.Stop()
	for waited := time.Duration(0); ; {
		select {
		case won = <-result:
			if result = nil; won.Err == nil || errors.Is(won.Err, fault.Usage) || ctx.Err() != nil { // later dials would keep to a link that this one took
				return won, nil
			}
		case <-ticker.C:
			waited += retryEvery
		}
		if result != nil && (waited < ownChance || connected.Load() > 0) {
			continue
		}
		mayDoWithoutRails := n.nics == 0 || to.NICs == 0 || result == nil || waited >= railsChance
		if theirs = n.linkFrom(to.Node); theirs != nil && (mayDoWithoutRails || theirs.conns.isOnRail()) {
			if cancel(); result != nil {
				if late := <-result; late.Err == nil {
					return late, nil
				}
			}
			logging.Log.Info("cannot reach a peer; using the link that it has dialed", "peer", theirs.name, "lane", theirs.conns.current().Name,
				"cause", cmp.Or(won.Err, handshake.ErrNoAnswer))
			return handshake.Attempt{}, theirs
		}
		if result == nil && (!mayAsk || waited >= peersChance || ctx.Err() != nil) {
			return won, nil
		}
		if mayAsk && o.Ask != nil {
			o.Ask()
			o.Ask = nil
		}
	}
}

// linkFrom returns a working link that a process has dialed, if any, and one on a rail if it can. A peer that lies
// about who it is gains nothing, since it must still prove the listener's secret for each channel.
func (n *Node) linkFrom(node uint64) (best *link) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, l := range n.accepted {
		if node != 0 && l.paths.caller.Load() == node && l.conns.primary.Load() != nil && (best == nil || l.conns.isOnRail()) {
			best = l
		}
	}
	return best
}
