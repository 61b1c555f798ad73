package sched

import (
	"math/bits"
	"slices"

	"github.com/hetlink/hetlink/core/internal/wire"
)

// NoticeSlot is the size of a slot that carries only notices and the shortest calls. Four fill a page.
const NoticeSlot = 1 << 10

// ChooseSizes is for the root. Local says that every rank shares memory with it.
func ChooseSizes(members []wire.Member, local bool) wire.Sizes {
	s := wire.Sizes{
		Geometry:  wire.Geometry{Slots: 32, SlotSize: 512 << 10}, // TCP is slower with half of this in flight
		MinChunk:  64 << 10,                                      // keeps the cost of each chunk small beside its bytes
		RoundTrip: 1 << 10,                                       // costs less than a further chunk
		Small:     64 << 10,
		Stride:    16 << 20,
	}
	first := members[0]
	switch ipc := !slices.ContainsFunc(members, func(m wire.Member) bool {
		return m.Features&wire.FeatureIPC == 0 || m.Vendor != first.Vendor || m.Vendor == wire.Host || m.Machine != first.Machine
	}); {
	case ipc: // a slot for each of the kernel's blocks at every step
		s.Slots, s.SlotSize = 64, 256<<10
	case local: // as fast, and the pipeline fills sooner
		s.SlotSize = 256 << 10
	}
	return s
}

// shareOut lets the FIFOs to so many peers pin as much as four of the ring's, for up to 1,024.
func shareOut(g wire.Geometry, peers int) wire.Geometry {
	for halvings := bits.Len(uint(max(peers-1, 0))) - 2; halvings > 0; halvings-- {
		if g.Slots > 8 || (g.SlotSize <= 16<<10 && g.Slots > 4) {
			g.Slots /= 2
		} else if g.SlotSize > 16<<10 {
			g.SlotSize /= 2
		}
	}
	return g
}
