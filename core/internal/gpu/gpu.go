// Package gpu owns the contract between the core and the processors that run
// its work and hold its buffers. The backends live below it and share driver, kernel and copies.
package gpu

import (
	"sync/atomic"
	"unsafe"

	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/mem"
	"github.com/hetlink/hetlink/core/internal/spin"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// Device is one GPU, or the host's CPU.
type Device interface {
	// Info describes the device.
	Info() Info
	// Open returns a queue that works on the wiring's memory. It loads all
	// code too, so that Run never has to.
	Open(Wiring) (Queue, error)
	// NewRouter loads the experts' kernel.
	NewRouter() (Router, error)
	// Use runs f with this device as the calling thread's current one.
	Use(f func()) error
}

// Info describes a device.
type Info struct {
	Vendor  wire.Vendor
	Ordinal int // -1 for the host
	UUID    [16]byte
	FNUZ    bool // its FP8 types are the FNUZ ones
	// SeesPeers says that a running kernel sees what another GPU writes to its
	// memory. Some of AMD's need a flush that only the writer can make.
	SeesPeers bool
	// OrdersWrites says that a kernel sees what a NIC has written to its memory before a completion, without a flush.
	OrdersWrites bool
	// OwnHostMemory says that what no other process shares should come from AllocHost, and not be pinned.
	OwnHostMemory bool
}

// Wiring is the memory through which a queue meets its neighbours and the proxy.
type Wiring struct {
	Status Status
	Ways   int // that launches may use
	// A sized receive on the way FromPrev watches In, the ring's FIFO on InWay, for a collective in place of its send.
	In              FIFO // without a segment when there is only one rank
	InWay, FromPrev work.Way
	// Wary is for ranks that a vendor's library may hand half a result, as it does once
	// any has aborted. Work then looks for Abort and Hold before it starts, so such a rank vouches for nothing.
	Wary bool
	// ByCopies has a GPU do without the kernel; see package copies. The FIFOs are then the host's.
	ByCopies bool
	// Pause lets the proxy work on the thread of a queue that runs there. It
	// then backs off, unless it is given nil.
	Pause func(*spin.Backoff)
	// HasFailed is for a Run that has to wait for peers after all. It is given the backoff of that wait.
	HasFailed func(*spin.Backoff) bool
}

// FIFO is a mem.FIFO, and where a device sees it.
type FIFO struct {
	mem.FIFO
	Address, Data uint64 // of the headers and of the slots
	OnGPU         bool   // the slots are in a GPU's memory, and the segment has only headers
}

// Queue runs launches one after another. Run and Close are called by one thread at a time.
type Queue interface {
	// Run orders a launch with a stream and returns at once; the host's queue ignores the stream and
	// returns when done. Status tells how it fared. If the stream is being captured, Run clears its Serial.
	Run(l *work.Launch, stream Stream) error
	// Check refuses a transfer's buffers as Run would, and launches nothing.
	Check(t work.Transfer, stream Stream) (capturing bool, err error)
	// Replayable reports whether a captured graph may run a launch at any time.
	Replayable() bool
	// Idle reports whether every launch that was started has ended.
	Idle() bool
	// Close waits until the queue is idle and calls unused, which may free the
	// wiring's memory. That is put off while a graph refers to it.
	Close(unused func())
}

// Router runs the experts' kernel. One thread at a time may call it.
type Router interface {
	// Reaches reports whether the kernel can use a buffer at its address. Route checks nothing.
	Reaches(address, size uint64, written bool) bool
	// Route puts a launch on a caller's stream, and orders it with nothing else. The host's ignores the stream and returns when done.
	Route(r *work.Routing, stream uintptr) error
	// Close belongs inside Release.
	Close()
}

// Sharer is a Queue that can share its streams with a vendor's library.
type Sharer interface {
	// Private returns the stream that Own stands for.
	Private() uintptr
}

// Stream is a vendor's stream.
type Stream struct {
	Handle uintptr
	Own    bool // use the queue's private stream instead
	Fork   work.Fork
}

// Bits of Words.Control.
const (
	Abort = 1 << iota // stop waiting, and do nothing further
	Hold              // start nothing until Abort; see Wiring.Wary

	recallAt = iota // from here on they number a recall, while there is one
)

// The values of Words.Mark.
const (
	Running   = 1 + iota // a launch is
	InLibrary            // one has ended whose call goes on
)

// Words is how the proxy and a running launch talk. It is struct status in the kernel.
type Words struct {
	Control atomic.Uint64 // the proxy writes only this
	_       [7]uint64

	Done atomic.Uint64 // serial of the last launch that ended
	// A launch that cannot go on says why, with 1 + the Way, and waits for Abort.
	Starved      atomic.Uint64
	Mismatched   atomic.Uint64 // set after Ours and Theirs
	Ours, Theirs atomic.Uint64 // signatures
	// A receive's signature and, set after it, that of a collective which its sender has gone on to.
	Awaited, Instead atomic.Uint64
	Moved            [work.Vias][2]atomic.Uint64 // bytes sent and received, as they lay in their slots
	// The notices that launches have left to later ones: 1 + the chunk, set after what it must agree with.
	Owed [MaxOwed]struct{ Chunk, Signature atomic.Uint64 }

	Damaged atomic.Uint64 // as Starved, for a packed chunk that cannot be read

	recallFrom, recallTo, recallSize atomic.Uint64
	recalled                         atomic.Uint64 // the number of the last that is done

	Misfit atomic.Uint64 // as Starved, for a work.Span that does not fit; or its work.Complaint

	Mark atomic.Uint64 // 0 between calls
}

// Recall has a launch that waits copy a chunk between slots, which needs no call to a driver. IsRecalling must have said no.
func (w *Words) Recall(dst, src, size uint64) {
	w.recallFrom.Store(src)
	w.recallTo.Store(dst)
	w.recallSize.Store(size)
	w.Control.Or((w.recalled.Load() + 1) << recallAt)
}

// IsRecalling reports whether that copy is still to end. One thread at a time may use the two.
func (w *Words) IsRecalling() bool {
	if w.recalled.Load() < w.Control.Load()>>recallAt {
		return true
	}
	w.Control.And(Abort | Hold)
	return false
}

// MaxOwed is how many notices may be owed, if that is at most half the FIFO.
const MaxOwed = 16

// Unsettled finds an owed notice that has come and disagrees. It only reads, so a launch may run meanwhile.
func (w *Words) Unsettled(in mem.FIFO) (ours, theirs wire.Signature, found bool) {
	for i := range w.Owed {
		if next := w.Owed[i].Chunk.Load(); next > 0 && in.Filled(next-1) {
			ours, theirs = wire.Signature(w.Owed[i].Signature.Load()), wire.Signature(in.Tag(next-1))
			if !ours.Agrees(theirs) && !in.Freed(next-1) { // last: neither is overwritten before that
				return ours, theirs, true
			}
		}
	}
	return 0, 0, false
}

// Status is pinned memory with the Words at its start and scratch room after them.
type Status struct {
	Pinned
	*Words
}

const scratchOffset = 512

// NewStatus returns a status with so many bytes of scratch room.
func NewStatus(d Device, scratch int) (Status, error) {
	p, err := NewPinned(d, wire.RoundUp(scratchOffset+scratch, wire.PageSize))
	if err != nil {
		return Status{}, err
	}
	return Status{p, (*Words)(unsafe.Pointer(&p.Bytes[0]))}, nil
}

// Scratch returns memory for the CPU, and the device's address for it.
func (s Status) Scratch() ([]byte, uint64) { return s.Bytes[scratchOffset:], s.Address + scratchOffset }
