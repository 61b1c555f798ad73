package ucxtl

import (
	"context"
	"errors"
	"slices"

	"github.com/hetlink/hetlink/core/endpoint"
	"github.com/hetlink/hetlink/internal/logging"
)

// ep is a uct_ep.
type ep struct {
	iface  *iface
	peer   *peer
	state  *state
	handle uintptr

	initiator
	sent      uint64 // the peer's number for its last active message
	fenced    bool
	flushes   []flush
	untold    int // completions that the shim has yet to be handed
	failure   error
	destroyed bool
}

// flush waits for so many puts and gets in all, and for the active messages up to a number.
type flush struct {
	then                callback
	operations, message uint64
}

func (i *iface) connect(name endpoint.Name, s *state) (*ep, error) {
	if _, err := name.Address(); err != nil {
		return nil, err
	}
	e := &ep{iface: i, peer: i.peerNamed(name), state: s}
	s.gate, i.eps[e], e.peer.eps = gateShut, struct{}{}, append(e.peer.eps, e)
	return e, nil
}

// knock is where an endpoint connects, so one that is never used costs nothing.
func (e *ep) knock() {
	if e.peer.gone != nil {
		e.fail(e.peer.gone)
	}
	if e.failure == nil {
		e.state.gate = gateWaiting
		e.peer.call()
		e.refresh()
	}
}

// refresh follows whatever may have changed what the endpoint can do.
func (e *ep) refresh() {
	for len(e.flushes) > 0 && e.flushes[0].operations <= e.ended && e.hasArrived(e.flushes[0].message) {
		e.iface.done(e, e.flushes[0].then, 0, 0, e.failure)
		e.flushes = slices.Delete(e.flushes, 0, 1)
	}
	if e.state.shortcut = nil; e.failure == nil && e.peer.canSend() && e.peer.sender.shortcut != nil && !e.peer.sender.ended {
		e.state.shortcut = e.peer.sender.shortcut.shim
	}
	switch e.fenced = e.fenced && e.ended < e.started; {
	case e.failure != nil:
	case e.peer.canSend() && !e.fenced && e.weight < window:
		e.state.gate = gateOpen
	case e.state.gate == gateOpen:
		e.state.gate = gateShut
	}
}

func (e *ep) hasArrived(message uint64) bool {
	return e.failure != nil || e.peer.confirm(message)
}

// fence holds every later send back until the puts and gets so far have ended.
func (e *ep) fence() {
	e.fenced = true
	e.refresh()
}

func (e *ep) isFlushed() bool {
	if e.state.unnumbered { // one number stands for all that it has sent on the shortcut
		e.peer.sent++
		e.sent, e.state.unnumbered = e.peer.sent, false
	}
	return e.hasArrived(e.sent) && e.started == e.ended && e.untold == 0
}

// flush is told if the shim has a completion of the endpoint's that it has yet to call.
func (e *ep) flush(then callback, cancel, behind bool) status {
	if cancel {
		e.stop(errCanceled)
	}
	if e.isFlushed() && !behind {
		return bitIf(!cancel, statusOf(e.failure))
	}
	if then != (callback{}) {
		e.flushes = append(e.flushes, flush{then, e.started, e.sent})
	}
	e.refresh()
	return inProgress
}

// fail tells UCX, which will then cancel what is left and destroy the endpoint.
func (e *ep) fail(cause error) {
	if e.failure == nil {
		if !errors.Is(cause, endpoint.ErrGoodbye) { // UCX says what that means for the program
			logging.Report(cause)
		}
		e.iface.failure(e, cause)
		e.stop(cause)
	}
}

func (e *ep) stop(cause error) {
	if e.failure == nil {
		if e.failure = cause; e.state.gate >= 0 {
			e.state.gate = gateWaiting
		}
		if e.end != nil {
			e.end.Fail(cause)
		}
		e.refresh()
	}
}

// destroy returns once no buffer of the endpoint's is in use. It takes the lock itself.
func (e *ep) destroy() {
	endpoints.Remove(e.handle)
	i, p := e.iface, e.peer
	i.locked(func() {
		e.failure, e.flushes, e.destroyed = errCanceled, nil, true
		delete(i.eps, e)
		p.eps = slices.DeleteFunc(p.eps, func(other *ep) bool { return other == e })
		p.forget()
		i.discard(func(v *event) bool { return v.ep == e })
		i.hot.drop(&e.line)
	})
	if e.operations.Len() > 0 {
		e.end.Abort(errCanceled)
	} else if e.end != nil {
		i.background(func() { _ = e.end.Close(context.Background()) }) // every operation has been answered
	}
	for _, op := range e.operations.Items() {
		dropGet(op.then, op.buffer)
	}
}
