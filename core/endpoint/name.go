package endpoint

import (
	"github.com/hetlink/hetlink/core/internal/process"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/fault"
)

// Handle is a plain endpoint's address, in the bytes that NCCL has for one.
type Handle [wire.IDSize]byte

// Handle returns the listener's.
func (ls *Listener) Handle() Handle { return wire.HostHandle.Make(ls.address) }

// Address returns what to dial, unless the handle is damaged.
func (h Handle) Address() (Address, error) { return parsed(wire.HostHandle.Parse(h)) }

func parsed(a Address, err error) (Address, error) {
	if err != nil {
		return a, fault.Argument.Errorf("%w", err)
	}
	return a, nil
}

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
func (n Name) Address() (Address, error) { return parsed(wire.ParseName(n)) }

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
