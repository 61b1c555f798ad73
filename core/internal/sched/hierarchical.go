package sched

import (
	"iter"
	"slices"
	"time"

	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/span"
)

const (
	vector      = 16  // the alignment at which the kernel is fastest
	maxLaunches = 256 // in one call, to stay well inside a launch queue
)

// hierarchical is the algorithm for ranks in islands. The buffer is cut into stages, a stage into
// a segment for each island, and a segment into a slice for each rank of any island. Each stage goes:
//
//	inward   the island's library leaves each rank its slices
//	across   ranks trade those between islands
//	outward  the library shares them out
//
// Every rank takes the steps in one order, and none waits for a later one. So they end even if
// the GPU runs one at a time. A tail that does not divide evenly goes first, by the butterfly.
type hierarchical struct {
	*Topology
	Collective
	out *Schedule
	hub int // the root's island
	// Of the buffer, or of each block: the bytes in all, in a stage, and in the tail.
	length, step, tail uint64
	unvouched          bool // the library has worked since the island's last barrier
}

func init() {
	register(algorithm{name: "hierarchical", library: true, offer: offerHierarchical, build: buildHierarchical, paths: hierarchicalPaths, scratch: hierarchicalScratch})
}

// slicePlane leads from one island to the next.
var slicePlane = newPlane(2, planeTraits{geometry: sliceGeometry})

func sliceGeometry(t *Topology) wire.Geometry {
	return shareOut(t.Geometry, int(divideUp(uint64(t.widest), uint64(t.narrowest)))+1)
}

func hierarchicalPaths(t *Topology) []Path {
	if len(t.islands) < 2 {
		return nil
	}
	paths := barrierPaths(t)
	for sends, island := range map[bool]int{true: t.ahead(1), false: t.ahead(-1)} {
		for _, rank := range partners(t, island) {
			paths = append(paths, Path{slicePlane, rank, sends})
		}
	}
	return paths
}

func hierarchicalScratch(t *Topology) uint64 {
	if len(t.islands) < 2 {
		return 0
	}
	return 3 * stageRoom(t) // three stages are under way at once
}

// stageRoom leaves room for each segment's slice to be rounded up.
func stageRoom(t *Topology) uint64 {
	return uint64(t.Stride) + 3*vector*uint64(min(len(t.islands), maxLaunches))
}

// partners yields the places and the ranks in an island whose slices can overlap this rank's.
func partners(t *Topology, island int) iter.Seq2[int, int] {
	return func(yield func(place, rank int) bool) {
		ours, theirs := len(t.Mates()), len(t.islands[island])
		for i := t.index * theirs / ours; i <= ((t.index+1)*theirs-1)/ours && yield(i, t.islands[island][i]); {
			i++
		}
	}
}

func offerHierarchical(t *Topology, c Collective) (int, time.Duration) {
	h := hierarchical{Topology: t, Collective: c, length: c.Total}
	if len(t.islands) < 2 || t.dims == 0 || !h.cutStages() {
		return 0, never
	}
	islands, passes, hop, lanes := uint64(len(t.islands)), c.passes(), t.Near, uint64(t.narrowest)
	if t.hosts > 1 { // the smallest island's NICs are the limit
		hop, lanes = t.Far, min(lanes, uint64(t.hostNICs())*max(lanes*uint64(t.hosts)/uint64(t.Size), 1))
	}
	stages, crossing := divideUp(h.length, h.step), c.Total-c.Total/islands
	fixed, inside := t.libraryTimes(c.Total)
	if c.rooted() { // one library works before the crossing and the others after it, and a stage goes from island to island
		fixed, inside, crossing = 2*fixed, inside+inside/time.Duration(stages), c.Total+c.Total/stages*(islands-2)
	}
	fixed += time.Duration(islands-1) * (time.Duration(hop.Latency) + t.chunkTime(c.Total/islands/lanes))
	across, hidden := flowTime(crossing/lanes, hop.Rate), time.Duration(0)
	if !t.spread { // or the library needs the same NICs
		hidden = min(inside, across) / time.Duration(stages) * time.Duration(stages-1)
	}
	_, opening := h.offerTail()
	return 0, opening + passes*(fixed+inside+across-hidden)
}

// offerTail is the butterfly's offer for it, or without one the time of a notice.
func (h *hierarchical) offerTail() (variant int, cost time.Duration) {
	if h.tail == 0 {
		return 0, h.stepTime(h.ring, 0)
	}
	tail := h.Collective
	tail.Total = h.tail
	return offerButterfly(h.Topology, tail)
}

