package ncclnet

// #include <stdlib.h>
// #include "call.h"
import "C"

import (
	"context"
	"fmt"
	"maps"
	"math"
	"math/bits"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/core"
	"github.com/hetlink/hetlink/core/endpoint"
)

const (
	maxGroup   = C.HL_NET_GROUP
	maxMessage = 1 << 40
	// closeWait is how long a close waits for the peer before it carries on in
	// the background. NCCL's abort closes connections too, and must not hang.
	closeWait = 50 * time.Millisecond
)

var errInFlight = fmt.Errorf("%w: the connection was given up with requests in flight", core.ErrRemote)

// connection is a send comm or a receive comm.
type connection struct {
	*endpoint.Channel
	end      *endpoint.Endpoint
	shared   *C.struct_hl_connection
	sending  bool
	reported atomic.Bool

	mu         sync.Mutex
	requests   []*request // by slot, as far as slots have been needed
	regions    map[uintptr]region
	lingering  []region // released, but a request may be using it
	lastRegion uintptr
	recent     [maxGroup - 1]C.int
}

var connections cabi.Handles[connection]

// request is Go's side of a slot.
type request struct {
	slot    *C.struct_hl_slot
	parts   []*endpoint.Message // one for each message, made as needed
	waiting atomic.Int32        // parts that have yet to complete. It also shows the race detector the order that C's state gives
	buffers [maxGroup][]byte
	tags    [maxGroup]C.int
}

func establish(c *call, end *endpoint.Endpoint, sending bool) {
	conn := &connection{Channel: end.Messages(), end: end, sending: sending, regions: map[uintptr]region{}}
	conn.shared = (*C.struct_hl_connection)(C.calloc(1, C.sizeof_struct_hl_connection))
	conn.shared.handle = C.uintptr_t(connections.Add(conn))
	*(**C.struct_hl_connection)(c.out) = conn.shared
	say(c, "%s on lane %s", conn, conn.Lane().Name)
}

func (conn *connection) String() string {
	if conn.sending {
		return "sending to " + conn.Peer()
	}
	return "receiving from " + conn.Peer()
}

// failure names the peer. NCCL may ask about every request, and is told once.
func (conn *connection) failure(err error) error {
	if conn.reported.Swap(true) {
		return quiet{err}
	}
	return fmt.Errorf("%s: %w", conn, err)
}

func (r *request) state() *atomic.Int32 { return (*atomic.Int32)(unsafe.Pointer(&r.slot.state)) }

// inFlight counts a failed request too: other messages of its group may not have ended.
func (r *request) inFlight() bool {
	state := r.state().Load()
	return state == C.HL_SLOT_BUSY || state == C.HL_SLOT_FAILED
}

// take returns a request whose slot is free, or nil.
func (conn *connection) take() *request {
	for _, r := range conn.requests {
		if r.state().Load() == C.HL_SLOT_FREE {
			return r
		}
	}
	limit := C.HL_NET_REQUESTS
	if conn.sending {
		limit *= maxGroup
	}
	if len(conn.requests) == limit {
		return nil
	}
	r := &request{slot: &conn.shared.slots[len(conn.requests)]}
	r.slot.connection = conn.shared
	conn.requests = append(conn.requests, r)
	return r
}

// post starts a send or a receive. With no free slot, NCCL is told to call again.
func (conn *connection) post(c *call) error {
	*(*uintptr)(c.out) = 0
	if conn.sending != (c.verb == C.HL_NET_SEND) {
		return cabi.Invalid("this connection is for %s", conn)
	}
	conn.mu.Lock()
	defer conn.mu.Unlock()
	r := conn.take()
	if r == nil {
		return nil
	}
	if err := r.load(c); err != nil {
		return err
	}
	r.state().Store(C.HL_SLOT_BUSY)
	var err error
	if conn.sending {
		r.parts[0].Eager = true
		err = conn.Send(r.parts[0], r.buffers[0], conn.label(r.tags[0]))
	}
	for i := 0; !conn.sending && i < int(c.count) && err == nil; i++ {
		r.parts[i].Watched = c.watched != 0
		var only []byte // in a group, the sender cannot be told where a message goes
		if c.count == 1 {
			only = r.buffers[0]
		}
		err = conn.Receive(r.parts[i], only)
	}
	if err != nil {
		r.state().Store(C.HL_SLOT_FAILED)
		return conn.failure(err)
	}
	*(**C.struct_hl_slot)(c.out) = r.slot
	return nil
}

