// Package kernel owns the GPU code, as source for hipRTC, PTX for CUDA and
// SPIR-V for Level Zero, and its arguments. It calls gpu.
package kernel

import (
	_ "embed" // for the files below

	"github.com/hetlink/hetlink/core/internal/fault"
	"github.com/hetlink/hetlink/core/internal/gpu"
)

var (
	// Source is the kernel as HIP compiles it at run time.
	//
	//go:embed ring.cu
	Source string

	// PTX is Source compiled for every NVIDIA GPU from Pascal on.
	//
	//go:embed ring.ptx
	PTX string

	// SPIRV is Source compiled for Level Zero.
	//
	//go:embed ring.spv
	SPIRV []byte

	// SPIRVWithoutDoubles is for GPUs whose compiler refuses any float64.
	//
	//go:embed ring-no-doubles.spv
	SPIRVWithoutDoubles []byte
)

// How to launch it.
const (
	Name      = "hetlink_ring"
	Threads   = 512
	StateSize = 64 // zeroed bytes of device memory for struct state

	// hostBlocks keep the bus to the host full, and leave most of the GPU to the job.
	hostBlocks = 16
	peerBlocks = 32
)

// Wiring is struct wiring.
type Wiring struct {
	In, Out, InData, OutData, Status, State uint64 // as the GPU sees them
	Slots, SlotSize, Flush, _               uint32
}

// Launch holds the kernel's two arguments.
type Launch struct {
	Plan      gpu.Plan
	Wiring    Wiring
	maxBlocks uint32
}

// NewLaunch leaves Wiring.State to the caller.
func NewLaunch(w gpu.Wiring) Launch {
	l := Launch{maxBlocks: hostBlocks, Wiring: Wiring{
		In: w.In.Address, Out: w.Out.Address, InData: w.In.Data, OutData: w.Out.Data, Status: w.Status.Address,
		Slots: w.In.Slots, SlotSize: w.In.SlotSize,
	}}
	if w.Flush {
		l.Wiring.Flush = 1
	}
	if w.In.OnGPU && w.Out.OnGPU {
		l.maxBlocks = peerBlocks
	}
	return l
}

// Blocks returns how many to launch. Items of one piece follow each other, so
// more blocks than pieces would only wait.
func (l *Launch) Blocks() uint32 { return min(l.Plan.Rounds*l.Plan.Width, l.maxBlocks) }

// Prepare takes a plan, after asking the driver about both ends of each buffer:
// a kernel that strayed would take the job's whole context with it. The locate
// function returns the address at which the GPU sees a byte, or 0 if it cannot.
func (l *Launch) Prepare(p *gpu.Plan, info gpu.Info, locate func(uint64) uint64, capturing bool) error {
	l.Plan = *p
	for _, b := range [...]struct {
		role    string
		address *uint64
		size    uint64
	}{{"send", &l.Plan.Src, p.SrcLen}, {"receive", &l.Plan.Dst, p.Total}, {"scalar's", &l.Plan.ScaleAt, uint64(p.Element.Bits / 8)}} {
		address := *b.address
		if address == 0 {
			continue
		}
		switch first := locate(address); {
		case first == 0 && capturing: // a graph's own allocations do not exist yet
		case first == 0:
			return fault.Argument.Errorf("the %s buffer at %#x is not memory that %v GPU %d can use", b.role, address, info.Vendor, info.Ordinal)
		case locate(address+b.size-1) != first+b.size-1:
			return fault.Argument.Errorf("the %s buffer at %#x is shorter than the %d bytes that the call needs", b.role, address, b.size)
		default:
			*b.address = first
		}
	}
	return nil
}