func buildHierarchical(s *Schedule, t *Topology, c Collective, _ int) {
	h := hierarchical{Topology: t, Collective: c, out: s, hub: t.islandOf(c.Root), length: c.Total}
	if h.cutStages(); h.tail == 0 {
		s.addNotice(t, &c)
	} else {
		variant, _ := h.offerTail()
		s.addButterfly(t, c, span.Of(h.length-h.tail, h.tail), variant)
	}
	if c.Kind == wire.Broadcast && c.Dst == 0 {
		h.Dst = c.Src
	}
	if t.alone() || h.stage(1).size == 0 {
		h.inTurn()
	} else {
		h.pipelined()
	}
}

// cutStages reports false if the call does not suit the algorithm.
func (h *hierarchical) cutStages() bool {
	limit, unit := uint64(h.Stride)*uint64(h.narrowest), h.even
	switch {
	case h.reducesFP8():
		return false
	case h.blocks():
		h.length, limit, unit = h.Total/uint64(h.Size), limit/uint64(h.Size), vector
	default:
		h.tail = h.Total % unit
	}
	if h.Kind == wire.Reduce {
		limit = uint64(h.Stride) // its outward step needs room for whole stages
	}
	body, most := h.length-h.tail, uint64(maxLaunches/(2*len(h.islands)))
	if limit -= limit % unit; body == 0 || limit == 0 || most == 0 {
		return false
	}
	stages := divideUp(body, limit)
	if h.delivers() { // in the receive buffer, so stages may grow
		stages = min(stages, divideUp(most, 4))
	}
	h.step = wire.RoundUp(divideUp(body, stages), unit)
	return stages <= most
}

// stage is a range of the buffer, or of each block.
type stage struct{ at, size, scratch uint64 }

// stage returns the nth, which is empty if there is none.
func (h *hierarchical) stage(n int) stage {
	body := h.length - h.tail
	st := stage{at: uint64(n) * h.step, scratch: h.Scratch + uint64(n)%3*stageRoom(h.Topology)}
	if n >= 0 && st.at < body {
		st.size = min(h.step, body-st.at)
	}
	return st
}

func (h *hierarchical) inTurn() {
	for n := 0; h.stage(n).size > 0; n++ {
		if h.inward(h.stage(n)); h.out.addParts(h.Topology) || h.unvouched {
			h.out.addBarrier(h.Topology)
		}
		h.across(h.stage(n), work.NoFork)
		h.outward(h.stage(n))
		h.unvouched = h.out.addParts(h.Topology)
	}
	h.join(true)
}

// pipelined has the library work on two stages while the one between them goes across.
func (h *hierarchical) pipelined() {
	for n := 0; n < 2 || h.stage(n-2).size > 0; n++ {
		h.across(h.stage(n-1), work.ForkForSpeed)
		h.inward(h.stage(n))
		h.outward(h.stage(n - 2))
		h.unvouched = h.out.addParts(h.Topology) || h.unvouched
		// Every result needs the last stage, so only that one waits before it leaves the island.
		h.join((h.stage(n).size > 0 && h.stage(n+1).size == 0) || (n > 1 && h.stage(n-1).size == 0))
	}
}

func (h *hierarchical) join(vouch bool) {
	if !vouch || !h.unvouched {
		h.out.addJoin(h.Topology)
		return
	}
	h.out.addBarrier(h.Topology)
	h.unvouched = false
}

func (h *hierarchical) call(p Part) { h.out.parts = append(h.out.parts, p) }

func (h *hierarchical) inward(st stage) {
	switch {
	case h.alone() || st.size == 0:
	case h.reduces():
		for k := range h.islands {
			h.reduceInside(h.segment(st, k))
		}
	case h.rooted() && h.hub == h.home:
		g := h.segment(st, h.hub)
		part := Part{Verb: Broadcast, Send: h.kept(g, 0), Receive: h.kept(g, 0), Bytes: g.size, Peer: slices.Index(h.Mates(), h.Root)}
		if h.Root == h.Rank {
			part.Send = h.source(g, 0)
		}
		h.call(part)
	}
}