func (r *request) load(c *call) error {
	if c.count < 1 || c.count > maxGroup {
		return cabi.Invalid("a receive has 1 to %d buffers, not %d", maxGroup, c.count)
	}
	r.waiting.Swap(int32(c.count))
	buffers, sizes := unsafe.Slice((*uintptr)(unsafe.Pointer(c.buffers)), c.count), unsafe.Slice(c.sizes, c.count)
	for i, size := range sizes {
		if size > maxMessage || (size > 0 && buffers[i] < 4096) {
			return cabi.Invalid("%d bytes at %#x are not a buffer", int64(size), buffers[i])
		}
		r.buffers[i] = cabi.BytesAt(buffers[i], uint64(size))
	}
	copy(r.tags[:], unsafe.Slice(c.numbers, c.count))
	r.slot.count = c.count
	for len(r.parts) < int(c.count) {
		r.parts = append(r.parts, r.newPart(len(r.parts)))
	}
	return nil
}

// newPart returns the request for the message at one position in the group.
func (r *request) newPart(position int) *endpoint.Message {
	chosen := 0
	return &endpoint.Message{
		Choose: func(label uint64) (buffer []byte, err error) {
			chosen, err = r.match(position, label)
			return r.buffers[chosen], err
		},
		OnDone: func(part *endpoint.Message) {
			r.slot.sizes[chosen] = C.int32_t(min(part.Size(), math.MaxInt32))
			if failed, left := part.Err() != nil, r.waiting.Add(-1); failed {
				r.state().Store(C.HL_SLOT_FAILED)
			} else if left == 0 {
				r.state().CompareAndSwap(C.HL_SLOT_BUSY, C.HL_SLOT_DONE)
			}
		},
	}
}

// label is NCCL's tag, and above it a bit for each of the last few messages
// that had the same one. Messages may start to arrive in any order, so that is
// how equal tags in one group find their buffers in the order of their sends.
func (conn *connection) label(tag C.int) uint64 {
	label := uint64(uint32(tag))
	for age, earlier := range conn.recent {
		if earlier == tag {
			label |= 1 << (32 + age)
		}
	}
	copy(conn.recent[1:], conn.recent[:])
	conn.recent[0] = tag
	return label
}

// match returns which buffer a message fills.
func (r *request) match(position int, label uint64) (int, error) {
	tags, tag := r.tags[:r.slot.count], C.int(label)
	skip := bits.OnesCount64(label >> 32 & (1<<position - 1))
	for i := range tags {
		if tags[i] == tag {
			if skip--; skip < 0 {
				return i, nil
			}
		}
	}
	return 0, fmt.Errorf("%w: a message with tag %d was sent to a receive that has no free buffer for it, of tags %v", core.ErrUsage, tag, tags)
}

// close returns once nothing will touch NCCL's buffers or the slots again.
func (conn *connection) close() {
	conn.mu.Lock()
	defer conn.mu.Unlock()
	connections.Remove(uintptr(conn.shared.handle))
	for _, r := range conn.requests {
		if conn.sending && r.inFlight() {
			conn.Abort(errInFlight)
		}
	}
	closed := make(chan struct{})
	go func() {
		defer close(closed)
		_ = conn.end.Close(context.Background()) // whatever went wrong, the peer's requests report it
	}()
	if !conn.sending {
		<-conn.Done()
	}
	select {
	case <-closed:
	case <-time.After(closeWait):
	}
	for _, r := range slices.AppendSeq(conn.lingering, maps.Values(conn.regions)) {
		r.release()
	}
	C.free(unsafe.Pointer(conn.shared))
}
