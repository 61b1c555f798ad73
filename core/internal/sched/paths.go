package sched

import (
	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// Plane is a use for connectors. Each has its own, so that a send may wait in its FIFO while a collective passes.
type Plane int

type planeTraits struct {
	geometry    func(*Topology) wire.Geometry
	shortInside bool // inside an island it carries notices, and at most NoticeSlot bytes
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
	UserPlane    = newPlane(0, planeTraits{toAnyRank, true}) // a program's sends and receives
	ReceiptPlane = newPlane(5, planeTraits{toAnyRank, true}) // its sends are questions, and its receives have no FIFO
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

// IsShort reports whether a path's slots have only NoticeSlot bytes.
func (t *Topology) IsShort(p Path) bool { return planes[p.Plane].shortInside && t.IsMate(p.Peer) }

// FromPrev returns the ring's path to this rank.
func (t *Topology) FromPrev() Path { return Path{RingPlane, t.Prev(), false} }

// ToNext returns the ring's path from it.
func (t *Topology) ToNext() Path { return Path{RingPlane, t.Next(), true} }
