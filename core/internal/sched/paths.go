package sched

import "github.com/hetlink/hetlink/core/internal/gpu/work"

// Plane is a use for connectors. Each has its own, so that a send may wait in its FIFO while a collective passes.
type Plane int

// The planes.
const (
	UserPlane    Plane = iota // a program's sends and receives
	RingPlane                 // between neighbours in the ring of all ranks
	SlicePlane                // from one island to the next
	TreePlane                 // among islands' first ranks
	BarrierPlane              // inside an island
	ReceiptPlane              // its sends are questions, and its receives have no FIFO
	Planes                    // their number
)

// Path names one of a rank's connectors.
type Path struct {
	Plane Plane
	Peer  int
	Sends bool
}

// Way returns the number by which a launch knows a path.
func (t *Topology) Way(p Path) work.Way { return work.WayOf(int(p.Plane)*t.Size+p.Peer, p.Sends) }

// FromPrev returns the ring's path to this rank.
func (t *Topology) FromPrev() Path { return Path{RingPlane, t.Prev(), false} }

// ToNext returns the ring's path from it.
func (t *Topology) ToNext() Path { return Path{RingPlane, t.Next(), true} }
