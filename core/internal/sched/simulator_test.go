package sched

import (
	"container/heap"
	"math/bits"
	"time"

	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// The simulator runs real schedules chunk by chunk, in virtual time and without data. It has FIFOs of their real
// size, and queues at each NIC and at each GPU's bus. The libraries are a formula, and nothing is packed or lost.

// machine is the hardware that it stands for. Rates are in MB/s.
type machine struct {
	perHost, nics int // ranks and NICs of a host
	wire.Network
	bus, block uint32 // what a GPU moves to or from pinned memory, and what one of the kernel's blocks does
}

// queue is a resource that serves in the order of arrival.
type queue struct{ free time.Duration }

func (q *queue) serve(at time.Duration, bytes uint64, rate uint32) time.Duration {
	q.free = max(q.free, at) + flowTime(bytes, rate)
	return q.free
}

// pipe is a connector's two ends.
type pipe struct {
	arrived, freed []time.Duration // of each chunk so far
	slots          int
	sleeper        *strand // the end that waits for the other
}

// strand is a transfer, or a whole Ring, whose chunks go one after another.
type strand struct {
	rank        *simRank
	launch      *simLaunch
	in, out     *pipe
	peer        int
	ring        *work.Ring
	transfer    work.Transfer
	next, count uint64
	at          time.Duration
	ahead       *strand // on the same pipe
	behind      *strand
}

type simLaunch struct {
	step    *Step
	opened  int // transfers
	running int // strands of its phase
	notices int
	end     time.Duration
	then    func(time.Duration)
}

type simRank struct {
	*Topology
	steps    []Step
	bus      [2]queue
	forks    []*Step // that have yet to start
	forking  bool
	forkedAt time.Duration
	joining  func()
}

type simulator struct {
	machine
	ranks   []*simRank
	pipes   map[[3]int]*pipe
	nic     [][2]queue
	due     strands
	meeting map[int][]func(time.Duration) // by island, those that are in its library
	met     map[int]time.Duration
	end     time.Duration
	ended   int
}

type strands []*strand

func (h strands) Len() int           { return len(h) }
func (h strands) Less(i, k int) bool { return h[i].at < h[k].at }
func (h strands) Swap(i, k int)      { h[i], h[k] = h[k], h[i] }
func (h *strands) Push(s any)        { *h = append(*h, s.(*strand)) }
func (h *strands) Pop() any {
	last := (*h)[len(*h)-1]
	*h = (*h)[:len(*h)-1]
	return last
}

// simulate returns when the last rank ends a call that all start at once, or 0 if some never does.
func (m machine) simulate(first *Topology, call Call, how Choice) time.Duration {
	s := &simulator{machine: m, pipes: map[[3]int]*pipe{}, nic: make([][2]queue, first.Size), meeting: map[int][]func(time.Duration){}, met: map[int]time.Duration{}}
	for rank := range first.Size {
		t, schedule := *first, new(Schedule)
		if t.Rank = rank; t.HasLibraries() {
			t.home = t.islandOf(rank)
			t.index = rank - t.Mates()[0] // they are consecutive here
		}
		c, _ := t.Check(call)
		c.Scratch = scratchAt
		_ = schedule.Collective(&t, c, how)
		s.ranks = append(s.ranks, &simRank{Topology: &t, steps: schedule.Steps})
	}
	for _, r := range s.ranks {
		s.proceed(r, 0)
	}
	for len(s.due) > 0 {
		s.move(heap.Pop(&s.due).(*strand))
	}
	if s.ended < first.Size {
		return 0
	}
	return s.end
}

// proceed starts a rank's next step on its stream.
func (s *simulator) proceed(r *simRank, at time.Duration) {
	if len(r.steps) == 0 {
		s.end, s.ended = max(s.end, at), s.ended+1
		return
	}
	step, then := &r.steps[0], func(at time.Duration) { s.proceed(r, at) }
	switch {
	case step.Parts == nil && step.Fork == work.NoFork && r.forking:
		r.joining = func() { s.proceed(r, max(at, r.forkedAt)) }
		return
	case step.Parts != nil:
		r.steps = r.steps[1:]
		s.meet(r, step.Parts, at, then)
	case step.Fork != work.NoFork:
		if r.steps, r.forks = r.steps[1:], append(r.forks, step); !r.forking {
			s.runForks(r, at)
		}
		then(at)
	default:
		r.steps = r.steps[1:]
		s.launch(r, step, max(at, r.forkedAt), then)
	}
}

func (s *simulator) runForks(r *simRank, at time.Duration) {
	if r.forkedAt, r.forking = max(at, r.forkedAt), len(r.forks) > 0; r.forking {
		step := r.forks[0]
		r.forks = r.forks[1:]
		s.launch(r, step, r.forkedAt, func(at time.Duration) { s.runForks(r, at) })
	} else if join := r.joining; join != nil {
		r.joining = nil
		join()
	}
}

// meet has an island's library run once all its ranks have come: a tree's latency, and a ring's bytes.
func (s *simulator) meet(r *simRank, parts []Part, at time.Duration, then func(time.Duration)) {
	mates, hop := uint64(len(r.Mates())), s.LibraryNear
	s.meeting[r.home], s.met[r.home] = append(s.meeting[r.home], then), max(s.met[r.home], at)
	if len(s.meeting[r.home]) < int(mates) {
		return
	}
	if r.Mates()[0]/s.perHost != r.Mates()[mates-1]/s.perHost {
		hop = wire.Hop{Latency: s.LibraryFar.Latency, Rate: min(hop.Rate, s.LibraryFar.Rate*uint32(s.nics))}
	}
	end := s.met[r.home] + libraryTime + time.Duration(bits.Len64(mates-1))*time.Duration(hop.Latency)
	for _, p := range parts {
		end += flowTime(map[Verb]uint64{AllReduce: 2 * (p.Bytes - p.Bytes/mates), Reduce: p.Bytes, Broadcast: p.Bytes, ReduceScatter: p.Bytes * (mates - 1), AllGather: p.Bytes * (mates - 1)}[p.Verb], hop.Rate)
	}
	all := s.meeting[r.home]
	delete(s.meeting, r.home)
	for _, then := range all {
		then(end)
	}
}

func (s *simulator) pipeOf(r *simRank, x work.Transfer) (_ *pipe, peer int) {
	p := r.pathOf(x)
	key := [3]int{int(p.Plane), p.Peer, r.Rank}
	if p.Sends {
		key[1], key[2] = r.Rank, p.Peer
	}
	if p.Peer != r.Rank && s.pipes[key] == nil {
		s.pipes[key] = &pipe{slots: int(r.GeometryOf(p.Plane).Slots)}
		if p.Peer/s.perHost != r.Rank/s.perHost { // each end has a FIFO
			s.pipes[key].slots *= 2
		}
	}
	return s.pipes[key], p.Peer
}

func (s *simulator) launch(r *simRank, step *Step, at time.Duration, then func(time.Duration)) {
	l := &simLaunch{step: step, end: at + time.Duration(s.Launch), then: then}
	if ring := &step.Ring; ring.Rounds > 0 {
		in, _ := s.pipeOf(r, step.Transfers[work.FromPrev])
		out, next := s.pipeOf(r, step.Transfers[work.ToNext])
		l.opened, l.running = len(step.Transfers), 1
		heap.Push(&s.due, &strand{rank: r, launch: l, in: in, out: out, peer: next, ring: ring, count: 2 + uint64(ring.Items), at: l.end})
		return
	}
	s.openPhase(r, l)
}

func (s *simulator) openPhase(r *simRank, l *simLaunch) {
	last := map[work.Way]*strand{}
	for first, all := true, l.step.Transfers; l.opened < len(all) && (first || all[l.opened].Flags&work.Waits == 0); l.opened, first = l.opened+1, false {
		x := all[l.opened]
		next := &strand{rank: r, launch: l, transfer: x, count: x.Chunks(), at: l.end, ahead: last[x.Way]}
		if next.in, next.peer = s.pipeOf(r, x); x.Way.Sends() {
			next.in, next.out = nil, next.in
		}
		if x.Flags&work.OnRing != 0 {
			l.notices++
		} else {
			l.running++
		}
		if last[x.Way] = next; next.ahead != nil {
			next.ahead.behind = next
		} else {
			heap.Push(&s.due, next)
		}
	}
}

// chunk returns what a strand does next. A Ring starts with its two notices, if it has them.
func (st *strand) chunk() (takes, gives bool, bytes uint64) {
	switch {
	case st.ring == nil:
		return st.in != nil, st.out != nil, min(uint64(st.transfer.Piece), st.transfer.Bytes()-st.next*uint64(st.transfer.Piece))
	case st.next < 2:
		return st.next == 1 && st.ring.Notices&work.TakeNotice != 0, st.next == 0 && st.ring.Notices&work.GiveNotice != 0, 0
	}
	item := st.ring.Item(uint32(st.next - 2))
	return item.Does&take != 0, item.Does&give != 0, item.Size
}

func (s *simulator) wake(p *pipe) {
	if sleeper := p.sleeper; sleeper != nil {
		p.sleeper = nil
		heap.Push(&s.due, sleeper)
	}
}

// move does a strand's next chunk if that is due, and otherwise puts it back for when it is.
func (s *simulator) move(st *strand) {
	takes, gives, bytes := st.chunk()
	at, r := st.at, st.rank
	if takes && len(st.in.freed) == len(st.in.arrived) {
		st.in.sleeper = st
		return
	} else if takes {
		at = max(at, st.in.arrived[len(st.in.freed)])
	}
	if gives && len(st.out.arrived)-len(st.out.freed) >= st.out.slots {
		st.out.sleeper = st
		return
	} else if gives && len(st.out.arrived) >= st.out.slots {
		at = max(at, st.out.freed[len(st.out.arrived)-st.out.slots])
	}
	if at > st.at {
		st.at = at
		heap.Push(&s.due, st)
		return
	}
	done := at + flowTime(bytes, s.block)
	for way, crosses := range [2]bool{takes, gives} {
		if crosses {
			done = max(done, r.bus[way].serve(at, bytes, s.bus))
		}
	}
	if st.launch.end = max(st.launch.end, done); takes {
		st.in.freed = append(st.in.freed, done)
		s.wake(st.in)
	}
	if gives {
		st.out.arrived = append(st.out.arrived, s.carry(r.Rank, st.peer, done, bytes))
		s.wake(st.out)
	}
	if st.next++; st.next < st.count {
		heap.Push(&s.due, st)
	} else {
		s.finish(st)
	}
}

// carry returns when a chunk arrives.
func (s *simulator) carry(from, to int, at time.Duration, bytes uint64) time.Duration {
	if from/s.perHost == to/s.perHost {
		return at + time.Duration(s.Near.Latency)
	}
	nicOf := func(rank int) int { return rank - rank%s.perHost + rank%s.perHost*s.nics/s.perHost }
	left := s.nic[nicOf(from)][0].serve(at, bytes, s.Far.Rate)
	return s.nic[nicOf(to)][1].serve(left-flowTime(bytes, s.Far.Rate), bytes, s.Far.Rate) + time.Duration(s.Far.Latency)
}

func (s *simulator) finish(st *strand) {
	l := st.launch
	if st.behind != nil {
		st.behind.at = st.at
		heap.Push(&s.due, st.behind)
	}
	if st.transfer.Flags&work.OnRing != 0 {
		l.notices--
	} else if l.running--; l.running == 0 {
		s.openPhase(st.rank, l)
	}
	if l.running+l.notices == 0 {
		l.then(l.end)
	}
}
