package gpu

import (
	"sync/atomic"
	"unsafe"

	"github.com/hetlink/hetlink/core/internal/mem"
)

// Bits of Words.Control.
const (
	Abort   = 1 << iota // stop waiting, and do nothing further
	PrevCut             // no more chunks will come
	NextCut             // no more room will be made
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
}

// Stuck reports whether a plan cannot go on.
func (w *Words) Stuck() bool {
	return w.StarvedByPrev.Load()|w.StarvedByNext.Load()|w.Mismatch.Load() != 0
}

// Status is a segment with the Words at its start and scratch room after them.
type Status struct {
	*mem.Segment
	*Words
}

const scratchOffset = 256

// NewStatus returns a status with so many bytes of scratch room.
func NewStatus(scratch int) (Status, error) {
	const page = 4096
	segment, err := mem.NewPrivate((scratchOffset + scratch + page - 1) / page * page)
	if err != nil {
		return Status{}, err
	}
	return Status{segment, (*Words)(unsafe.Pointer(&segment.Bytes[0]))}, nil
}

// Scratch returns memory that both the CPU and the device can use.
func (s Status) Scratch() []byte { return s.Bytes[scratchOffset:] }

// AddressOf returns the address of memory outside Go's heap.
func AddressOf(b []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(b)))) }
