package core

import (
	"context"

	"github.com/hetlink/hetlink/core/endpoint"
	"github.com/hetlink/hetlink/core/internal/process"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// Address leads to a listener. It holds a secret: whoever has it can connect.
type Address [wire.IDSize]byte

// Listener takes the channels that are dialed to its address.
type Listener struct{ ls *endpoint.Listener }

// Listen returns a listener with a new address.
func Listen() (*Listener, error) {
	ls, err := endpoint.Listen(endpoint.Options{NearGPU: true})
	if err != nil {
		return nil, err
	}
	return &Listener{ls}, nil
}

// Address returns what a peer needs to dial.
func (ls *Listener) Address() Address { return wire.AnyHandle.Make(ls.ls.Address()) }

// Accept waits for the next channel. One that is there is returned even if ctx has ended.
func (ls *Listener) Accept(ctx context.Context) (*Channel, error) {
	e, err := ls.ls.Accept(ctx)
	if err != nil {
		return nil, err
	}
	return &Channel{e}, nil
}

// Close refuses further channels. Those that were accepted live on.
func (ls *Listener) Close() { ls.ls.Close() }

// Dial opens a channel to a listener. It does not wait for Accept.
func Dial(ctx context.Context, to Address) (*Channel, error) {
	address, err := wire.AnyHandle.Parse(to)
	if err != nil {
		return nil, err
	}
	e := endpoint.New()
	if err := e.Dial(ctx, address, endpoint.Options{NearGPU: true}); err != nil {
		return nil, err
	}
	return &Channel{e}, nil
}

// Request is one send or receive. It may be used again once it is done.
type Request = endpoint.Request

// Channel carries ordered messages both ways, from and to the memory of any GPU
// or the host's, outside Go's heap. The nth send fills the nth receive. Each way
// may have 256 requests in flight. Any goroutine may call its methods.
//
// It knows nothing of streams: a GPU must be done with a buffer when it is posted.
type Channel struct{ e *endpoint.Endpoint }

// Send starts to send a buffer, which belongs to the channel until r is done.
func (c *Channel) Send(r *Request, buffer uintptr, size uint64) error {
	b, err := endpoint.Check(buffer, size, false)
	if err != nil {
		return err
	}
	return c.e.Send(r, b)
}

// Receive posts a buffer for the next message, which may be shorter.
func (c *Channel) Receive(r *Request, buffer uintptr, size uint64) error {
	b, err := endpoint.Check(buffer, size, true)
	if err != nil {
		return err
	}
	return c.e.Receive(r, b)
}

// Close delivers what was sent and says goodbye. It waits for a live peer until
// ctx ends, and returns an error if a send was not delivered.
func (c *Channel) Close(ctx context.Context) error { return c.e.Close(ctx) }

// Abort ends the channel now, with an error for both sides. It needs no peer.
func (c *Channel) Abort(reason error) { c.e.Abort(reason) }

// Deregister makes peers and NICs let go of a GPU's buffer that was sent or received, so that
// freeing it returns the memory at once. Nothing else depends on it.
func Deregister(buffer uintptr, size uint64) {
	if node := process.Node(); node != nil {
		node.Deregister(uint64(buffer), size)
	}
}
