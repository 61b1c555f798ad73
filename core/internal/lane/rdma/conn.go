package rdma

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/spin"
	"github.com/hetlink/hetlink/core/internal/verbs"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/sys"
)

// A connection's memory is slots: for receives, for sends, and for the probe.
const (
	firstSend = verbs.ReceiveDepth
	probeIn   = firstSend + wire.SendWindow
	probeOut  = probeIn + 1
	slotCount = probeOut + 1
)

const (
	burst = verbs.Batch / 2 // slots that one call copies
	// One piece of work in so many gives a completion, which stands for those before it.
	signalEvery = 32
	// mostPlaced bytes in flight make a connection report "no room", so that the next chunk goes to another.
	mostPlaced = 1 << 20
	// lastSends is how long Close waits for what was written to leave.
	lastSends = 200 * time.Millisecond
	// isSent marks an id that holds a write's length and then the count of work so far. Others are slots.
	isSent = 1 << 63
	// followsWrite is the lowest bit of an immediate, for a send after a write to a GPU. The credit is above it.
	followsWrite = 1
)

var errOverrun = errors.New("the peer ignored its credit")

// conn is a lane.Conn, a lane.Remote and a lane.Placer on one queue pair. Its bytes travel
// as sends, which are read only after their completion, and which follow any
// writes before them. So a notice cannot overtake its data.
//
// Each send says how many of the peer's have been read, which is the peer's credit.
type conn struct {
	port               *Port
	peer               *peer
	domain             *domain
	aimed              verbs.Work // the writer's, as is the next
	aimedAtGPU         bool
	peerDomain         uint32
	socket             *sys.Socket
	ended              atomic.Pointer[error] // the socket has
	readable, writable lane.Bell

	mu             sync.Mutex
	pair           *verbs.Pair // nil once halted
	slots          pinned
	probeMemory    verbs.Memory
	failed         error
	completions    uint64
	posted, reaped uint32 // pieces of work
	placed         uint32 // bytes in flight
	sent, credit   uint32 // sends; of those, read by the peer
	nextSlot       uint8
	arrived, read  uint32 // the peer's sends
	told           uint32 // of those read, how many it knows of
	inbox          [verbs.ReceiveDepth]unread
	wroteToGPU     bool // since the last send with bytes
	flusher        flusher
}

type unread struct {
	slot       int
	bytes      []byte
	needsFlush bool
}

func (s *conn) slot(n int) []byte { return s.slots.Bytes[n*wire.SendSize:][:wire.SendSize] }

func (s *conn) offer(slot int) {
	s.pair.Receive(uint64(slot), s.slots.span(slot*wire.SendSize, wire.SendSize))
}

func (s *conn) ring() {
	s.readable.Ring()
	s.writable.Ring()
}

// post adds to the batch. The caller holds mu.
func (s *conn) post(w verbs.Work) {
	s.posted++
	if w.ID = isSent | uint64(s.posted); w.Opcode == verbs.Write {
		w.ID, w.Signaled, s.placed = w.ID|uint64(w.Span.Length)<<32, true, s.placed+w.Span.Length
	} else {
		w.Immediate, s.told = w.Immediate|s.read<<1, s.read
	}
	w.Signaled = w.Signaled || s.posted%signalEvery == 0
	if s.pair.Post(w); s.pair.Gathered() == verbs.Batch {
		s.step(false)
	}
}

// step posts the batch and takes all completions. The caller holds mu.
func (s *conn) step(arm bool) {
	for more, arms := true, arm; more && s.failed == nil; arms = false {
		var done []verbs.Completion
		done, more, s.failed = s.pair.Step(arms)
		for i := 0; i < len(done) && s.failed == nil; i++ {
			s.completions++
			if err := s.complete(&done[i]); err != nil {
				s.fail(err)
			}
		}
	}
	if s.failed == nil && s.flusher.isDue() {
		s.flush(arm)
	}
}

// fail is for a caller that holds mu.
func (s *conn) fail(err error) {
	if s.failed == nil {
		s.failed = fmt.Errorf("%s: %w", s.port.Name, err)
	}
}

// abandon is fail for anybody else.
func (s *conn) abandon(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.fail(err)
	s.ring()
}

func (s *conn) complete(c *verbs.Completion) error {
	if err := c.Err(); err != nil {
		return err
	}
	if c.ID&isSent != 0 {
		s.reaped, s.placed = uint32(c.ID), s.placed-uint32(c.ID&^isSent>>32)
		return nil
	}
	more := (c.Immediate()&^followsWrite - s.credit<<1) >> 1
	if more > s.sent-s.credit || (c.Length > 0 && s.arrived-s.told >= wire.SendWindow) {
		return errOverrun
	}
	if s.credit += more; c.Length == 0 {
		s.offer(int(c.ID))
		return nil
	}
	needsFlush := c.Immediate()&followsWrite != 0 && s.domain.unordered.Load() != nil
	s.inbox[s.arrived%verbs.ReceiveDepth] = unread{int(c.ID), s.slot(int(c.ID))[:c.Length], needsFlush}
	s.arrived++
	s.flusher.wanted = s.flusher.wanted || needsFlush
	return nil
}

func (s *conn) mayRead() bool {
	return s.read != s.arrived && !s.inbox[s.read%verbs.ReceiveDepth].needsFlush
}

// hasRoom keeps enough of the send queue for the credit that a reader may have to give.
func (s *conn) hasRoom() bool { return s.posted-s.reaped < verbs.SendDepth/2 }

func (s *conn) gone() error {
	if err := s.ended.Load(); err != nil {
		return *err
	}
	return nil
}