func (h *hierarchical) reduceInside(g segment) {
	mates := len(h.Mates())
	if from, to := g.slice(h.index, mates); g.isEven(mates) {
		h.call(Part{Verb: ReduceScatter, Send: h.source(g, 0), Receive: h.kept(g, from), Bytes: to - from})
		return
	}
	for owner := range mates {
		for at, size := range g.runs(g.slice(owner, mates)) {
			part := Part{Verb: Reduce, Send: h.source(g, at), Bytes: size, Peer: owner}
			if owner == h.index {
				part.Receive = h.kept(g, at)
			}
			h.call(part)
		}
	}
}

func (h *hierarchical) outward(st stage) {
	// A reduce ends on the root's island, and a broadcast has begun there.
	if h.alone() || st.size == 0 || h.Kind == wire.ReduceScatter || (h.rooted() && h.reduces() != (h.hub == h.home)) {
		return
	}
	for k := range h.islands {
		g, mates := h.segment(st, k), len(h.Mates())
		if from, to := g.slice(h.index, mates); g.isEven(mates) {
			h.call(Part{Verb: AllGather, Send: h.result(g, from), Receive: h.kept(g, 0), Bytes: to - from})
			continue
		}
		for owner := range mates {
			for at, size := range g.runs(g.slice(owner, mates)) {
				part := Part{Verb: Broadcast, Send: h.kept(g, at), Receive: h.kept(g, at), Bytes: size, Peer: owner}
				if owner == h.index {
					part.Send = h.result(g, at)
				}
				h.call(part)
			}
		}
	}
}

// across finalises each segment on its own island, so every rank gets the same bits.
func (h *hierarchical) across(st stage, fork work.Fork) {
	if st.size == 0 {
		return
	}
	if g := h.segment(st, h.home); h.alone() && !h.reduces() && g.size > 0 && h.source(g, 0) != h.kept(g, 0) {
		h.out.moves = append(h.out.moves, move{Transfer: work.Transfer{Src: h.source(g, 0), Dst: h.kept(g, 0), Size: g.size, Way: work.WayOf(h.Rank, true)}})
	}
	last := len(h.islands) - 2
	for step := 0; h.reduces() && step <= last; step++ {
		h.trade(h.segment(st, h.ahead(-1-step)), true, role{fresh: step == 0})
		h.trade(h.segment(st, h.ahead(-2-step)), false, role{fresh: true, finishes: step == last})
		h.out.addMoves(h.Topology, slicePlane, fork)
	}
	for step := 0; h.delivers() && step <= last; step++ {
		h.trade(h.segment(st, h.ahead(-step)), true, role{final: true})
		h.trade(h.segment(st, h.ahead(-1-step)), false, role{final: true})
		h.out.addMoves(h.Topology, slicePlane, fork)
	}
}

// trade sends this rank's slice to its owners on the next island, or receives it from those on the one before.
func (h *hierarchical) trade(g segment, sends bool, r role) {
	island, sender := h.ahead(-1), h.ahead(-1)
	if sends {
		island, sender = h.ahead(1), h.home
	}
	from, to := g.slice(h.index, len(h.Mates()))
	for place, rank := range partners(h.Topology, island) {
		theirFrom, theirTo := g.slice(place, len(h.islands[island]))
		for at, size := range g.runs(max(from, theirFrom), min(to, theirTo)) {
			// Both ends see the same turn, and all of a rank's partners stay busy.
			h.move(g, at, size, Path{slicePlane, rank, sends}, r, at<<20/g.size<<32|uint64(sender))
		}
	}
}

// role says what a transfer carries.
type role struct {
	fresh    bool // nothing from another island has been added to this rank's part
	finishes bool
	final    bool // it is a result, and only copied
}

func (h *hierarchical) move(g segment, at, size uint64, p Path, r role, turn uint64) {
	x := work.Transfer{Size: size, Way: h.Way(p), Op: wire.Op(h.Op)}
	if r.finishes {
		x.Flags = work.Finishes
	}
	if !p.Sends {
		x.Dst = h.kept(g, at)
	}
	switch {
	case r.final && p.Sends:
		x.Src, x.Op = h.result(g, at), wire.Sum
	case r.final:
	case r.fresh && h.alone():
		x.Src = h.source(g, at)
	case h.Scales(): // which has been done
		x.Src, x.Op = h.kept(g, at), wire.Sum
	default:
		x.Src = h.kept(g, at)
	}
	h.out.moves = append(h.out.moves, move{Transfer: x, turn: turn})
}
