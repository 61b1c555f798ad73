package ucxtl

// #include <stdlib.h>
// #include "call.h"
import "C"

import (
	"context"
	"sync/atomic"
	"unsafe"

	"github.com/hetlink/hetlink/core/endpoint"
	"github.com/hetlink/hetlink/internal/logging"
)

// shortcut lets the shims of two interfaces on one host pass short active messages through shared memory, without
// entering Go. It lies beside a connection, and shim/shortcut.c says how the two stay in order. Go decides when it is used:
//
//   - The receiver opens it while its worker polls that connection and has not armed. Otherwise the sender takes the connection, whose link wakes the worker.
//   - The shim leaves Go out of a progress call while every line that is polled has a shortcut, and nothing is due.
//
// A connection without one has nil.
type shortcut struct {
	shim    *C.struct_hl_uct_shortcut
	memory  *endpoint.Shared
	isOpen  bool
	counted [2]uint64 // bytes sent and received that are in the metrics
}

func word(p *C.uint64_t) *atomic.Uint64 { return (*atomic.Uint64)(unsafe.Pointer(p)) }

// makeShortcut is for both ends of a new connection. If one fails it never opens its half, and so the other does without too.
func makeShortcut(ctx context.Context, end *endpoint.Endpoint, dialed bool) *shortcut {
	memory, err := end.Share(ctx, 2*C.sizeof_struct_hl_uct_queue, dialed)
	if err != nil {
		logging.Log.Info("short active messages take the connection", "cause", err)
	}
	if memory == nil {
		return nil
	}
	s := &shortcut{shim: (*C.struct_hl_uct_shortcut)(C.calloc(1, C.sizeof_struct_hl_uct_shortcut)), memory: memory}
	queues := (*[2]C.struct_hl_uct_queue)(unsafe.Pointer(&memory.Bytes[0]))
	if s.shim.out, s.shim.in = &queues[0], &queues[1]; !dialed {
		s.shim.out, s.shim.in = s.shim.in, s.shim.out
	}
	return s
}

// announce comes before each message on the connection.
func (s *shortcut) announce() {
	if s != nil {
		word(&s.shim.out.messages).Store(word(&s.shim.messages).Add(1))
	}
}

// announceAccess has the peer's worker poll the link, since that serves a put or a get sooner than its thread would.
func (s *shortcut) announceAccess() {
	if s != nil {
		word(&s.shim.out.accesses).Add(1)
	}
}

// hasCellBefore reports whether the shim has yet to read one that was sent before the connection's nth message, or may have. Any thread may ask.
func (s *shortcut) hasCellBefore(n int) bool {
	if s == nil {
		return false
	}
	consumed := word(&s.shim.consumed)
	next := consumed.Load()
	cell := &s.shim.in.cells[next%C.HL_UCT_CELLS]
	due := atomic.LoadUint32((*uint32)(&cell.number)) == uint32(next+1) && int32(uint32(cell.messages)-uint32(n)) <= 0
	return due || consumed.Load() != next // the shim is reading, and the cell may be a later one already
}

// setOpen tells the sender whether anybody looks. After closing it, the caller must look once more.
func (s *shortcut) setOpen(open bool) {
	if s != nil && s.isOpen != open {
		s.isOpen = open
		word(&s.shim.in.open).Store(uint64(bitIf(open, 1)))
	}
}

// account adds to the metrics, and reports whether the shim has used the shortcut since the last time.
func (s *shortcut) account() bool {
	now := [2]uint64{word(&s.shim.sent).Load(), word(&s.shim.received).Load()}
	if now == s.counted {
		return false
	}
	s.memory.Count(now[0]-s.counted[0], now[1]-s.counted[1])
	s.counted = now
	return true
}

// free comes once the shim can no longer reach it.
func (s *shortcut) free() {
	if s != nil {
		s.account()
		s.memory.Close()
		C.free(unsafe.Pointer(s.shim))
	}
}

// drain has the shim read the cells that come before the connection's next message, if there are any.
func (c *connection) drain() {
	if c.shortcut.hasCellBefore(c.next) {
		c.peer.iface.drain(c)
	}
}

// closeShortcut also has a cell read that came just before.
func (c *connection) closeShortcut() {
	if c.shortcut.setOpen(false); !c.ended && c.shortcut.hasCellBefore(c.next) {
		c.stir()
	}
}

// due has the shim's next progress call enter Go.
func (i *iface) due() {
	if due := i.dueAt.Load(); due.Load() == 0 {
		due.Store(1)
	}
}

// lingers is how many progress calls enter Go after one that had work, since more often follows.
const lingers = 64

// publish ends a progress call. It tells the shim which shortcuts to poll, and whether that is all there is to do.
func (i *iface) publish() {
	if i.lively--; i.isBusy() {
		i.lively = lingers
	}
	quiet, count := true, 0
	for _, l := range i.hot {
		c := l.connection
		if c == nil || c.shortcut == nil {
			quiet = false
			continue
		}
		if c.shortcut.account() {
			l.idle = 0
		}
		if now := C.uint64_t(word(&c.shortcut.shim.in.accesses).Load()); now != c.shortcut.shim.accesses {
			c.shortcut.shim.accesses, i.lively = now, lingers
		}
		if c.shortcut.setOpen(!i.armed.Load()); i.waiting.Len() == 0 {
			c.shortcut.shim.handled = C.uint64_t(c.next)
		}
		i.port.shortcuts[count], count, quiet = c.shortcut.shim, count+1, quiet && c.held == nil
	}
	if i.port.polled = C.int(count); !quiet || i.lively > 0 {
		i.due()
	}
}
