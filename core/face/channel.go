package face

import (
	"context"

	"github.com/hetlink/hetlink/core/internal/fault"
	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/netif"
	"github.com/hetlink/hetlink/core/internal/process"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// ErrGoodbye is in a HostChannel's error if its peer closed it in good order.
var ErrGoodbye = link.ErrPeerClosed

// ErrNotListening means that a dial has found the process, and its listener closed.
var ErrNotListening = link.ErrNotListening

// Address leads to a HostListener. It holds a secret: whoever has it can connect.
type Address [wire.IDSize]byte

// HostListener takes the channels that are dialed to its address.
type HostListener struct {
	ls      *link.Listener
	address wire.Address
}

// ListenHost returns a listener that peers on other hosts try first on the named
// interface, if there is one.
func ListenHost(preferred string) (*HostListener, error) {
	node, _, err := process.Start()
	if err != nil {
		return nil, err
	}
	ls := node.On(preferred).Listen()
	return &HostListener{ls, netif.Prefer(ls.Address(), preferred)}, nil
}

// Address returns what a peer needs to dial.
func (ls *HostListener) Address() Address { return wire.HostHandle.Make(ls.address) }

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
	node, _, err := process.Start()
	if err != nil {
		return nil, err
	}
	c, err := node.On(options.Interface).DialWith(ctx, address, link.DialOptions{Class: options.TrafficClass})
	return newHostChannel(c), err
}

// DelayExit holds an orderly exit back until done is called, for a dial that already has a message to deliver.
func DelayExit() (done func()) { return process.DelayExit() }

// HostRequest is one send or receive. It may be used again once it is done.
type HostRequest = link.Request

// HostChannel is a core.Channel for buffers that are known to be in host memory. It
// asks no driver, has no worker, and gives each message a tag.
type HostChannel struct{ c *link.Channel }

func newHostChannel(c *link.Channel) *HostChannel {
	if c == nil {
		return nil
	}
	channel := &HostChannel{c}
	process.Track(channel, c.Leave)
	return channel
}

// Send starts to send buf, which belongs to the channel until r is done.
func (c *HostChannel) Send(r *HostRequest, buf []byte, tag uint64) error {
	return c.c.Send(r, buf, tag)
}

// Receive posts buf for the next message, which may be shorter.
func (c *HostChannel) Receive(r *HostRequest, buf []byte) error { return c.c.Receive(r, buf) }

// Poll makes progress on the caller's thread, which is quicker than waiting
// for hetlink's own. It is never needed.
func (c *HostChannel) Poll() { c.c.Poll() }

// Help is for a caller of Poll that has nothing to do but wait for a long message.
func (c *HostChannel) Help() { c.c.Help() }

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

// Close delivers what was sent and says goodbye. It waits for a live peer until
// ctx ends, and returns an error if a send was not delivered.
func (c *HostChannel) Close(ctx context.Context) error {
	defer process.Untrack(c)
	ctx, cancel := c.c.BoundIfOwn(ctx)
	defer cancel()
	return c.c.Close(ctx)
}

// Abort ends the channel now, with an error for both sides. It needs no peer.
func (c *HostChannel) Abort(reason error) {
	defer process.Untrack(c)
	c.c.Abort(reason)
}
