package ucxtl

// #include "call.h"
import "C"

import (
	"unsafe"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/internal/fifo"
)

// event is something that UCX must be told on its worker's thread.
type event struct {
	told    C.struct_hl_uct_event
	ep      *ep         // of a completion or a failure
	from    *connection // of a message or a marker
	drained *connection // of cells

	// A marker is not for UCX. It queues so that its receive is answered, and posted again, in its turn.
	isMarker bool
	receive  int
}

// events wait for a progress call, and are with the shim from then until the next.
type events struct {
	waiting fifo.Queue[event]
	handed  []event
}

func (q *events) message(from *connection, id uint64, bytes []byte) {
	from.lent++
	from.peer.unread++
	q.waiting.Push(event{from: from, told: C.struct_hl_uct_event{
		kind: C.HL_EVENT_MESSAGE, id: C.int(id), buffer: C.uintptr_t(uintptr(unsafe.Pointer(unsafe.SliceData(bytes)))), size: C.size_t(len(bytes)),
	}})
}

// drain has the shim read the cells that come before a connection's next message.
func (q *events) drain(from *connection) {
	from.draining++
	from.peer.unread++
	q.waiting.Push(event{drained: from, told: C.struct_hl_uct_event{
		kind: C.HL_EVENT_CELLS, buffer: C.uintptr_t(uintptr(unsafe.Pointer(from.shortcut.shim))), size: C.size_t(from.next),
	}})
}

func (q *events) marker(from *connection, receive int) {
	from.lent++
	q.waiting.Push(event{from: from, isMarker: true, receive: receive})
}

func (q *events) of(e *ep, told C.struct_hl_uct_event) {
	told.gate = C.uintptr_t(uintptr(unsafe.Pointer(&e.state.gate)))
	if told.kind == C.HL_EVENT_DONE {
		e.untold++
	}
	q.waiting.Push(event{told: told, ep: e})
	e.iface.ring()
}

func (q *events) done(e *ep, then callback, buffer uintptr, size uint64, err error) {
	if then != (callback{}) {
		q.of(e, C.struct_hl_uct_event{kind: C.HL_EVENT_DONE, status: C.int(statusOf(err)), buffer: C.uintptr_t(buffer), size: C.size_t(size), callback: then})
	}
}

func (q *events) failure(e *ep, err error) {
	q.of(e, C.struct_hl_uct_event{kind: C.HL_EVENT_FAILURE, status: C.int(statusOf(err))})
}

func (q *events) hand(to *port) (count int) {
	for q.waiting.Len() > 0 && (count < len(to.events) || q.waiting.At(0).isMarker) {
		next := q.waiting.Pop()
		switch q.handed = append(q.handed, next); {
		case next.isMarker:
			next.from.answer(next.receive)
			continue
		case next.from != nil:
			next.from.peer.unread--
		case next.drained != nil:
			next.drained.peer.unread--
		case next.told.kind == C.HL_EVENT_DONE:
			next.ep.untold--
		}
		to.events[count] = next.told
		count++
	}
	return count
}

// settle takes back what the shim has finished with.
func (q *events) settle() {
	for i := range q.handed {
		q.handed[i].forget()
	}
	q.handed = q.handed[:0]
}

func (v *event) forget() {
	if v.from != nil {
		v.from.takeBack()
	} else if v.drained != nil {
		v.drained.draining--
		v.drained.freeIfUnused()
	}
	*v = event{}
}

// discard drops some of the events that wait.
func (q *events) discard(unwanted func(*event) bool) {
	for range q.waiting.Len() {
		v := q.waiting.Pop()
		if !unwanted(&v) {
			q.waiting.Push(v)
			continue
		}
		dropGet(v.told.callback, uintptr(v.told.buffer))
		v.forget()
	}
}

// dropGet frees the buffer of a get that will never be unpacked.
func dropGet(then callback, buffer uintptr) {
	if then.unpacker != 0 {
		release(cabi.BytesAt(buffer, 1))
	}
}

func (q *events) isBusy() bool { return q.waiting.Len()+len(q.handed) > 0 }

// scratch returns what the shim has packed.
func scratch(p *port, size int) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(p.scratch)), size)
}

// keepScratch gives the shim another buffer, and returns the one that it had.
func keepScratch(p *port) []byte {
	kept := scratch(p, maxMessage)
	p.scratch = (*C.char)(unsafe.Pointer(&allocate(maxMessage)[0]))
	return kept
}
