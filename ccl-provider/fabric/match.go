package fabric

import (
	"cmp"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/core/endpoint"
	"github.com/hetlink/hetlink/internal/fifo"
)

// maxUnexpected bounds the bytes that wait for their receives. Beyond it, or
// beyond maxQueued messages, a sender's next one stays in its channel.
const maxUnexpected = 32 << 20

// maxRoomy of those messages may lie in the room of an earlier, longer one, which that bound does not count.
const maxRoomy = 256

// message has arrived: whole if it is short, and otherwise as an offer.
type message struct {
	header
	from    *inbound
	offered bool
	bytes   []byte
}

var spareMessages cabi.Spares[message]

// matcher pairs messages with receives, each in their order.
type matcher struct {
	directed   bool
	posted     fifo.Queue[operation]
	unexpected fifo.Queue[*message]
	claimed    map[uintptr]*message // by the context of the peek
	held       int                  // bytes
}

func (m *matcher) fits(op *operation, msg *message) bool {
	tagged := op.flags&flagTagged != 0
	return tagged == (msg.bits&bitTagged != 0) && (!tagged || (op.tag^msg.tag)&^op.ignore == 0) &&
		(!m.directed || op.peer == nil || op.peer == msg.from.peer)
}

// arrive reports whether the message was taken. Its bytes are good only until then.
func (e *ep) arrive(msg *message) bool {
	for i := range e.posted.Items() {
		if e.fits(&e.posted.Items()[i], msg) {
			e.deliver(e.posted.Take(i), msg)
			return true
		}
	}
	if e.unexpected.Len() >= maxQueued || e.held+len(msg.bytes) > maxUnexpected {
		return false
	}
	kept := spareMessages.Get()
	if e.unexpected.Len() >= maxRoomy {
		kept.bytes = nil
	}
	*kept = message{msg.header, msg.from, msg.offered, append(kept.bytes[:0], msg.bytes...)}
	e.held += len(kept.bytes)
	e.unexpected.Push(kept)
	return true
}

func (e *ep) receive(op operation) error {
	peeks := op.flags&flagPeek != 0
	if op.flags&flagClaim != 0 && !peeks {
		msg := e.claimed[op.context]
		if msg == nil {
			return invalid("no message was claimed with this context")
		}
		delete(e.claimed, op.context)
		e.take(op, msg)
		return nil
	}
	if peeks {
		e.progress()
	}
	switch i := slices.IndexFunc(e.unexpected.Items(), func(msg *message) bool { return e.fits(&op, msg) }); {
	case i >= 0 && (!peeks || op.flags&flagDiscard != 0):
		e.take(op, e.unexpected.Take(i))
	case i >= 0:
		msg := e.unexpected.At(i)
		if op.flags&flagClaim != 0 {
			e.claimed[op.context] = e.unexpected.Take(i)
		}
		op.buffer, op.size = 0, msg.size
		e.complete(msg.completion(op))
	case e.lost[op.peer] != nil:
		e.fail(op, e.lost[op.peer])
	case peeks:
		e.fail(op, unix.ENOMSG)
	case e.posted.Len() >= maxQueued:
		return unix.EAGAIN
	default:
		e.posted.Push(op)
		// Only a channel shows that a peer has gone.
		if p := op.peer; e.directed && p != nil && e.to[p] == nil && !e.hearsFrom(p) {
			e.outboundTo(p)
		}
	}
	return nil
}

// take delivers a message that was unexpected.
func (e *ep) take(op operation, msg *message) {
	e.held -= len(msg.bytes)
	e.deliver(op, msg)
	msg.from = nil
	spareMessages.Put(msg)
}

func (msg *message) completion(op operation) completion {
	c := completion{operation: op, source: msg.from.peer.number}
	c.size, c.tag, c.data = min(op.size, msg.size), msg.tag, msg.data
	c.flags = op.flags&^flagData | bitIf(msg.bits&bitData != 0, flagData)
	if msg.size > op.size {
		c.overflow, c.err = msg.size-op.size, errTruncated
	}
	return c
}

func (e *ep) deliver(op operation, msg *message) {
	wanted := min(op.size, msg.size)
	if op.flags&flagDiscard != 0 {
		op.buffer, op.size, op.memory, wanted = 0, msg.size, endpoint.Buffer{}, 0
	}
	c := msg.completion(op)
	if msg.offered {
		msg.from.take(msg.header, wanted, c)
		return
	}
	if err := op.memory.Store(msg.bytes[:wanted]); err != nil {
		c.err, msg.bytes = err, nil // the GPU may yet read them
	}
	e.complete(c)
}

// cancel leaves alone what is under way, which then completes as usual.
func (e *ep) cancel(context uintptr) {
	if i := slices.IndexFunc(e.posted.Items(), func(op operation) bool { return op.context == context }); i >= 0 {
		e.fail(e.posted.Take(i), unix.ECANCELED)
	}
}

// transfer is the payload of a long message, which is offered or taken.
type transfer struct {
	endpoint.Request
	end    *endpoint.Endpoint
	result completion
	offers *int // that count it, if it is one
}

func (e *ep) newTransfer(end *endpoint.Endpoint, result completion) *transfer {
	t := e.spare.Get()
	if t.end == nil {
		endpoint.OnDone(&t.Request, func() { e.ended.Add(t) })
	}
	t.end, t.result, t.offers = end, result, nil
	return t
}

func (e *ep) settle(t *transfer) {
	if t.result.err = cmp.Or(t.end.Blame(t.Err()), t.result.err); t.offers != nil {
		*t.offers--
	}
	e.complete(t.result)
	e.spare.Put(t)
}
