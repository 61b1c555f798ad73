package endpoint

import (
	"context"

	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/netif"
	"github.com/hetlink/hetlink/core/internal/process"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// Address leads to a listener. It holds a secret: whoever has it can connect.
type Address = wire.Address

// Listener takes the endpoints that are dialed to its address.
type Listener struct {
	node    *link.Node
	inner   *link.Listener
	address Address
}

// Listen returns a listener with a new secret.
func Listen(o Options) (*Listener, error) {
	node, err := o.start()
	if err != nil {
		return nil, err
	}
	ls := &Listener{node: node, inner: node.Listen()}
	if ls.address = ls.inner.Address(); o.Interface != "" {
		ls.address = netif.Prefer(ls.address, o.Interface)
	}
	return ls, nil
}

// Address returns what a peer needs to dial.
func (ls *Listener) Address() Address { return ls.address }

// Accept waits for the next endpoint. One that is there is returned even if ctx has ended.
func (ls *Listener) Accept(ctx context.Context) (*Endpoint, error) {
	channel, err := ls.inner.Accept(ctx)
	return ls.adopt(channel), err
}

// TryAccept returns an endpoint that a peer has dialed, or nil.
func (ls *Listener) TryAccept() *Endpoint { return ls.adopt(ls.inner.TryAccept()) }

func (ls *Listener) adopt(channel *Channel) *Endpoint {
	if channel == nil {
		return nil
	}
	return Over(ls.node, channel, true)
}

// Close refuses further endpoints, and those that were not yet accepted.
func (ls *Listener) Close() { ls.inner.Close() }

// Handle is a plain endpoint's address, in the bytes that NCCL has for one.
type Handle [wire.IDSize]byte

// Handle returns the listener's.
func (ls *Listener) Handle() Handle { return wire.HostHandle.Make(ls.address) }

// Address returns what to dial, unless the handle is damaged.
func (h Handle) Address() (Address, error) { return wire.HostHandle.Parse(h) }

// Name is an address for where a Handle is too long. It has room for fewer of the host's IP addresses.
type Name [wire.NameSize]byte

// Name returns the listener's.
func (ls *Listener) Name() Name { return wire.MakeName(ls.address) }

// LocalName is a Name that leads to the listener only from this host, without TCP.
func (ls *Listener) LocalName() Name {
	a := ls.address
	return wire.MakeName(Address{Node: a.Node, Secret: a.Secret, Lanes: a.Lanes &^ wire.OffersTCP})
}

// Address returns what to dial, unless the name is damaged.
func (n Name) Address() (Address, error) { return wire.ParseName(n) }

// ShortName is a Name for where even that is a byte too long.
type ShortName [wire.NameSize - 1]byte

// Short leaves out half of the name's checksum.
func (n Name) Short() ShortName { return ShortName(n[:]) }

// Name undoes Short. A damaged one stays damaged.
func (s ShortName) Name() Name { return wire.CompleteName(s) }

// Reach reports, without connecting, whether this process shares any lane with
// the listener, and whether that is the one for peers on this host.
func (n Name) Reach() (reachable, local bool) {
	listener, err := n.Address()
	node, failed := process.Running()
	if err != nil || failed != nil {
		return false, false
	}
	return node.Reach(listener)
}
