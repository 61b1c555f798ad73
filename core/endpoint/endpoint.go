// Package endpoint moves bytes between two processes, from and to any memory. It holds hetlink's only rendezvous and
// its only staging for messages. The front ends translate to it, which is why it is not internal; it is no
// part of the API, and changes without notice. It calls link, lane, gpu, process and wire.
//
// An endpoint is one channel for messages and, unless it is plain, two more for each side:
//
//	messages  whole short ones, and the headers of long ones
//	requests  that side's puts, gets and takes, their answers, and payloads between the hosts' buffers
//	devices   the payloads of those requests that come from or go to a GPU
//
// The rendezvous is Offer and Take: the sender keeps its buffer and sends a ticket, and the receiver fetches the
// payload once it has a buffer for it. Send does that for a long message. A front end that matches tags sends the ticket itself.
//
// No goroutine waits for requests. Each part of an endpoint is an actor, whose step runs on the thread that has just posted
// or completed something. Only work on a GPU goes to a worker's goroutine, on which no collective depends.
package endpoint

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/process"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/fault"
)

// The channels of an endpoint, as link numbers them.
const (
	messagesPart = iota
	dialerRequests
	acceptorRequests
	dialerDevices
	acceptorDevices
	parts // their number
)

// lastCopy is how long an exiting process waits for the workers to leave the driver.
const lastCopy = 500 * time.Millisecond

var (
	// ErrGoodbye is in an error if the peer has closed its end in good order.
	ErrGoodbye = link.ErrPeerClosed
	// ErrNotListening means that a dial has found the process, and its listener closed.
	ErrNotListening = link.ErrNotListening

	errMalformed = fault.Remote.Errorf("the peer sent a %w", wire.ErrMalformed)
)

// Channel carries tagged messages between buffers that are the host's or have been registered with it.
type Channel = link.Channel

// Message is a send or a receive on a Channel.
type Message = link.Request

// Bell wakes a goroutine that receives from it. It has room for one.
type Bell = lane.Bell

// Endpoint is one end of a connection between two processes. Any goroutine may call its methods.
// Its requests, other than Send and Receive, may be posted before Dial has returned, and then wait.
type Endpoint struct {
	channels atomic.Pointer[channels] // nil until it is connected

	sender    sender
	receiver  receiver
	initiator initiator
	responder responder

	mu       sync.Mutex
	failure  error // from before it was connected
	closed   bool
	busy     sync.WaitGroup // requests, and the responder
	stopping sync.Once
}

type channels struct {
	node     *link.Node
	messages *Channel
	// The rest are nil if it is plain. Each pair is this side's and then the peer's.
	requests, devices [2]*Channel
}

// New returns an endpoint to Dial.
func New() *Endpoint {
	e := new(Endpoint)
	e.sender.init(e, e.sender.step)
	e.receiver.init(e, e.receiver.step)
	e.initiator.init(e, e.initiator.step)
	e.responder.init(e, e.responder.step)
	e.initiator.worker.init(e, 0)
	e.responder.worker.init(e, 1)
	return e
}

// Options adjust a listener or a dial.
type Options struct {
	Interface string // the network interface or RDMA port to prefer, if any
	NearGPU   bool   // prefer the ports of the calling thread's GPU instead
	// The rest are a dial's.
	Plain        bool  // it has only Messages
	TrafficClass uint8 // the IP header's byte, on what the dialer sends

	node *link.Node // in place of the process's
}

func (o Options) start() (node *link.Node, err error) {
	if o.node != nil {
		return o.node, nil
	}
	if node, _, err = process.Start(); err != nil {
		return nil, err
	}
	if o.NearGPU {
		return process.NearCaller(node), nil
	}
	return node.On(o.Interface), nil
}

// Dial connects to a listener, and does not wait for Accept. If it fails, so do the endpoint's requests.
func (e *Endpoint) Dial(ctx context.Context, to Address, o Options) error {
	options := link.DialOptions{Class: o.TrafficClass}
	if !o.Plain {
		options.Siblings = Siblings
	}
	var channel *Channel
	node, err := o.start()
	if err == nil {
		channel, err = node.DialWith(ctx, to, options)
	}
	if err != nil {
		e.Fail(err)
		return err
	}
	return e.attach(node, channel, 0)
}

// Siblings are opened with the first channel of an endpoint that is not plain.
const Siblings = parts - 1

// Over returns the endpoint of a channel that has been dialed or accepted.
func Over(node *link.Node, channel *Channel, accepted bool) *Endpoint {
	e, side := New(), 0
	if accepted {
		side = 1
	}
	_ = e.attach(node, channel, side) // nobody can have failed it yet
	return e
}

// attach takes the side as 0 for the dialer and 1 for the acceptor.
func (e *Endpoint) attach(node *link.Node, channel *Channel, side int) error {
	c := &channels{node: node, messages: channel}
	if all := channel.Family(); len(all) == parts {
		c.requests = [2]*Channel{all[dialerRequests+side], all[acceptorRequests-side]}
		c.devices = [2]*Channel{all[dialerDevices+side], all[acceptorDevices-side]}
	}
	e.mu.Lock()
	failure := e.failure
	if failure == nil {
		e.channels.Store(c)
		process.Track(e, e.leave)
	}
	if e.mu.Unlock(); failure != nil {
		channel.Fail(failure)
	}
	e.stirWaiting()
	return failure
}

