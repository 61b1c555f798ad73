// Package kernel owns the GPU code, as source for hipRTC, PTX for CUDA and
// SPIR-V for Level Zero, and its arguments. It calls gpu.
package kernel

import (
	"cmp"
	"embed"
	"strings"
	"unsafe"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/internal/fault"
)

var (
	//go:embed ring.cu *.h
	sources embed.FS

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

// Source returns what ring.cu includes as one text, for HIP to compile at run time.
func Source() string {
	var text []byte
	top, _ := sources.ReadFile("ring.cu") // embedded files are there
	for line := range strings.Lines(string(top)) {
		if name, found := strings.CutPrefix(line, "#include "); found {
			part, _ := sources.ReadFile(strings.Trim(name, "\"\n"))
			text = append(text, part...)
		}
	}
	return string(text)
}

// The kernels, for a work.Ring and for a work.Exchange. Each takes that and the Wiring.
const (
	Ring = iota
	Exchange
	Kernels // their number
)

// Names are the kernels' in the code.
var Names = [Kernels]string{"hetlink_ring", "hetlink_exchange"}

// How to launch them.
const (
	Threads = 512

	// hostBlocks keep the bus to the host full, and leave most of the GPU to the job.
	hostBlocks = 16
	peerBlocks = 32
)

// Wiring is struct wiring.
type Wiring struct {
	In, Out, InData, OutData, Status, State uint64 // as the GPU sees them
	Slots, SlotSize, Flush, Wary            uint32
}

// Launch holds the next launch.
type Launch struct {
	Kernel    int
	Blocks    uint32
	Wiring    Wiring
	StateSize uint64 // zeroed bytes of device memory for struct state

	ring      work.Ring
	exchange  work.Exchange
	maxBlocks uint32 // for a Ring
}

// NewLaunch leaves Wiring.State to the caller.
func NewLaunch(w gpu.Wiring) Launch {
	l := Launch{maxBlocks: hostBlocks, StateSize: 8 * uint64(16+work.MaxTransfers+w.Ways), Wiring: Wiring{
		In: w.In.Address, Out: w.Out.Address, InData: w.In.Data, OutData: w.Out.Data, Status: w.Status.Address,
		Slots: w.In.Slots, SlotSize: w.In.SlotSize,
	}}
	if w.Flush {
		l.Wiring.Flush = 1
	}
	if w.Wary {
		l.Wiring.Wary = 1
	}
	if w.In.OnGPU && w.Out.OnGPU {
		l.maxBlocks = peerBlocks
	}
	return l
}

// Argument returns the kernel's first argument, which stays where it is.
func (l *Launch) Argument() (unsafe.Pointer, uintptr) {
	if l.Kernel == Ring {
		return unsafe.Pointer(&l.ring), unsafe.Sizeof(l.ring)
	}
	return unsafe.Pointer(&l.exchange), unsafe.Sizeof(l.exchange)
}

// Checker asks a driver about both ends of each buffer: a kernel that strayed
// would take the job's whole context with it.
type Checker struct {
	Info gpu.Info
	// Locate returns the address at which the GPU sees a byte, or 0 if it cannot.
	Locate    func(uint64) uint64
	Capturing bool // a graph's own allocations do not exist yet
}

func (c *Checker) check(role string, address *uint64, size uint64) error {
	if *address == 0 {
		return nil
	}
	switch first := c.Locate(*address); {
	case first == 0 && c.Capturing:
	case first == 0:
		return fault.Argument.Errorf("the %s buffer at %#x is not memory that %v GPU %d can use", role, *address, c.Info.Vendor, c.Info.Ordinal)
	case c.Locate(*address+size-1) != first+size-1:
		return fault.Argument.Errorf("the %s buffer at %#x is shorter than the %d bytes that the call needs", role, *address, size)
	default:
		*address = first
	}
	return nil
}

// CheckTransfer also gives the transfer the GPU's addresses for its buffers.
func (c *Checker) CheckTransfer(l *work.Transfer) error {
	return cmp.Or(c.check("send", &l.Src, l.Size), c.check("receive", &l.Dst, l.Size))
}

func (c *Checker) checkScalar(r *work.Reduction) error {
	return c.check("scalar's", &r.ScaleAt, uint64(r.Element.Bits/8))
}

// Prepare takes a *work.Ring or a *work.Exchange, and clears what a replay would repeat if it is being captured.
func (l *Launch) Prepare(launch any, c *Checker) (err error) {
	switch w := launch.(type) {
	case *work.Ring:
		if c.Capturing {
			w.Serial, w.Signature = 0, w.Signature.Unnumbered()
		}
		// Items of one piece follow each other, so more blocks than pieces would only wait.
		l.Kernel, l.ring, l.Blocks = Ring, *w, min(w.Rounds*w.Width, l.maxBlocks)
		p := &l.ring
		return cmp.Or(c.check("send", &p.Src, p.SrcLen), c.check("receive", &p.Dst, p.DstLen), c.checkScalar(&p.Reduction))
	case *work.Exchange:
		if c.Capturing {
			w.Serial = 0
		}
		l.Kernel, l.exchange = Exchange, *w
		err = c.checkScalar(&l.exchange.Reduction)
		chunks, blocks := uint64(0), uint64(hostBlocks)
		for i := range w.Count {
			transfer := &l.exchange.Transfers[i]
			if chunks += transfer.Chunks(); transfer.Via == work.OnGPU {
				blocks = peerBlocks
			}
			err = cmp.Or(err, c.CheckTransfer(transfer))
		}
		l.Blocks = uint32(min(max(chunks, 1), blocks))
	}
	return err
}
