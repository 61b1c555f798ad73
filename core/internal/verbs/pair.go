package verbs

/*
#include <stdint.h>

typedef uintptr_t word;
typedef struct {
    word post_send, post_receive, notify, poll, pair, queue;
    word sends, receives, completions;
    int room, arm;
} hl_step;

// One crossing does all that is due. It returns the completions, or minus an errno.
static int hl_verbs_step(word address) {
    hl_step *s = (hl_step *)address;
    word refused;
    int code = 0;
    if (s->receives) code = ((int (*)(word, word, word *))s->post_receive)(s->pair, s->receives, &refused);
    if (s->sends && !code) code = ((int (*)(word, word, word *))s->post_send)(s->pair, s->sends, &refused);
    if (s->arm && !code) code = ((int (*)(word, int))s->notify)(s->queue, 0);
    if (code) return code < 0 ? code : -code;
    return ((int (*)(word, int, word))s->poll)(s->queue, s->room, s->completions);
}
*/
import "C"

import (
	"errors"
	"fmt"
	"math/bits"
	"runtime"

	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/core/internal/gpu/driver"
)

// The limits of a Pair.
const (
	SendDepth    = 256
	ReceiveDepth = 64
	Batch        = 32 // sends between two steps
)

const (
	notReadyForEver = 7
	notReadyPause   = 12 // 0.64 ms
)

// ErrUnanswered means that the NIC has given up on the peer's.
var ErrUnanswered = errors.New("the peer's NIC does not answer")

// Pair is a reliable-connected queue pair with a completion queue of its own.
// Work is gathered until the next Step. One goroutine may use it at a time.
type Pair struct {
	Number uint32

	device   *Device
	port     uint8
	inline   uint32
	step     C.hl_step
	sending  int
	sends    [Batch]sendRequest
	sent     [Batch]Span
	offering int
	receives [ReceiveDepth]receiveRequest
	offered  [ReceiveDepth]Span
	done     [ReceiveDepth]Completion
}

// NewPair returns a pair on which receives may be posted. Its peer gets the given access to the domain's memory.
// After a Step that arms it, the next completion rings the bell.
func (d Domain) NewPair(port uint8, pkey uint16, access Access, bell func()) (_ *Pair, err error) {
	p, context := &Pair{device: d.Device, port: port}, at[contextHead](d.context)
	p.step = C.hl_step{
		post_send: C.word(context.postSend), post_receive: C.word(context.postReceive), notify: C.word(context.notify), poll: C.word(context.poll),
		completions: C.word(driver.Ptr(&p.done)), room: C.int(len(p.done)),
	}
	defer func() {
		if err != nil {
			p.Close()
		}
	}()
	queue, err := createQueue.Make(d.context, SendDepth+ReceiveDepth, 0, d.channel, 0)
	if p.step.queue = C.word(queue); err != nil {
		return nil, err
	}
	d.mu.Lock()
	d.bells[queue] = bell
	d.mu.Unlock()
	var pair uintptr
	for _, room := range []uint32{220, 64, 0} { // no call tells how much a NIC takes inline
		request := &pairRequest{
			sendQueue: queue, receiveQueue: queue, sends: SendDepth, receives: ReceiveDepth, sendParts: 1, receiveParts: 1, inline: room, kind: reliableConnected,
		}
		if pair, err = createPair.Make(d.handle, driver.Ptr(request)); err == nil {
			p.inline = request.inline
			break
		}
	}
	if p.step.pair = C.word(pair); err != nil {
		return nil, err
	}
	p.Number = at[pairHead](pair).number
	if err = p.modify(&pairAttributes{state: stateInit, port: port, pkey: pkey, access: uint32(access)}, toInit); err != nil {
		return nil, err
	}
	return p, nil
}

func (p *Pair) modify(a *pairAttributes, mask uintptr) error {
	defer runtime.KeepAlive(a)
	return check(modifyPair, uintptr(p.step.pair), driver.Ptr(a), mask)
}

// ECE returns what the pair supports or, once it is connected, what it uses.
func (p *Pair) ECE() ECE {
	e := new(ECE)
	if !queryECE.Exists() || queryECE.Status(uintptr(p.step.pair), driver.Ptr(e)) != 0 {
		return ECE{}
	}
	return *e
}

// SetECE comes before Connect. It reports false for none, and for another vendor's.
func (p *Pair) SetECE(e ECE) bool {
	defer runtime.KeepAlive(&e)
	return e.Vendor != 0 && setECE.Exists() && setECE.Status(uintptr(p.step.pair), driver.Ptr(&e)) == 0
}

