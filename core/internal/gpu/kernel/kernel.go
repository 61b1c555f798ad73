// Package kernel owns the GPU code, as source for hipRTC, PTX for CUDA and
// SPIR-V for Level Zero, and its arguments. It calls gpu.
//
// One looping kernel was chosen over a chain of copies and stream waits:
//
//   - A step is one launch whatever its size. A chain grows with the message, fills the launch queue, and then blocks the caller on its peer.
//   - A waiting stream needs no later GPU call, so it is safe when all streams share one hardware queue.
//   - Its counters live in device memory, so a captured graph replays unchanged.
//
// The price is that its blocks are busy while a call waits, as with NCCL. Narrow floats are
// converted with integer arithmetic, so it needs no bfloat16 or FP8 instructions.
package kernel

import (
	"cmp"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/internal/fault"
)

// Name is the kernel's in the code. It takes a work.Launch and the Wiring.
const Name = "hetlink_kernel"

// ExpertsName is that of the experts' kernel, which takes a work.Routing.
const ExpertsName = "hetlink_experts"

// How to launch them.
const (
	Threads = 512

	// hostBlocks keep the bus to the host full, and leave most of the GPU to the job. More do not raise its rate, nor do huge pages.
	hostBlocks = 16
	// Blocks share the bus, so their chunks are ready together. With fewer, a ring's network waits less for each. Only long packing needs more.
	leanBlocks = 8
	peerBlocks = 32

	// briefBytes is the most in a phase that is left to one block: a least chunk each way.
	briefBytes = 128 << 10
)

// Wiring is struct wiring.
type Wiring struct {
	Status, State, In uint64 // as the GPU sees them
	InSlots           uint32
	InWay, FromPrev   work.Way
	Wary              uint32
}

// Arguments are those of the next launch, and stay where they are. They ask a driver about
// both ends of each buffer: a kernel that strayed would take the job's whole context with it.
type Arguments struct {
	Launch    work.Launch
	Wiring    Wiring
	Blocks    uint32
	StateSize uint64 // zeroed bytes of device memory for struct state
	Capturing bool   // a graph's own allocations do not exist yet

	info   gpu.Info
	locate func(uint64) uint64
}

// NewArguments leaves Wiring.State to the caller. Locate returns the address at which the GPU sees a byte, or 0 if it cannot.
func NewArguments(w gpu.Wiring, info gpu.Info, locate func(uint64) uint64) Arguments {
	a := Arguments{info: info, locate: locate}
	a.Wiring = Wiring{Status: w.Status.Address, In: w.In.Address, InSlots: w.In.Slots, InWay: w.InWay, FromPrev: w.FromPrev}
	if a.StateSize = 8 * uint64(7+2*work.Vias+2*work.MaxTransfers+w.Ways); w.Wary {
		a.Wiring.Wary = 1
	}
	return a
}

func (a *Arguments) check(role string, address *uint64, size uint64) error {
	if *address == 0 {
		return nil
	}
	switch first := a.locate(*address); {
	case first == 0 && a.Capturing:
	case first == 0:
		return fault.Argument.Errorf("the %s buffer at %#x is not memory that %v GPU %d can use", role, *address, a.info.Vendor, a.info.Ordinal)
	case a.locate(*address+size-1) != first+size-1:
		return fault.Argument.Errorf("the %s buffer at %#x is shorter than the %d bytes that the call needs", role, *address, size)
	default:
		*address = first
	}
	return nil
}

// CheckTransfer also gives the transfer the GPU's addresses for its buffers.
func (a *Arguments) CheckTransfer(l *work.Transfer) error {
	inPlace := l.Src == l.Dst
	err := a.check("send", &l.Src, l.Size)
	if inPlace {
		l.Dst = l.Src
		return err
	}
	return cmp.Or(err, a.check("receive", &l.Dst, l.Size))
}

// checkBuffers passes over the transfers whose buffers lie in those of the first two, if the GPU has the program's addresses for these.
// Asking the driver about each would slow a short call.
func (a *Arguments) checkBuffers(l *work.Launch) error {
	src, dst := l.Transfers[work.ToNext].Src, l.Transfers[work.FromPrev].Dst
	for i := range l.Count {
		t := &l.Transfers[i]
		if err := a.CheckTransfer(t); err != nil || (i == work.FromPrev && t.Flags&work.OnRing != 0 && t.Dst == dst && l.Transfers[work.ToNext].Src == src) {
			return err
		}
	}
	return nil
}

// Prepare takes a launch, and clears what a replay would repeat if it is being captured.
func (a *Arguments) Prepare(from *work.Launch) error {
	if a.Capturing {
		from.Serial, from.Signature = 0, from.Signature.Unnumbered()
	}
	a.Launch = *from
	l := &a.Launch
	if out := &l.Transfers[work.ToNext]; l.Ring.Rounds > 0 && out.FIFO != 0 && out.Via == work.Proxied && out.Flags&work.Direct == 0 {
		l.Ring.Lean = leanBlocks
	}
	if l.Brief, a.Blocks = 0, blocksFor(l); isBrief(l) {
		l.Brief, a.Blocks = 1, 1
	}
	return cmp.Or(a.checkBuffers(l), a.check("scalar's", &l.ScaleAt, uint64(l.Element.Bits/8)), a.check("spans'", &l.SpansAt, l.SpansSize()))
}

func blocksFor(l *work.Launch) uint32 {
	// A ring's items of one piece follow each other, so more blocks than pieces would only wait.
	chunks, inPhase, onGPU := uint64(l.Ring.Rounds)*uint64(l.Ring.Width), uint64(0), uint32(0)
	for i := range l.Count {
		t := &l.Transfers[i]
		if l.Ring.Rounds == 0 {
			if t.Flags&work.Waits != 0 {
				inPhase = 0
			}
			inPhase += t.Chunks()
			chunks = max(chunks, inPhase)
		}
		if t.Via == work.OnGPU {
			onGPU++
		}
	}
	if onGPU > min(l.Ring.Rounds, 1) { // a ring needs both of its FIFOs there
		return uint32(min(chunks, peerBlocks))
	}
	if l.Ring.Lean > 0 && (l.Ring.Rounds == 1 || l.Transfers[work.ToNext].Packing == 0) {
		return uint32(min(chunks, leanBlocks))
	}
	return uint32(min(chunks, hostBlocks))
}

// isBrief reports whether a launch suits brief.h.
func isBrief(l *work.Launch) bool {
	inPhase := uint64(0)
	for i := range l.Count {
		t := &l.Transfers[i]
		if t.Flags&work.Waits != 0 {
			inPhase = 0
		}
		if inPhase += t.Bytes(); l.Ring.Rounds > 0 || t.Chunks() > 1 || t.Flags&(work.Variable|work.Direct) != 0 || t.Packing != 0 || inPhase > briefBytes {
			return false
		}
	}
	return l.Count > 0
}
