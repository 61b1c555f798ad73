package coll

import (
	"cmp"
	"slices"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// vector is the alignment at which the kernel is fastest.
const vector = 16

// stage is where a script is played. Each call is ordered after the one before,
// except that inside need not wait for a forked exchange; join waits for both,
// and vouch for the island's other ranks too.
type stage interface {
	inside(parts []Part)
	across(on plane, moves []move, fork gpu.Fork)
	join()
	vouch()
}

// script is one rank's part in a collective among islands. The buffer is cut
// into chunks, a chunk into a segment for each island, and a segment into a slice
// for each rank of any island. A chunk takes three steps: inward, the island's
// library leaves each rank its slices; across, ranks trade those between islands;
// outward, the library shares them out.
//
// Every rank takes the steps in one order, and none waits for a later one. So
// they end even if the GPU runs one at a time.
type script struct {
	*archipelago
	stage   stage
	scratch uint64

	shape
	gpu.Plan     // for the ring of all ranks, which has the buffers and the reduction
	hub      int // the root's island

	// Of the buffer, or of each block: the bytes in all, in a chunk, and in a last one that goes through the tree.
	length, step, tail uint64

	unvouched bool // the library has worked since the island's ranks last met

	parts []Part
	moves []move
}

// cast prepares for a collective, unless the ring of all ranks is to carry it.
func (s *script) cast(sh shape, p *gpu.Plan) bool {
	s.shape, s.Plan, s.hub, s.length, s.tail = sh, *p, s.islandOf(sh.root), p.Total, 0
	if !sh.reduces && sh.rooted && p.Dst == 0 {
		s.Dst = p.Src
	}
	limit, unit := s.room*uint64(s.narrowest), s.even
	switch {
	case sh == shape{} || p.Total == 0:
		return false
	case s.hasLibraries() && p.Element.Class == gpu.Narrow && p.Element.Bits == 8:
		return false // few libraries and GPUs reduce FP8
	case sh.blocks:
		s.length, limit, unit = p.Segment, limit/uint64(s.ranks), vector
	case p.Total <= s.small:
		s.step, s.tail = 1, p.Total
		return true
	default:
		s.tail = p.Total % unit
	}
	if !sh.delivers && sh.rooted {
		limit = s.room // its outward step needs room for whole chunks
	}
	body, most := s.length-s.tail, uint64(maxLaunches/(2*len(s.islands)))
	if limit -= limit % unit; !s.hasLibraries() || limit == 0 || most == 0 {
		return false
	}
	chunks := divideUp(body, limit)
	if sh.delivers { // in the receive buffer, so chunks may grow
		chunks = min(chunks, divideUp(most, 4))
	}
	s.step = roundUp(divideUp(body, chunks), unit)
	return chunks <= most
}

// chunk is a range of the buffer, or of each block.
type chunk struct {
	at, size, scratch uint64
	led               bool // by the leaders alone, through the tree
}

// chunk returns the nth, which is empty if there is none.
func (s *script) chunk(n int) chunk {
	body := s.length - s.tail
	ch := chunk{at: uint64(n) * s.step, scratch: s.scratch + uint64(n)%3*s.scratchStride()}
	if last := int(divideUp(body, s.step)); n == last {
		ch.at, ch.size, ch.led = body, s.tail, true
	} else if n >= 0 && n < last {
		ch.size = min(s.step, body-ch.at)
	}
	return ch
}

// play has the library work on two chunks while the one between them goes across.
func (s *script) play() {
	if s.unvouched = false; s.alone() || s.chunk(1).size == 0 {
		for n := 0; s.chunk(n).size > 0; n++ {
			s.inward(s.chunk(n))
			if s.runParts(); s.unvouched {
				s.join(true)
			}
			s.across(s.chunk(n), gpu.NoFork)
			s.outward(s.chunk(n))
			s.runParts()
		}
		s.join(true)
		return
	}
	for n := 0; n < 2 || s.chunk(n-2).size > 0; n++ {
		s.across(s.chunk(n-1), gpu.ForkForSpeed)
		s.inward(s.chunk(n))
		s.outward(s.chunk(n - 2))
		s.runParts()
		// Every result needs the last chunk, so only that one waits before it leaves the island.
		s.join((s.chunk(n).size > 0 && s.chunk(n+1).size == 0) || (n > 1 && s.chunk(n-1).size == 0))
	}
}

func (s *script) join(vouch bool) {
	if !vouch || !s.unvouched {
		s.stage.join()
		return
	}
	s.stage.vouch()
	s.unvouched = false
}

func (s *script) runParts() {
	if len(s.parts) > 0 {
		s.stage.inside(s.parts)
		s.unvouched = true
	}
	s.parts = s.parts[:0]
}

func (s *script) inward(ch chunk) {
	switch {
	case s.alone() || ch.size == 0:
	case s.reduces:
		for k := range s.islands {
			s.reduceInside(s.segment(ch, k))
		}
	case s.rooted && s.hub == s.home:
		g := s.segment(ch, s.hub)
		root := slices.Index(s.mates(), s.root)
		part := Part{Verb: Broadcast, Send: s.work(g, 0), Receive: s.work(g, 0), Bytes: g.size, Peer: root}
		if root == s.index {
			part.Send = s.source(g, 0)
		}
		s.parts = append(s.parts, part)
	}
}

func (s *script) reduceInside(g segment) {
	if from, to := g.slice(s.index, len(s.mates())); g.isEven(len(s.mates())) {
		s.parts = append(s.parts, Part{Verb: ReduceScatter, Send: s.source(g, 0), Receive: s.work(g, from), Bytes: to - from})
		return
	}
	for owner := range s.mates() {
		for at, size := range g.runs(g.slice(owner, len(s.mates()))) {
			part := Part{Verb: Reduce, Send: s.source(g, at), Bytes: size, Peer: owner}
			if owner == s.index {
				part.Receive = s.work(g, at)
			}
			s.parts = append(s.parts, part)
		}
	}
}

func (s *script) outward(ch chunk) {
	// A reduce ends on the root's island, and a broadcast has begun there.
	if s.alone() || ch.size == 0 || (s.blocks && s.reduces) || (s.rooted && s.reduces != (s.hub == s.home)) {
		return
	}
	for k := range s.islands {
		g := s.segment(ch, k)
		if from, to := g.slice(s.index, len(s.mates())); g.isEven(len(s.mates())) {
			s.parts = append(s.parts, Part{Verb: AllGather, Send: s.result(g, from), Receive: s.work(g, 0), Bytes: to - from})
			continue
		}
		for owner := range s.mates() {
			for at, size := range g.runs(g.slice(owner, len(s.mates()))) {
				part := Part{Verb: Broadcast, Send: s.work(g, at), Receive: s.work(g, at), Bytes: size, Peer: owner}
				if owner == s.index {
					part.Send = s.result(g, at)
				}
				s.parts = append(s.parts, part)
			}
		}
	}
}

// across finalises each segment on its own island, so every rank gets the same bits.
func (s *script) across(ch chunk, fork gpu.Fork) {
	if ch.size == 0 {
		return
	}
	if g := s.segment(ch, s.home); s.alone() && !s.reduces && g.size > 0 && s.source(g, 0) != s.work(g, 0) {
		s.moves = append(s.moves, move{Leg: gpu.Leg{Src: s.source(g, 0), Dst: s.work(g, 0), Size: g.size, Way: s.way(path{peer: s.mates()[0], sends: true})}})
	}
	if ch.led {
		s.climb(s.segment(ch, s.hub), fork)
		return
	}
	last := len(s.islands) - 2
	for step := 0; s.reduces && step <= last; step++ {
		s.trade(s.segment(ch, s.ahead(-1-step)), true, role{fresh: step == 0})
		s.trade(s.segment(ch, s.ahead(-2-step)), false, role{fresh: true, finishes: step == last})
		s.runMoves(slicePlane, fork)
	}
	for step := 0; s.delivers && step <= last; step++ {
		s.trade(s.segment(ch, s.ahead(-step)), true, role{final: true})
		s.trade(s.segment(ch, s.ahead(-1-step)), false, role{final: true})
		s.runMoves(slicePlane, fork)
	}
}

// trade sends this rank's slice to its owners on the next island, or receives it from those on the one before.
func (s *script) trade(g segment, sends bool, r role) {
	island, sender := s.ahead(-1), s.ahead(-1)
	if sends {
		island, sender = s.ahead(1), s.home
	}
	from, to := g.slice(s.index, len(s.mates()))
	for partner, end := s.partners(island); partner < end; partner++ {
		theirFrom, theirTo := g.slice(partner, len(s.islands[island]))
		for at, size := range g.runs(max(from, theirFrom), min(to, theirTo)) {
			// Both ends see the same turn, and all of a rank's partners stay busy.
			turn := at<<20/g.size<<32 | uint64(sender)
			s.moves = append(s.moves, move{Leg: s.leg(g, at, size, path{slicePlane, s.islands[island][partner], sends}, r), turn: turn})
		}
	}
}

// climb reduces a segment towards the hub, and delivers it from there.
func (s *script) climb(g segment, fork gpu.Fork) {
	if s.index != 0 {
		return
	}
	add := func(island int, sends bool, r role) {
		s.moves = append(s.moves, move{Leg: s.leg(g, 0, g.size, path{treePlane, s.islands[island][0], sends}, r)})
	}
	up, fresh := s.towards(s.hub), true
	for _, branch := range s.branches {
		if branch != up && s.reduces {
			add(branch, false, role{fresh: fresh, finishes: up == s.home && branch == s.branches[len(s.branches)-1]})
			s.runMoves(treePlane, fork) // one after another, because they add to the same bytes
			fresh = false
		}
	}
	if up != s.home && s.reduces {
		add(up, true, role{fresh: fresh})
		s.runMoves(treePlane, fork)
	}
	if up != s.home && s.delivers {
		add(up, false, role{final: true})
		s.runMoves(treePlane, fork)
	}
	for _, branch := range s.branches {
		if branch != up && s.delivers {
			add(branch, true, role{final: true})
		}
	}
	s.runMoves(treePlane, fork)
}

// role says what a leg carries.
type role struct {
	fresh    bool // nothing from another island has been added to this rank's part
	finishes bool
	final    bool // it is a result, and only copied
}

func (s *script) leg(g segment, at, size uint64, p path, r role) gpu.Leg {
	l := gpu.Leg{Size: size, Way: s.way(p), Op: wire.Op(s.Op), Finishes: r.finishes}
	if !p.sends {
		l.Dst = s.work(g, at)
	}
	switch {
	case r.final && p.sends:
		l.Src, l.Op = s.result(g, at), wire.Sum
	case r.final:
	case r.fresh && s.alone():
		l.Src = s.source(g, at)
	case s.Scales(): // which has been done
		l.Src, l.Op = s.work(g, at), wire.Sum
	default:
		l.Src = s.work(g, at)
	}
	return l
}

func (s *script) way(p path) gpu.Way { return p.way(s.ranks) }

func (s *script) runMoves(on plane, fork gpu.Fork) {
	if len(s.moves) > 0 {
		slices.SortStableFunc(s.moves, func(a, b move) int { return cmp.Compare(a.turn, b.turn) })
		s.stage.across(on, s.moves, fork)
	}
	s.moves = s.moves[:0]
}