func (e *Endpoint) stirWaiting() {
	e.initiator.stir()
	e.responder.stir()
}

// ready returns the channels, or why there will be none for requests. Until Dial has ended it returns neither.
func (e *Endpoint) ready() (*channels, error) {
	c := e.channels.Load()
	switch {
	case c == nil:
		e.mu.Lock()
		defer e.mu.Unlock()
		return nil, e.failure
	case c.requests[0] == nil:
		return nil, errMalformed
	}
	return c, nil
}

// Messages returns the channel for a front end's own messages, or nil until the endpoint is connected. Send and Receive use it too.
func (e *Endpoint) Messages() *Channel {
	if c := e.channels.Load(); c != nil {
		return c.messages
	}
	return nil
}

// IsPlain reports whether a connected endpoint has only Messages.
func (e *Endpoint) IsPlain() bool { return e.channels.Load().requests[0] == nil }

// IsMoving reports whether a payload is on its way, other than one that is only offered.
func (e *Endpoint) IsMoving() bool { return e.initiator.count.Load()+e.responder.serving.Load() > 0 }

// Blame words an error of the endpoint's as its peer's.
func (e *Endpoint) Blame(err error) error {
	if c := e.Messages(); c != nil && err != nil {
		return fault.Remote.Errorf("%s: %w", c.Peer(), err)
	}
	return err
}

// admit counts a request in, unless the endpoint is closing.
func (e *Endpoint) admit() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closed {
		return link.ErrClosed
	}
	e.busy.Add(1)
	return nil
}

// Fail ends the endpoint now, with an error for both sides. It does not wait, and its requests end soon.
func (e *Endpoint) Fail(reason error) {
	e.mu.Lock()
	c := e.channels.Load()
	if c == nil && e.failure == nil {
		e.failure = reason
	}
	if e.mu.Unlock(); c == nil {
		e.stirWaiting()
		return
	}
	for _, part := range c.messages.Family() {
		part.Fail(reason)
	}
}

// trouble is Fail for a request's error. A goodbye ends each channel by itself, after what was sent on it.
func (e *Endpoint) trouble(err error) {
	if err != nil && !errors.Is(err, link.ErrPeerClosed) && !errors.Is(err, link.ErrClosed) {
		e.Fail(err)
	}
}

// Cancel ends the requests of both sides soon, and leaves Messages as it is.
func (e *Endpoint) Cancel() {
	c := e.Messages()
	if c == nil {
		e.Fail(link.ErrClosed)
		return
	}
	for _, part := range c.Family()[1:] {
		part.Cut()
	}
}

// Abort is Fail, and frees everything. It needs no peer, and returns once the endpoint holds no buffer.
func (e *Endpoint) Abort(reason error) {
	e.Fail(reason)
	e.stop()
}

// Close delivers what was sent, says goodbye and frees everything. It waits for
// a live peer until ctx ends, and returns an error if a send was not delivered.
func (e *Endpoint) Close(ctx context.Context) (err error) {
	defer e.stop()
	c := e.Messages()
	if e.shut(); c == nil {
		e.Fail(link.ErrClosed)
		return nil
	}
	if e.sender.count.Load() > 0 {
		done, stop := c.BeginClose(), context.AfterFunc(ctx, func() {
			e.Fail(fault.Remote.Errorf("closed before every message was received: %w", context.Cause(ctx)))
		})
		e.sender.sending.Wait()
		done()
		stop()
	}
	ctx, cancel := c.BoundIfOwn(ctx)
	defer cancel()
	err = c.Close(ctx)
	eachSibling(c, func(part *Channel) { _ = part.Close(ctx) }) // each request has its own answer
	e.busy.Wait()
	return cmp.Or(e.sender.undelivered, err)
}

func eachSibling(c *Channel, f func(*Channel)) {
	var running sync.WaitGroup
	for _, part := range c.Family()[1:] {
		running.Go(func() { f(part) })
	}
	running.Wait()
}

// leave is Close for a process that is exiting. It gives up at once on sends that their owner did not wait for.
func (e *Endpoint) leave(failing bool) {
	c := e.Messages()
	if e.sender.count.Load() > 0 {
		e.Fail(fault.Remote.Errorf("it exited with sends in flight"))
	}
	c.Leave(failing)
	eachSibling(c, func(part *Channel) { part.Leave(failing) })
	stopped := make(chan struct{})
	go func() { e.stop(); close(stopped) }()
	select {
	case <-stopped:
	case <-time.After(lastCopy):
	}
}

func (e *Endpoint) shut() {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.closed = true
}

// stop follows the end of the channels.
func (e *Endpoint) stop() {
	e.stopping.Do(func() {
		if e.shut(); e.Messages() != nil {
			for _, part := range e.Messages().Family() {
				<-part.Done()
			}
		}
		e.busy.Wait()
		e.initiator.worker.free()
		e.responder.worker.free()
		process.Untrack(e)
	})
}

// DelayExit holds an orderly exit back until done is called, for a dial that already has a message to deliver.
func DelayExit() (done func()) { return process.DelayExit() }