// Route leads to another pair.
type Route struct {
	Pair         uint32
	OwnPSN, PSN  uint32 // where each side's packet numbers start
	LID          uint16
	GID          [16]byte
	Global       bool // the GID is needed
	OwnGID       uint8
	MTU, Traffic uint8
	Level        uint8 // of service
	Timeout      uint8 // a packet goes again after 4.096 us times 2 to this power
	Retries      uint8
}

// Connect makes the pair ready to send.
func (p *Pair) Connect(r Route) error {
	a := &pairAttributes{
		state: stateReceiving, mtu: int32(r.MTU), peer: r.Pair, receivePSN: r.PSN, peerReads: 1, rnrTimer: notReadyPause, lid: r.LID, level: r.Level, routePort: p.port,
	}
	if r.Global {
		a.global, a.gid, a.gidIndex, a.hops, a.class = 1, r.GID, r.OwnGID, 255, r.Traffic
	}
	if err := p.modify(a, toReceiving); err != nil {
		return err
	}
	return p.modify(&pairAttributes{state: stateSending, sendPSN: r.OwnPSN, timeout: r.Timeout, retries: r.Retries, notReadyRetries: notReadyForEver, reads: 1}, toSending)
}

// Work is a send, a write or a read.
type Work struct {
	Opcode
	ID        uint64
	Span      Span
	Signaled  bool   // it gives a completion even if it succeeds
	Immediate uint32 // of a send, which must be from the host's memory
	Address   uint64 // the peer's
	Key       uint32
}

// Gathered returns how much work waits for the next Step.
func (p *Pair) Gathered() int { return p.sending }

// Post adds to the batch.
func (p *Pair) Post(w Work) {
	r := &p.sends[p.sending]
	p.sent[p.sending] = w.Span
	*r = sendRequest{
		id: w.ID, span: driver.Ptr(&p.sent[p.sending]), spans: int32(min(w.Span.Length, 1)),
		opcode: uint32(w.Opcode), immediate: bits.ReverseBytes32(w.Immediate), address: w.Address, key: w.Key,
	}
	if w.Signaled {
		r.flags |= signaled
	}
	if w.Opcode == Send && w.Span.Length > 0 && w.Span.Length <= p.inline {
		r.flags |= inline
	}
	if p.sending++; p.sending == 1 {
		p.step.sends = C.word(driver.Ptr(r))
	} else {
		p.sends[p.sending-2].next = driver.Ptr(r)
	}
}

// Receive offers room for one send. It is posted before the batch's work.
func (p *Pair) Receive(id uint64, room Span) {
	r := &p.receives[p.offering]
	p.offered[p.offering] = room
	*r = receiveRequest{id: id, next: uintptr(p.step.receives), span: driver.Ptr(&p.offered[p.offering]), spans: 1}
	p.step.receives = C.word(driver.Ptr(r))
	p.offering++
}

// Step posts the batch, and returns completions that are good until the next Step. More reports that there may be others.
func (p *Pair) Step(arm bool) (done []Completion, more bool, err error) {
	if p.step.arm = 0; arm {
		p.step.arm = 1
	}
	n := int(C.hl_verbs_step(C.word(driver.Ptr(&p.step))))
	p.step.sends, p.step.receives, p.sending, p.offering = 0, 0, 0, 0
	if n < 0 {
		return nil, false, fmt.Errorf("%s refused work: %w", p.device.Name, unix.Errno(-n))
	}
	return p.done[:n], n == len(p.done), nil
}

// Err returns why the work failed. The pair is then of no more use.
func (c *Completion) Err() error {
	switch c.status {
	case 0:
		return nil
	case statusRetriesExceeded:
		return ErrUnanswered
	}
	return fmt.Errorf("the queue pair failed: %s", statusText.Text(uintptr(c.status)))
}

// Immediate returns what came with a receive.
func (c *Completion) Immediate() uint32 { return bits.ReverseBytes32(c.immediate) }

// Close returns once the NIC no longer touches any memory for the pair.
func (p *Pair) Close() {
	if p.step.pair != 0 {
		destroyPair.Status(uintptr(p.step.pair))
	}
	if p.step.queue != 0 {
		p.device.mu.Lock()
		delete(p.device.bells, uintptr(p.step.queue)) // before another queue can get its address
		p.device.mu.Unlock()
		destroyQueue.Status(uintptr(p.step.queue))
	}
}
