package sched

import (
	"cmp"
	"slices"
	"strings"

	"github.com/hetlink/hetlink/internal/fault"
)

// algorithm is one way to run collectives.
type algorithm struct {
	name string
	// order says when it is tried, from 0 up. The ring comes last, and takes every call.
	order int
	// build adds this rank's steps to an empty schedule. If the algorithm does not suit the call it adds
	// none and returns false, on every rank alike. The first step must be a Ring, since that compares the ranks' calls.
	build func(*Schedule, *Topology, Collective) bool
	// needs, if set, says what build uses besides the ring's two connectors.
	needs func(*Topology) Needs
}

// Needs is what a rank makes as it joins, so that no collective waits for it.
type Needs struct {
	Paths   []Path
	Scratch uint64 // bytes of the device's memory
	Probe   uint64 // bytes in an all-reduce that takes every one of the paths
}

var algorithms []algorithm

func register(a algorithm) {
	algorithms = append(algorithms, a)
	slices.SortFunc(algorithms, func(a, b algorithm) int { return cmp.Or(a.order-b.order, strings.Compare(a.name, b.name)) })
}

// Needs returns those of all algorithms together.
func (t *Topology) Needs() (all Needs) {
	for _, a := range algorithms {
		if a.needs != nil {
			n := a.needs(t)
			all = Needs{append(all.Paths, n.Paths...), max(all.Scratch, n.Scratch), max(all.Probe, n.Probe)}
		}
	}
	return all
}

// Collective replaces the schedule by that of the first algorithm that suits the call.
func (s *Schedule) Collective(t *Topology, c Collective) error {
	for i := range algorithms {
		if (!c.OnRing || i == len(algorithms)-1) && s.try(&algorithms[i], t, c) {
			break
		}
	}
	if size := c.Type.Size(); len(s.parts) > 0 && c.reduces() && (c.Src|c.Dst)%size != 0 { // the library's kernel would fault
		return fault.Argument.Errorf("inside an island, buffers of %v must be aligned to %d bytes, but these are at %#x and %#x", c.Type, size, c.Src, c.Dst)
	}
	return nil
}

func (s *Schedule) try(a *algorithm, t *Topology, c Collective) bool {
	s.reset()
	s.NeedsEveryRank, s.signature, s.Type, s.Reduction = true, c.Signature.Unnumbered(), c.Type, c.Reduction
	return a.build(s, t, c)
}
