package sched

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/fault"
)

// algorithm is one way to run collectives. All ranks must choose alike, so its functions
// other than build and paths may look only at what the ranks have in common.
type algorithm struct {
	name    string
	library bool // the islands' libraries take part
	// offer returns the best of its variants for a call and the time that it should take, or never if it does not suit the call.
	offer func(*Topology, Collective) (variant int, cost time.Duration)
	// build adds this rank's steps to an empty schedule. The first must have a chunk on the ring, since that compares the ranks' calls.
	build func(s *Schedule, t *Topology, c Collective, variant int)
	// paths, if set, returns those that build uses besides the ring's two. A rank makes them as it joins, so that no collective waits for that.
	paths func(*Topology) []Path
	// scratch, if set, returns the bytes of the device's memory that build uses.
	scratch func(*Topology) uint64
}

const never = time.Duration(math.MaxInt64)

var algorithms []algorithm

func register(a algorithm) {
	algorithms = append(algorithms, a)
	slices.SortFunc(algorithms, func(a, b algorithm) int { return strings.Compare(a.name, b.name) })
}

// Library asks for whichever algorithm has the islands' libraries take part. Any other is asked for by its name.
const Library = "library"

func (a *algorithm) answersTo(wish string) bool {
	return wish == a.name || (a.library && wish == Library)
}

// Paths returns those that any algorithm uses, besides the ring's two.
func (t *Topology) Paths() (all []Path) {
	for _, a := range algorithms {
		if a.paths != nil {
			all = append(all, a.paths(t)...)
		}
	}
	return all
}

// ScratchSize returns the bytes of the device's memory that any algorithm uses. A rank takes them as it joins: later
// the program may hold all there is, and a driver may wait for kernels that in turn wait for this rank.
func (t *Topology) ScratchSize() (most uint64) {
	for _, a := range algorithms {
		if a.scratch != nil {
			most = max(most, a.scratch(t))
		}
	}
	return most
}

// Choice is how a call is to run.
type Choice struct {
	by      *algorithm
	variant int
	cost    time.Duration
}

// Choose returns the algorithm that has been asked for if that suits the call, and otherwise the quickest.
func (t *Topology) Choose(c Collective) Choice {
	best, wish := Choice{cost: never}, cmp.Or(c.Algorithm, t.wish)
	for i := range algorithms {
		a := &algorithms[i]
		variant, cost := a.offer(t, c)
		if asked := a.answersTo(wish); cost < best.cost || (asked && cost < never) {
			if best = (Choice{by: a, variant: variant, cost: cost}); asked {
				break
			}
		}
	}
	return best
}

// Collective replaces the schedule by a call's.
func (s *Schedule) Collective(t *Topology, c Collective, how Choice) error {
	s.reset()
	s.NeedsEveryRank, s.signature, s.Type, s.Reduction = true, c.Signature.Unnumbered(), c.Type, c.Reduction
	how.by.build(s, t, c, how.variant)
	if size := c.Type.Size(); len(s.parts) > 0 && c.reduces() && (c.Src|c.Dst)%size != 0 { // the library's kernel would fault
		return fault.Argument.Errorf("inside an island, buffers of %v must be aligned to %d bytes, but these are at %#x and %#x", c.Type, size, c.Src, c.Dst)
	}
	return nil
}

// Choices says which algorithm takes a kind of call on float32, by the size of the whole buffer: "butterfly, ring from 4 MiB".
func (t *Topology) Choices(kind wire.Collective) string {
	var parts []string
	for shift, last := 10, ""; shift <= 30; shift++ {
		c := Collective{Kind: kind, Type: wire.Float32, Total: 1 << shift}
		c.SetReduction(c.Type, wire.Sum, t.Size)
		name := t.Choose(c).by.name
		if last == "" {
			parts = append(parts, name)
		} else if name != last {
			parts = append(parts, fmt.Sprintf("%s from %d %ciB", name, 1<<(shift%10), "KMG"[shift/10-1]))
		}
		last = name
	}
	return strings.Join(parts, ", ")
}
