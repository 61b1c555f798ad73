package endpoint

import (
	"context"

	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/netif"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// Address leads to a listener. It holds a secret: whoever has it can connect.
type Address = wire.Address

// Listener takes the endpoints that are dialed to its address.
type Listener struct {
	node      *link.Node
	inner     *link.Listener
	address   Address
	accepting chan struct{} // has the one goroutine that may wait on inner
}

// Listen returns a listener with a new secret.
func Listen(o Options) (*Listener, error) {
	node, err := o.start()
	if err != nil {
		return nil, err
	}
	ls := &Listener{node: node, inner: node.Listen(), accepting: make(chan struct{}, 1)}
	if ls.address = ls.inner.Address(); o.Interface != "" {
		ls.address = netif.Prefer(ls.address, o.Interface)
	}
	return ls, nil
}

// Address returns what a peer needs to dial.
func (ls *Listener) Address() Address { return ls.address }

// Accept waits for the next endpoint. One that is there is returned even if ctx has ended.
func (ls *Listener) Accept(ctx context.Context) (*Endpoint, error) {
	if e := ls.TryAccept(); e != nil {
		return e, nil
	}
	select {
	case ls.accepting <- struct{}{}:
		defer func() { <-ls.accepting }()
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	channel, err := ls.inner.Accept(ctx)
	return ls.adopt(channel), err
}

// TryAccept returns an endpoint that a peer has dialed, or nil.
func (ls *Listener) TryAccept() *Endpoint { return ls.adopt(ls.inner.TryAccept()) }

func (ls *Listener) adopt(channel *Channel) (e *Endpoint) {
	if channel != nil {
		e = New()
		_ = e.attach(ls.node, channel, 1) // nobody can have failed it yet
	}
	return e
}

// Close refuses further endpoints, and those that were not yet accepted.
func (ls *Listener) Close() { ls.inner.Close() }
