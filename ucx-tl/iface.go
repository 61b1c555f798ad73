package ucxtl

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/core"
	"github.com/hetlink/hetlink/core/endpoint"
	"github.com/hetlink/hetlink/internal/awake"
)

const (
	// workerGrace is how long the engine leaves its ready list to a worker that progresses.
	workerGrace = time.Millisecond
	helloWithin = time.Minute
	maxWakeUps  = 4096
)

var errClosed = errors.New("its UCX interface was closed")

// iface is a uct_iface. Its lock guards all that belongs to it.
type iface struct {
	sync.Mutex
	port        *port
	listener    *endpoint.Listener
	name        endpoint.Name
	peers       map[endpoint.Name]*peer
	connections map[*connection]struct{}
	targets     map[*target]bool
	eps         map[*ep]struct{}
	hot         hotLines
	lively      int // progress calls that will enter Go even if nothing is due
	events

	// Only the worker runs the first. The engine runs the second too, for a worker that does not.
	forWorker, forAnyone readyList
	polled, armed        atomic.Bool
	accesses             atomic.Int32                  // puts and gets that have yet to wake the worker
	dueAt                atomic.Pointer[atomic.Uint64] // the port's word, for as long as there is a port
	wake, handback       endpoint.Bell

	ctx     context.Context
	stop    context.CancelFunc
	running sync.WaitGroup
}

func openInterface(device string, p *port) (i *iface, err error) {
	i = &iface{
		port: p, connections: map[*connection]struct{}{}, peers: map[endpoint.Name]*peer{}, targets: map[*target]bool{}, eps: map[*ep]struct{}{},
		wake: make(endpoint.Bell, 1), handback: make(endpoint.Bell, 1),
	}
	if i.listener, err = endpoint.Listen(endpoint.Options{Interface: device}); err != nil {
		return nil, err
	}
	if i.name = i.listener.Name(); device == memory { // or UCX would count on its latency from anywhere
		i.name = i.listener.LocalName()
	}
	*(*endpoint.ShortName)(unsafe.Pointer(&p.name)) = i.name.Short()
	i.dueAt.Store(word(&p.due))
	i.forWorker.call, i.forAnyone.call = i.ring, func() { i.due(); i.wake.Ring() }
	i.ctx, i.stop = context.WithCancel(context.Background())
	i.background(i.accept)
	i.background(i.engine)
	return i, nil
}

// background runs work that close waits for. Its panic is only logged.
func (i *iface) background(work func()) {
	i.running.Go(func() { cabi.Logged(work) })
}

func (i *iface) locked(f func()) {
	i.Lock()
	defer i.Unlock()
	f()
}

func (i *iface) accept() {
	for {
		end, _ := i.listener.Accept(i.ctx) // it fails only when the interface closes
		if end == nil {
			return
		}
		i.background(func() {
			if err := i.greet(end); err != nil {
				end.Abort(err)
			}
		})
	}
}

// greet serves an endpoint for puts and gets at once, and takes a plain one when it has said whose it is.
func (i *iface) greet(end *endpoint.Endpoint) error {
	hello, name := new(endpoint.Message), new(endpoint.Name)
	var s *shortcut
	if end.IsPlain() {
		ctx, cancel := awake.WithTimeout(i.ctx, helloWithin, context.DeadlineExceeded)
		defer cancel()
		if _, _, err := end.Messages().HearInto(ctx, hello, name[:]); err != nil {
			return err
		}
		if hello.Size() != len(name) || hello.Tag() != tagHello {
			return errProtocol
		}
		s = makeShortcut(ctx, end, false)
	}
	i.Lock()
	defer i.Unlock()
	switch {
	case i.ctx.Err() != nil:
		s.free()
		return errClosed
	case !end.IsPlain():
		i.serve(end)
	default:
		i.peerNamed(*name).attach(end, s)
	}
	return nil
}

func (i *iface) dial(end *endpoint.Endpoint, to endpoint.Name, plain bool) error {
	address, _ := to.Address() // connect has checked it
	return end.Dial(i.ctx, address, endpoint.Options{Plain: plain})
}

// blame words an endpoint's error, which may be that of its dial.
func blame(end *endpoint.Endpoint, err error) error {
	if err != nil && end.Messages() == nil {
		return fmt.Errorf("%w: cannot reach a UCX peer: %w", core.ErrRemote, err)
	}
	return end.Blame(err)
}

func (i *iface) engine() {
	nap := time.NewTimer(workerGrace)
	defer nap.Stop()
	for {
		select {
		case <-i.ctx.Done():
			return
		case <-i.wake:
		}
		for i.polled.Swap(false) {
			nap.Reset(workerGrace)
			select {
			case <-nap.C:
			case <-i.handback:
			}
		}
		i.locked(i.forAnyone.run)
	}
}

// progress returns how many events the port has.
func (i *iface) progress() int {
	if !i.polled.Load() {
		i.polled.Store(true)
	}
	word(&i.port.due).Store(0)
	i.settle()
	i.hot.poll()
	i.forAnyone.run()
	i.forWorker.run()
	i.forWorker.run() // a connection that has moved releases the messages behind it
	defer i.publish()
	return i.hand(i.port)
}

// arm reports whether the worker may sleep until the bell rings.
func (i *iface) arm() bool {
	var count [8]byte
	_, _ = unix.Read(int(i.port.bell), count[:]) // it is empty unless it has rung
	for _, l := range i.hot {
		l.stopPolling()
	}
	if i.armed.Store(true); i.accesses.Load() > 0 || i.forWorker.IsDue() || i.isBusy() {
		i.accesses.Add(-min(i.accesses.Load(), 1))
		i.armed.Store(false)
		return false
	}
	i.polled.Store(false)
	i.handback.Ring()
	i.hot.rest()
	return true
}

func (i *iface) ring() {
	if i.due(); i.armed.Load() && i.armed.Swap(false) {
		_, _ = unix.Write(int(i.port.bell), binary.NativeEndian.AppendUint64(nil, 1)) // one that is full has rung
	}
}

// noteAccess wakes a worker that may be waiting for its memory to change. Programs written for
// UCX's tcp count on one wake-up for each, since there a put or a get is a message.
func (i *iface) noteAccess() {
	if i.accesses.Load() < maxWakeUps {
		i.accesses.Add(1)
	}
	i.ring()
}

func (i *iface) isFlushed() bool {
	flushed := true
	for e := range i.eps {
		flushed = e.isFlushed() && flushed // each asks its peer
	}
	return flushed
}

// close delivers the active messages that were sent, and drops all else.
func (i *iface) close() {
	var left []*ep
	i.locked(func() { left = slices.Collect(maps.Keys(i.eps)) })
	for _, e := range left {
		e.destroy()
	}
	i.dueAt.Store(new(atomic.Uint64))
	i.listener.Close()
	i.locked(func() {
		i.forAnyone.run() // a peer's flush may be waiting for its answer
		i.stop()
		i.armed.Store(false)
		i.hot.rest()
		for t := range i.targets {
			i.endTarget(t, errClosed)
		}
		for c := range i.connections {
			c.retire()
		}
		i.discard(func(*event) bool { return true })
		i.settle()
	})
	i.running.Wait()
}
