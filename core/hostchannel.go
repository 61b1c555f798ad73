package core

import (
	"context"

	"github.com/hetlink/hetlink/core/internal/fault"
	"github.com/hetlink/hetlink/core/internal/lane/tcp"
	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// Interface is a network interface that hetlink may use.
type Interface struct {
	Name    string
	PCIPath string // its device in sysfs; empty for a virtual one
	Speed   int    // in Mbit/s; 0 if unknown
	RDMA    bool   // it is a port of an RDMA NIC
}

// Interfaces returns the interfaces that the settings choose, or without any
// setting those most likely to reach other hosts.
func Interfaces() (interfaces []Interface, err error) {
	_, cfg, err := start()
	if err != nil {
		return nil, err
	}
	nics, err := tcp.Preferred(cfg.Interfaces)
	for _, nic := range nics {
		path, speed := nic.Hardware()
		interfaces = append(interfaces, Interface{nic.Name, path, speed, false})
	}
	return interfaces, err
}

// HostListener takes the channels that are dialed to its address.
type HostListener struct {
	ls      *link.Listener
	address wire.Address
}

// ListenHost returns a listener that peers on other hosts try first on the named
// interface, if there is one.
func ListenHost(preferred string) (*HostListener, error) {
	node, _, err := start()
	if err != nil {
		return nil, err
	}
	ls := node.On(preferred).Listen()
	return &HostListener{ls, tcp.Prefer(ls.Address(), preferred)}, nil
}

// Address returns what a peer needs to dial.
func (ls *HostListener) Address() Address { return wire.HostHandle.Make(ls.address) }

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
	node, failed := running()
	if err != nil || failed != nil {
		return false, false
	}
	return node.Reach(listener)
}

// Accept waits for the next channel. One goroutine may call it at a time.
func (ls *HostListener) Accept(ctx context.Context) (*HostChannel, error) {
	c, err := ls.ls.Accept(ctx)
	return newHostChannel(c), err
}

// TryAccept returns a channel that a peer has opened, or nil.
func (ls *HostListener) TryAccept() *HostChannel { return newHostChannel(ls.ls.TryAccept()) }

// Close refuses further channels. Those that were accepted live on.
func (ls *HostListener) Close() { ls.ls.Close() }

// DialOptions adjust a DialHost.
type DialOptions struct {
	TrafficClass uint8  // the IP header's byte, on what the dialer sends
	Interface    string // the RDMA port to prefer, if any
}

// DialHost opens a channel to a listener.
func DialHost(ctx context.Context, to Address, options DialOptions) (*HostChannel, error) {
	address, err := wire.HostHandle.Parse(to)
	if err != nil {
		return nil, fault.Argument.Errorf("%w", err)
	}
	node, _, err := start()
	if err != nil {
		return nil, err
	}
	c, err := node.On(options.Interface).DialClass(ctx, address, options.TrafficClass)
	return newHostChannel(c), err
}

// HostRequest is one send or receive. It may be used again once it is done.
type HostRequest = link.Request

// HostChannel is a Channel for buffers that are known to be in host memory. It
// asks no driver, has no worker, and gives each message a tag.
type HostChannel struct{ c *link.Channel }

func newHostChannel(c *link.Channel) *HostChannel {
	if c == nil {
		return nil
	}
	channel := &HostChannel{c}
	track(channel, c.Leave)
	return channel
}

// Send starts to send buf, which belongs to the channel until r is done.
func (c *HostChannel) Send(r *HostRequest, buf []byte, tag uint64) error {
	return c.c.Send(r, buf, tag)
}

// Confirm completes r once the peer's process has every message that was sent so far.
func (c *HostChannel) Confirm(r *HostRequest) error { return c.c.Confirm(r) }

// Receive posts buf for the next message, which may be shorter.
func (c *HostChannel) Receive(r *HostRequest, buf []byte) error { return c.c.Receive(r, buf) }

// Poll makes progress on the caller's thread, which is quicker than waiting
// for hetlink's own. It is never needed.
func (c *HostChannel) Poll() { c.c.Poll() }

// Rest ends a run of calls to Poll, so that hetlink's threads take over at once.
func (c *HostChannel) Rest() { c.c.Rest() }

// Lane names the lane that the channel runs on.
func (c *HostChannel) Lane() string { return c.c.Lane().Name }

// Peer describes the other end, for messages.
func (c *HostChannel) Peer() string { return c.c.Peer() }

// Err returns why the channel ended, or nil.
func (c *HostChannel) Err() error { return c.c.Err() }

// Done is closed when the channel has ended and holds no buffer.
func (c *HostChannel) Done() <-chan struct{} { return c.c.Done() }

// Close delivers what was sent and says goodbye. It gives up when ctx ends or
// at the time-out, and returns an error if a send was not delivered.
func (c *HostChannel) Close(ctx context.Context) error {
	defer untrack(c)
	return c.c.Close(ctx)
}

// Abort ends the channel now, with an error for both sides. It needs no peer.
func (c *HostChannel) Abort(reason error) {
	defer untrack(c)
	c.c.Abort(reason)
}
