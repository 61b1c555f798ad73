package gpu

import (
	"sync/atomic"
	"unsafe"

	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/mem"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// Bits of Words.Control.
const (
	Abort = 1 << iota // stop waiting, and do nothing further
	Hold              // start nothing until Abort; see Wiring.Wary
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
	Moved            [work.Vias][2]atomic.Uint64 // bytes sent and received
	// The notices that launches have left to later ones: 1 + the chunk, set after what it must agree with.
	Owed [MaxOwed]struct{ Chunk, Signature atomic.Uint64 }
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
	const page = 4096
	p, err := NewPinned(d, (scratchOffset+scratch+page-1)/page*page)
	if err != nil {
		return Status{}, err
	}
	return Status{p, (*Words)(unsafe.Pointer(&p.Bytes[0]))}, nil
}

// Scratch returns memory for the CPU, and the device's address for it.
func (s Status) Scratch() ([]byte, uint64) { return s.Bytes[scratchOffset:], s.Address + scratchOffset }
