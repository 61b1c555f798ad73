package gpu

import (
	"sync/atomic"
	"unsafe"
)

// Bits of Words.Control.
const (
	Abort   = 1 << iota // stop waiting, and do nothing further
	PrevCut             // no more chunks will come
	NextCut             // no more room will be made
	Hold                // the communicator has failed; see Wiring.Wary
)

// Words is how the engine and a running plan talk. It is struct status in the kernel.
type Words struct {
	Control atomic.Uint64 // the engine writes only this
	_       [7]uint64

	Done           atomic.Uint64 // serial of the last plan that ended
	Sent, Received atomic.Uint64 // bytes through the rings
	// A plan that cannot go on says why, and waits for Abort.
	StarvedByPrev, StarvedByNext atomic.Uint64
	Mismatch                     atomic.Uint64 // set after Ours and Theirs
	Ours, Theirs                 atomic.Uint64 // signatures
	// The same for an exchange: 1 + the Way.
	StarvedWay, MismatchedWay atomic.Uint64
	// A receive's signature and, set after it, that of a collective which its sender has gone on to.
	Awaited, Instead atomic.Uint64
	Exchanged        [Routes][2]atomic.Uint64 // bytes sent and received
}

// Status is pinned memory with the Words at its start and scratch room after them.
type Status struct {
	Pinned
	*Words
}

const scratchOffset = 256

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
