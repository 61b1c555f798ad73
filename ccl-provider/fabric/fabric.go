// Package fabric owns the libfabric provider: reliable datagram endpoints that
// match tagged and untagged messages. The C in shim has libfabric's tables, and
// passes each call in as one struct. It calls cabi and endpoint.
//
// An ep, which is libfabric's endpoint, dials one of hetlink's for each peer that it sends to. That carries the header
// of every message, and a short one's bytes. A long one is offered, and taken once its receive has been matched.
package fabric

// #include "call.h"
import "C"

import (
	"errors"
	"fmt"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/core"
	"github.com/hetlink/hetlink/core/endpoint"
	"github.com/hetlink/hetlink/internal/logging"
)

const (
	flagUntagged  = C.HL_FI_MSG
	flagTagged    = C.HL_FI_TAGGED
	flagReceive   = C.HL_FI_RECV
	flagSend      = C.HL_FI_SEND
	flagData      = C.HL_FI_REMOTE_CQ_DATA
	flagPeek      = C.HL_FI_PEEK
	flagClaim     = C.HL_FI_CLAIM
	flagDiscard   = C.HL_FI_DISCARD
	flagReports   = C.HL_FI_COMPLETION
	flagInject    = C.HL_FI_INJECT
	flagArrives   = C.HL_FI_TRANSMIT_COMPLETE
	flagMatches   = C.HL_FI_DELIVERY_COMPLETE | C.HL_FI_MATCH_COMPLETE
	flagSelective = C.HL_FI_SELECTIVE_COMPLETION

	capGPUs     = C.HL_FI_HMEM
	capDirected = C.HL_FI_DIRECTED_RECV

	maxInline = C.HL_FI_INLINE
	maxQueued = C.HL_FI_QUEUE // receives that are posted, long sends to a peer, and messages that are unexpected

	errTruncated = unix.Errno(C.HL_FI_ETRUNC)
	errWaiting   = unix.Errno(C.HL_FI_EAVAIL)
	errUnbound   = unix.Errno(C.HL_FI_EOPBADSTATE)
)

// domain has the one lock for all that was opened in it.
type domain struct{ sync.Mutex }

// object is what a handle stands for: a domain, or a *table, *queue or *ep in one.
type object struct {
	*domain
	is any
}

var objects cabi.Handles[object]

//export hlgo_fabric
func hlgo_fabric(call *C.struct_hl_fi_call) C.int64_t {
	result, err := dispatch(call)
	if err == nil {
		return C.int64_t(result)
	}
	if _, routine := err.(unix.Errno); !routine { //nolint:errorlint // one that is wrapped has something to say
		logging.Report(err)
	}
	return -C.int64_t(errnoOf(err))
}

func errnoOf(err error) unix.Errno {
	if code, bare := err.(unix.Errno); bare { //nolint:errorlint // a system call's code would mislead
		return code
	}
	switch kind := core.Kind(err); {
	case errors.Is(kind, core.ErrArgument):
		return unix.EINVAL
	case errors.Is(kind, core.ErrRemote):
		return unix.EHOSTUNREACH
	}
	return unix.EIO
}

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", core.ErrArgument, fmt.Sprintf(format, args...))
}

func dispatch(call *C.struct_hl_fi_call) (result int, err error) {
	defer cabi.Recover(&err)
	if call.verb == C.HL_FI_OPEN_DOMAIN {
		return int(objects.Add(&object{domain: new(domain)})), nil
	}
	o := objects.Get(uintptr(call.object))
	if o == nil {
		return 0, invalid("a libfabric object was used after it was closed")
	}
	o.Lock()
	defer o.Unlock()
	if call.verb == C.HL_FI_CLOSE {
		objects.Remove(uintptr(call.object))
	}
	switch is := o.is.(type) {
	case *ep:
		return 0, callEndpoint(is, call)
	case *queue:
		return callQueue(o.domain, is, call)
	case *table:
		return callTable(is, call)
	}
	made := &object{domain: o.domain}
	switch call.verb {
	case C.HL_FI_OPEN_TABLE:
		made.is = &table{byName: map[endpoint.Name]*peer{}}
	case C.HL_FI_OPEN_QUEUE:
		made.is = new(queue)
	case C.HL_FI_OPEN_ENDPOINT:
		made.is, err = openEndpoint(o.domain, uint64(call.flags))
	}
	if made.is == nil || err != nil {
		return 0, err
	}
	return int(objects.Add(made)), nil
}

