// Package kernel owns the GPU code, as source for hipRTC and as PTX for CUDA,
// and the layout of its arguments. It calls nothing.
package kernel

import _ "embed" // for the two files below

// Source is the kernel as HIP compiles it at run time.
//
//go:embed ring.cu
var Source string

// PTX is Source compiled for every NVIDIA GPU from Pascal on.
//
//go:embed ring.ptx
var PTX string

// How to launch it.
const (
	Name      = "hetlink_ring"
	Threads   = 512
	StateSize = 64 // zeroed bytes of device memory for struct state
)

// Wiring is struct wiring, the second argument. The first is a gpu.Plan.
type Wiring struct {
	In, Out, Status, State             uint64 // as the GPU sees them
	Slots, SlotSize, DataOffset, Flush uint32
}