func (s *conn) TryRead(a, b []byte) (n int, _ error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.mayRead() {
		gone := s.gone() // before the completions: the last bytes precede the end
		if s.step(false); s.read == s.arrived {
			return 0, cmp.Or(s.failed, gone)
		} else if !s.mayRead() { // without its flush the rest has not arrived, and comes again
			return 0, s.failed
		}
	}
	for last := s.read + burst; s.mayRead() && s.read != last && len(a)+len(b) > 0; {
		if len(a) == 0 {
			a, b = b, nil
		}
		next := &s.inbox[s.read%verbs.ReceiveDepth]
		copied := copy(a, next.bytes)
		if a, next.bytes, n = a[copied:], next.bytes[copied:], n+copied; len(next.bytes) > 0 {
			continue
		}
		if s.read++; s.failed == nil {
			s.offer(next.slot)
		}
	}
	if s.read-s.told >= wire.CreditEvery && s.failed == nil {
		s.post(verbs.Work{Opcode: verbs.Send})
		s.step(false)
	}
	return n, nil
}

func (s *conn) TryWrite(a, b []byte) (n int, _ error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	mayWrite := func() bool { return s.failed == nil && s.sent-s.credit < wire.SendWindow && s.hasRoom() }
	if !mayWrite() {
		s.step(false)
	}
	if err := cmp.Or(s.failed, s.gone()); err != nil {
		return 0, err
	}
	for last := s.sent + burst; s.sent != last && len(a)+len(b) > 0 && mayWrite(); {
		// The peer has read what this slot held before, so the NIC has no more need of it.
		slot := firstSend + int(s.nextSlot)
		fromA := copy(s.slot(slot), a)
		fromB := copy(s.slot(slot)[fromA:], b)
		a, b, n = a[fromA:], b[fromB:], n+fromA+fromB
		s.sent, s.nextSlot = s.sent+1, (s.nextSlot+1)%wire.SendWindow
		send := verbs.Work{Opcode: verbs.Send, Span: s.slots.span(slot*wire.SendSize, fromA+fromB)}
		if s.wroteToGPU {
			send.Immediate, s.wroteToGPU = followsWrite, false
		}
		s.post(send)
	}
	if n > 0 {
		s.step(false)
	}
	return n, nil
}

func (s *conn) keysTo(from lane.Registration, keys wire.Keys) (local, remote uint32, ok bool) {
	remote, ok = keys.Of(s.peerDomain)
	for _, held := range from.(*region).registrations() {
		if held.domain == s.domain {
			return held.Local, remote, ok
		}
	}
	return 0, 0, false
}

func (s *conn) CanAim(from lane.Registration, keys wire.Keys) bool {
	_, _, ok := s.keysTo(from, keys)
	return ok
}

func (s *conn) Aim(from lane.Registration, part []byte, address uint64, keys wire.Keys, toGPU bool) bool {
	local, remote, ok := s.keysTo(from, keys)
	s.aimed = verbs.Work{Opcode: verbs.Write, Span: verbs.Span{Address: gpu.AddressOf(part), Length: uint32(len(part)), Key: local}, Address: address, Key: remote}
	s.aimedAtGPU = toGPU
	return ok
}

func (*conn) IsUnanswered(err error) bool {
	return errors.Is(err, verbs.ErrUnanswered) || errors.Is(err, ErrDown)
}

func (s *conn) TryPlace() (bool, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	mayPlace := func() bool { return s.placed < mostPlaced && s.hasRoom() }
	if !mayPlace() {
		s.step(false)
	}
	if err := cmp.Or(s.failed, s.gone()); err != nil || !mayPlace() {
		return false, err
	}
	s.post(s.aimed)
	s.wroteToGPU = s.wroteToGPU || s.aimedAtGPU
	return true, nil
}

func (s *conn) UntilRead(try func(uintptr) bool) error { return s.until(s.readable, try) }

func (s *conn) UntilWritten(try func(uintptr) bool) error { return s.until(s.writable, try) }

// until sleeps only if nothing has completed from before try until the queue is armed. Whoever
// takes a later completion, its event rings both bells.
func (s *conn) until(bell lane.Bell, try func(uintptr) bool) error {
	look := func(arm bool) (completions uint64, failed error) {
		s.mu.Lock()
		defer s.mu.Unlock()
		if arm {
			s.step(true)
		}
		return s.completions, s.failed
	}
	for {
		before, failed := look(false)
		if try(0) {
			return nil
		}
		if failed != nil {
			return failed
		}
		if after, failed := look(true); after == before && failed == nil {
			<-bell
		}
	}
}

// Mute has nothing to do: only a sleeper arms the queue.
func (*conn) Mute(bool) {}

// Progress shows nothing pending: the NIC itself gives up on a dead path.
func (*conn) Progress() lane.Progress { return lane.Progress{} }

func (s *conn) Reset() {
	s.socket.Reset()
	s.Halt(false)
}

func (s *conn) Connected() bool { return s.socket.Connected() }

func (s *conn) Halt(drain bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.pair == nil {
		return
	}
	if drain && s.failed == nil {
		var backoff spin.Backoff
		defer backoff.Reset()
		s.post(verbs.Work{Opcode: verbs.Send, Signaled: true})
		for ; s.reaped != s.posted && s.failed == nil && s.gone() == nil && backoff.Waited() < lastSends; backoff.Pause() {
			s.step(false)
		}
	}
	s.pair.Close()
	s.flusher.close()
	s.pair, s.failed, s.read = nil, os.ErrClosed, s.arrived
	s.ring()
}

func (s *conn) free() {
	s.Halt(false)
	s.probeMemory.Close()
	s.slots.close()
	if s.domain != nil {
		s.port.conns.Delete(s)
		s.peer.leave(s.domain)
	}
}

func (s *conn) Close() {
	s.Halt(true)
	s.socket.Close()
	s.free()
}
