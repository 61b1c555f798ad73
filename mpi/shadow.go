package mpi

// #include <stdlib.h>
import "C"

import (
	"math"
	"unsafe"

	"github.com/hetlink/hetlink/core/endpoint"
	"github.com/hetlink/hetlink/internal/fault"
)

// memory is the C heap's, which the library may keep using between calls.
type memory uintptr

// allocate returns zeros. Pages that nothing touches cost nothing.
func (c *call) allocate(size int64) memory {
	m := memory(C.calloc(1, C.size_t(max(size, 1))))
	if m == 0 {
		c.fail(fault.System.Errorf("the host has no room for a copy of %d bytes", size))
	}
	return m
}

func (m memory) free() { C.free(unsafe.Add(nil, m)) }

// shadow is a copy of a side in the host's memory, laid out alike.
type shadow struct {
	memory
	original, copy uintptr // of the buffer's address
	runs           []run
	all            run // which covers those
	reads, writes  bool
}

const (
	// gapPerCopy bytes take about as long to copy as a copy takes to start.
	gapPerCopy = 32 << 10
	alignment  = 64
)

// shade returns nil for a side in the host's memory.
func (c *call) shade(s *side) *shadow {
	if !isGPU(s.device) {
		return nil
	}
	sh := &shadow{original: s.address, reads: s.reads, writes: s.writes}
	for _, b := range s.blocks {
		if b.bytes() == 0 {
			continue
		}
		runs := c.runsOf(b.datatype)
		if len(runs) == 1 && runs[0].Size == b.extent {
			sh.runs = appendRun(sh.runs, run{Offset: b.offset + b.first, Size: b.count * b.extent})
			continue
		}
		for i := range b.count {
			for _, r := range runs {
				sh.runs = appendRun(sh.runs, run{Offset: b.offset + i*b.extent + r.Offset, Size: r.Size})
			}
		}
	}
	start, end := int64(math.MaxInt64), int64(math.MinInt64)
	for _, r := range sh.runs {
		start, end = min(start, r.Offset), max(end, r.Offset+r.Size)
	}
	if c.err != nil {
		return nil
	}
	sh.all, sh.memory = run{Offset: start, Size: end - start}, c.allocate(end-start+2*alignment)
	sh.copy = uintptr(sh.memory) - uintptr(start)
	sh.copy += (sh.original - sh.copy) % alignment
	return sh
}

// fetch copies the gaps too, where that is quicker.
func (sh *shadow) fetch() error {
	if sh == nil || !sh.reads {
		return nil
	}
	if len(sh.runs) > 1 && int64(len(sh.runs))*gapPerCopy >= sh.all.Size && sh.move(false, sh.all) == nil {
		return nil // or else a gap may lie between two allocations
	}
	return sh.move(false, sh.runs...)
}

// store never writes a gap, which the GPU or another receive may be using. One run is cut to so many bytes.
func (sh *shadow) store(most int64) error {
	switch {
	case sh == nil || !sh.writes:
		return nil
	case len(sh.runs) == 1:
		return sh.move(true, run{Offset: sh.all.Offset, Size: min(sh.all.Size, most)})
	}
	return sh.move(true, sh.runs...)
}

func (sh *shadow) free() {
	if sh != nil {
		sh.memory.free()
	}
}

func (sh *shadow) move(stores bool, runs ...run) error {
	return endpoint.CopyRuns(sh.original, sh.copy, runs, stores)
}
