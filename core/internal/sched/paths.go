package sched

import (
	"math/bits"
	"slices"

	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// Plane is a use for connectors. Each has its own, so that a send may wait in its FIFO while a collective passes.
type Plane int

type planeTraits struct {
	geometry   func(*Topology) wire.Geometry
	slotInside uint32 // unless it is 0, the size of a slot between ranks whose library carries the bulk
	bothWays   bool   // each path has one in the other direction
}

var planes []planeTraits

// newPlane enters a plane, in the file of the algorithm that uses it. Its number is wire format.
func newPlane(p Plane, traits planeTraits) Plane {
	if planes = append(planes, make([]planeTraits, max(int(p)+1-len(planes), 0))...); planes[p].geometry != nil {
		panic("two planes have one number")
	}
	planes[p] = traits
	return p
}

// The planes outside any algorithm.
var (
	UserPlane    = newPlane(0, planeTraits{geometry: toAnyRank, slotInside: work.ShortSlot}) // a program's sends and receives
	ReceiptPlane = newPlane(5, planeTraits{geometry: toAnyRank, slotInside: noticeSlot})     // its sends are questions, and its receives have no FIFO
)

func toAnyRank(t *Topology) wire.Geometry { return shareOut(t.Geometry, t.Size-1) }

// GeometryOf returns the shape of a plane's FIFOs.
func (t *Topology) GeometryOf(on Plane) wire.Geometry { return planes[on].geometry(t) }

// Path names one of a rank's connectors.
type Path struct {
	Plane Plane
	Peer  int
	Sends bool
}

// Way returns the number by which a launch knows a path.
func (t *Topology) Way(p Path) work.Way { return work.WayOf(int(p.Plane)*t.Size+p.Peer, p.Sends) }

// Ways returns the first number that no path has.
func (t *Topology) Ways() int { return 2 * len(planes) * t.Size }

// Dials reports whether this rank opens a path's channel. The sender does, but ranks that trade both ways leave both to the lower, and so share a link.
func (t *Topology) Dials(p Path) bool {
	if planes[p.Plane].bothWays {
		return t.Rank < p.Peer
	}
	return p.Sends
}

// IsShort reports whether a path leaves the bulk to the island's library, and so has shorter slots than the rest of its plane.
func (t *Topology) IsShort(p Path) bool {
	return planes[p.Plane].slotInside != 0 && t.IsMate(p.Peer) && (p.Plane != UserPlane || !t.InOneCCL())
}

// GeometryOn returns the shape of a path's FIFO.
func (t *Topology) GeometryOn(p Path) wire.Geometry {
	g := t.GeometryOf(p.Plane)
	if t.IsShort(p) {
		g.SlotSize = planes[p.Plane].slotInside
	}
	return g
}

// FromPrev returns the ring's path to this rank.
func (t *Topology) FromPrev() Path { return Path{RingPlane, t.Prev(), false} }

// ToNext returns the ring's path from it.
func (t *Topology) ToNext() Path { return Path{RingPlane, t.Next(), true} }

// noticeSlot is the size of a slot that carries only notices.
const noticeSlot = 1 << 10

// ChooseSizes is for the root. Local says that every rank shares memory with it.
func ChooseSizes(members []wire.Member, local bool) wire.Sizes {
	s := wire.Sizes{
		Geometry: wire.Geometry{Slots: 32, SlotSize: 512 << 10}, // TCP is slower with half of this in flight
		MinChunk: 64 << 10,                                      // keeps the cost of each chunk small beside its bytes
		Small:    64 << 10,
		Stride:   16 << 20,
	}
	first := members[0]
	ipc := !slices.ContainsFunc(members, func(m wire.Member) bool {
		return m.Features&wire.FeatureIPC == 0 || m.Vendor != first.Vendor || m.Vendor == wire.Host || m.Machine != first.Machine
	})
	switch s.Network = rateNetwork(members, local, ipc); {
	case first.Features&wire.FeatureLight != 0:
		s.Geometry, s.Small, s.Stride = wire.Geometry{Slots: 4, SlotSize: 4 << 10}, 8<<10, 8<<10
	case ipc: // a slot for each of the kernel's blocks at every step
		s.Slots, s.SlotSize = 64, 256<<10
	case local: // as fast, and the pipeline fills sooner
		s.SlotSize = 256 << 10
	}
	return s
}

// shareOut lets the FIFOs to so many peers pin as much as four of the ring's, for up to 1,024.
func shareOut(g wire.Geometry, peers int) wire.Geometry {
	if g.Slots > 32 { // a transfer's chunks are claimed one by one, each after a read across the bus
		g.Slots, g.SlotSize = g.Slots/2, 2*g.SlotSize
	}
	for halvings := bits.Len(uint(max(peers-1, 0))) - 2; halvings > 0; halvings-- {
		if g.Slots > 8 || (g.SlotSize <= 16<<10 && g.Slots > 4) {
			g.Slots /= 2
		} else if g.SlotSize > 16<<10 {
			g.SlotSize /= 2
		}
	}
	return g
}
