package face

import (
	"github.com/hetlink/hetlink/core/internal/fault"
	"github.com/hetlink/hetlink/core/internal/process"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// Name is a HostListener's address for where that is too long. It has room for fewer of the host's IP addresses.
type Name [wire.NameSize]byte

// Name returns the listener's.
func (ls *HostListener) Name() Name { return wire.MakeName(ls.address) }

// LocalName is a Name that leads to the listener only from this host, without TCP.
func (ls *HostListener) LocalName() Name {
	a := ls.address
	return wire.MakeName(wire.Address{Node: a.Node, Secret: a.Secret, Lanes: a.Lanes &^ wire.OffersTCP})
}

// Address returns what to dial, unless the name is damaged.
func (n Name) Address() (Address, error) {
	listener, err := wire.ParseName(n)
	if err != nil {
		return Address{}, fault.Argument.Errorf("%w", err)
	}
	return wire.HostHandle.Make(listener), nil
}

// ShortName is a Name for where even that is a byte too long.
type ShortName [wire.NameSize - 1]byte

// Short leaves out half of the name's checksum.
func (n Name) Short() ShortName { return ShortName(n[:]) }

// Name undoes Short. A damaged one stays damaged.
func (s ShortName) Name() Name { return wire.CompleteName(s) }

// Reach reports, without connecting, whether this process shares any lane with
// the listener, and whether that is the one for peers on this host.
func (n Name) Reach() (reachable, local bool) {
	listener, err := wire.ParseName(n)
	node, failed := process.Running()
	if err != nil || failed != nil {
		return false, false
	}
	return node.Reach(listener)
}
