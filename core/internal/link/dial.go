package link

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/core/internal/fault"
	"github.com/hetlink/hetlink/core/internal/logging"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// ErrAbsent is in the error of a dial that has reached the peer's host.
var ErrAbsent = errors.New("no such process listens")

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
	ctx, cancel := n.boundedWith(ctx, 2*n.patience()) // to connect after the longest outage
	defer cancel()
	for {
		l, fresh, err := n.linkTo(ctx, to, t, o)
		if err != nil {
			return nil, err
		}
		l.awaitRail(ctx)
		c, err := l.open(ctx, to.Secret)
		if err == nil || l.ctx.Err() == nil || (fresh && !errors.Is(err, errUnused) && !errors.Is(err, errGivenUp)) {
			return c, err
		}
		n.forget(l) // it ended as we came, or its first stream broke before the peer had it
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
	if fresh, err = l == nil, won.err; fresh && err == nil {
		l = n.newLink(won.lane, won.greeting)
		l.dialer, l.peer, l.route = true, t, won.route
		l.start(won.connection)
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

// Reach reports whether any lane has a route to an address, and whether a local one does. It dials nothing.
func (n *Node) Reach(to wire.Address) (reachable, local bool) {
	for _, ln := range n.lanes {
		for _, route := range ln.Routes(to) {
			if socket, isLocal := route.(*unix.SockaddrUnix); !isLocal {
				reachable = true
			} else if unix.Access(socket.Name, unix.W_OK) == nil {
				return true, true
			}
		}
	}
	return reachable, false
}

// reach returns the first stream to a peer, on the best lane that works.
func (n *Node) reach(ctx context.Context, to wire.Address, class uint8, connected *atomic.Int32) attempt {
	if n.ctx.Err() != nil {
		return attempt{err: errShutDown}
	}
	var failures []string
	var absent bool // on the last lane, since the first may only mean another host
	for _, ln := range n.lanes {
		routes := ln.Routes(to)
		if len(routes) == 0 {
			continue
		}
		won := n.race(ctx, ln, routes, to, class, connected)
		if won.err == nil && len(failures) > 0 {
			metrics.Fallbacks[metrics.PeerNotLocal].Add(1)
			logging.Log.Info("falling back to another lane", "lane", ln.Info().Name, "cause", strings.Join(failures, "; "))
		}
		if won.err == nil || errors.Is(won.err, fault.Usage) {
			return won
		}
		absent = won.absent
		failures = append(failures, fmt.Sprintf("%s: %v", ln.Info().Name, won.err))
	}
	if len(failures) == 0 {
		return attempt{err: fault.Usage.Errorf("the two processes have no lane in common; compare their HETLINK_LANES")}
	}
	if absent {
		return attempt{err: fault.Remote.Errorf("%w: %s", ErrAbsent, strings.Join(failures, "; "))}
	}
	return attempt{err: fault.Remote.Errorf("%s", strings.Join(failures, "; "))}
}
