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
		interfaces = append(interfaces, Interface{nic.Name, path, speed})
	}
	return interfaces, err
}

// Address leads to a listener. It holds a secret: whoever has it can connect.
type Address [wire.IDSize]byte

// Listener takes the channels that are dialed to its address.
type Listener struct {
	ls      *link.Listener
	address Address
}

// Listen returns a listener that peers on other hosts try first on the named
// interface, if there is one.
func Listen(preferred string) (*Listener, error) {
	node, _, err := start()
	if err != nil {
		return nil, err
	}
	ls := node.Listen()
	return &Listener{ls, wire.MakeHandle(tcp.Prefer(ls.Address(), preferred))}, nil
}

// Address returns what a peer needs to dial.
func (ls *Listener) Address() Address { return ls.address }

// TryAccept returns a channel that a peer has opened, or nil.
func (ls *Listener) TryAccept() *Channel { return newChannel(ls.ls.TryAccept()) }

// Close refuses further channels. Those that were accepted live on.
func (ls *Listener) Close() { ls.ls.Close() }

// DialOptions adjust a Dial.
type DialOptions struct {
	TrafficClass uint8 // the IP header's byte, on what the dialer sends
}

// Dial opens a channel to a listener.
func Dial(ctx context.Context, to Address, options DialOptions) (*Channel, error) {
	address, err := wire.ParseHandle(to)
	if err != nil {
		return nil, fault.Argument.Errorf("%w", err)
	}
	node, _, err := start()
	if err != nil {
		return nil, err
	}
	c, err := node.DialClass(ctx, address, options.TrafficClass)
	return newChannel(c), err
}

// Request is one send or receive. It may be used again once it is done.
type Request = link.Request

// Channel carries ordered messages both ways, between buffers in host memory.
// The nth send fills the nth receive. Each way may have 256 requests in
// flight. Any goroutine may call its methods.
type Channel struct{ c *link.Channel }

func newChannel(c *link.Channel) *Channel {
	if c == nil {
		return nil
	}
	channel := &Channel{c}
	track(channel, c.Leave)
	return channel
}

// Send starts to send buf, which belongs to the channel until r is done.
func (c *Channel) Send(r *Request, buf []byte, tag uint64) error { return c.c.Send(r, buf, tag) }

// Receive posts buf for the next message, which may be shorter.
func (c *Channel) Receive(r *Request, buf []byte) error { return c.c.Receive(r, buf) }

// Poll makes progress on the caller's thread, which is quicker than waiting
// for hetlink's own. It is never needed.
func (c *Channel) Poll() { c.c.Poll() }

// Lane names the lane that the channel runs on.
func (c *Channel) Lane() string { return c.c.Lane().Name }

// Peer describes the other end, for messages.
func (c *Channel) Peer() string { return c.c.Peer() }

// Err returns why the channel ended, or nil.
func (c *Channel) Err() error { return c.c.Err() }

// Done is closed when the channel has ended and holds no buffer.
func (c *Channel) Done() <-chan struct{} { return c.c.Done() }

// Close delivers what was sent and says goodbye. It gives up when ctx ends or
// at the time-out, and returns an error if a send was not delivered.
func (c *Channel) Close(ctx context.Context) error {
	defer untrack(c)
	return c.c.Close(ctx)
}

// Abort ends the channel now, with an error for both sides. It needs no peer.
func (c *Channel) Abort(reason error) {
	defer untrack(c)
	c.c.Abort(reason)
}