func callEndpoint(e *ep, call *C.struct_hl_fi_call) error {
	switch call.verb {
	case C.HL_FI_POST, C.HL_FI_INJECTION:
		return e.post(operation{
			flags: uint64(call.flags), buffer: uintptr(call.buffer), size: uint64(call.size), context: uintptr(call.context),
			tag: uint64(call.tag), ignore: uint64(call.ignore), data: uint64(call.data), silent: call.verb == C.HL_FI_INJECTION,
		}, uint64(call.peer))
	case C.HL_FI_CANCEL:
		e.cancel(uintptr(call.context))
	case C.HL_FI_NAME:
		*(*endpoint.Name)(call.out) = e.listener.Name()
	case C.HL_FI_BIND:
		other := objects.Get(uintptr(call.other))
		if other == nil || other.domain != e.domain {
			return invalid("an endpoint can be bound only to what is open in its own domain")
		}
		e.bind(other.is, uint64(call.flags))
	case C.HL_FI_CLOSE:
		e.close()
	}
	return nil
}

func callTable(t *table, call *C.struct_hl_fi_call) (int, error) {
	switch call.verb {
	case C.HL_FI_INSERT:
		return t.insert(*(*endpoint.Name)(call.out))
	case C.HL_FI_REMOVE, C.HL_FI_LOOK_UP:
		p, err := t.at(uint64(call.peer))
		if err != nil {
			return 0, err
		}
		if call.verb == C.HL_FI_REMOVE {
			t.peers[call.peer], p.number, t.holes = nil, anyPeer, t.holes+1
		} else {
			*(*endpoint.Name)(call.out) = p.name
		}
	}
	return 0, nil
}

func (c *completion) entry() C.struct_hl_fi_entry {
	return C.struct_hl_fi_entry{
		context: C.uint64_t(c.context), flags: C.uint64_t(c.flags), size: C.uint64_t(c.size), buffer: C.uint64_t(c.buffer),
		data: C.uint64_t(c.data), tag: C.uint64_t(c.tag), overflow: C.uint64_t(c.overflow),
	}
}

func callQueue(d *domain, q *queue, call *C.struct_hl_fi_call) (count int, err error) {
	switch call.verb {
	case C.HL_FI_SIGNAL:
		q.signalled = true
	case C.HL_FI_READ_ERROR:
		if q.failed.Len() == 0 {
			return 0, unix.EAGAIN
		}
		c := q.failed.Pop()
		*(*C.struct_hl_fi_entry)(call.out) = c.entry()
		cabi.CopyString(unsafe.Pointer(call.message), C.HL_FI_ERROR_SIZE, c.explain())
		return int(errnoOf(c.err)), nil
	case C.HL_FI_READ:
		if err := q.await(d, time.Duration(call.timeout)*time.Millisecond, int(call.count)); err != nil {
			return 0, err
		}
		for ; count < int(call.count) && q.done.Len() > 0; count++ {
			c := q.done.Pop()
			entry := c.entry()
			copy(cabi.BytesAt(uintptr(call.buffer)+uintptr(count)*uintptr(call.size), uint64(call.size)), unsafe.Slice((*byte)(unsafe.Pointer(&entry)), unsafe.Sizeof(entry)))
			if call.peers != nil {
				unsafe.Slice(call.peers, call.count)[count] = C.uint64_t(c.source)
			}
		}
	}
	return count, nil
}
