package experts

import (
	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/sched"
)

// A counted route has one hop, or two if there are relays: to each host, and from there to each of its ranks. A combine goes the way back.

// run is the records that go to one peer, or come from it.
type run struct{ peer, rows uint64 }

// hop is its runs in a dispatch, in the order in which they lie.
type hop struct{ out, in []run }

func rowsOf(runs []run) (rows uint64) {
	for _, r := range runs {
		rows += r.rows
	}
	return rows
}

// hops returns the one to the hosts, and the one to the ranks. What comes by the last is in the order of the sources.
func (p *planner) hops() (first, last hop) {
	count := func(source, column uint64) uint64 { return uint64(p.Setting.Counts[2*p.ranks*source+column]) }
	var sources []uint64
	for source := range p.ranks {
		relay := p.relay(source, p.home())
		if last.in = append(last.in, run{relay, count(source, p.rank)}); relay == p.rank {
			sources, first.in = append(sources, source), append(first.in, run{source, count(source, p.ranks+p.home())})
		}
	}
	for host := range uint64(len(p.on)) {
		first.out = append(first.out, run{p.relay(p.rank, host), count(p.rank, p.ranks+host)})
	}
	for rank := range p.ranks {
		for i := 0; i < len(sources) && p.serves(rank); i++ {
			last.out = append(last.out, run{rank, count(sources[i], rank)})
		}
	}
	return first, last
}

// cross sends the runs at one address, and receives the others at another.
func (p *planner) cross(sent []run, from uint64, received []run, to uint64) {
	var all Transfers
	add := func(runs []run, at uint64, sends bool) {
		for _, r := range runs {
			if size := r.rows * p.size; size > 0 {
				all, at = append(all, sched.Transfer{Peer: int(r.peer), Sends: sends, Address: at, Bytes: size}), at+size
			}
		}
	}
	add(sent, from, true)
	add(received, to, false)
	p.add(all)
}

// area takes room for the records of some runs.
func (p *planner) area(runs []run) work.Tokens {
	return p.records(p.take(rowsOf(runs)*p.size), rowsOf(runs))
}

// countedRoute has each token's places in its first hop, and those of each that this rank relays in the last.
type countedRoute struct {
	first, last     hop
	places, relayed uint64
	columns, mates  uint64
}

func (p *planner) countedRoute() (r countedRoute) {
	r.first, r.last = p.hops()
	if r.columns, r.mates = p.ranks, uint64(len(p.on[p.home()])); p.relays {
		r.columns = uint64(len(p.on))
	}
	r.places, r.relayed = p.keep(4*p.Tokens*r.columns), p.keep(4*rowsOf(r.first.in)*r.mates)
	p.plan.Received = rowsOf(r.last.in)
	return r
}

// pack scatters the caller's tokens to their places.
func (p *planner) pack(to work.Tokens, places, fanout uint64) {
	s := p.move(p.callers(p.Send, p.Tokens, false), to)
	s.From.Mask, s.Places, s.Fanout = work.View{At: p.Mask, Stride: p.ranks}, places, uint32(fanout)
	p.scatter(s)
}

func (p *planner) dispatchCounted() {
	r := p.countedRoute()
	out := p.area(r.last.out)
	if used := p.used; p.relays {
		p.relayDispatch(r, out)
		p.used = used
	} else {
		if !p.has(Again) {
			p.place(p.byMask(), r.places)
		}
		p.pack(out, r.places, r.columns)
	}
	in := p.area(r.last.in)
	p.cross(r.last.out, out.Values.At, r.last.in, in.Values.At)
	p.scatter(p.unpacking(in, p.callers(p.Receive, p.plan.Received, true)))
}

// relayDispatch takes the tokens to their hosts, and leaves those that this rank hands out where the last hop starts.
func (p *planner) relayDispatch(r countedRoute, last work.Tokens) {
	out, in, mates := p.area(r.first.out), p.area(r.first.in), uint64(0)
	if !p.has(Again) {
		var hosts work.Sort
		hosts, mates = p.byHost()
		p.place(hosts, r.places)
	}
	p.pack(out, r.places, r.columns)
	if p.cross(r.first.out, out.Values.At, r.first.in, in.Values.At); !p.has(Again) {
		p.place(work.Sort{Mask: in.Mask, ColumnOf: mates, Rows: in.Rows, Columns: uint32(r.mates)}, r.relayed)
	}
	whole := func(t work.Tokens) work.Tokens { return work.Tokens{Values: t.Values, Rows: t.Rows} }
	p.scatter(work.Scatter{From: whole(in), To: whole(last), Places: r.relayed, Rows: in.Rows, Fanout: uint32(r.mates), Vectors: uint32(p.size / vector)})
}

func (p *planner) combineCounted() {
	r := p.countedRoute()
	back, sent := p.area(r.last.out), p.callers(p.Send, p.plan.Received, false)
	used := p.used
	if p.size != p.values { // or the caller's tokens are their own records
		own := sent
		sent = p.area(r.last.in)
		p.scatter(p.move(own, sent))
	}
	if p.cross(r.last.in, sent.Values.At, r.last.out, back.Values.At); p.relays {
		p.used = used
		sums, home := p.area(r.first.in), p.area(r.first.out)
		p.sum(back, sums, r.relayed, r.mates)
		p.cross(r.first.in, sums.Values.At, r.first.out, home.Values.At)
		back = home
	}
	p.lastSum(back, r.places, r.columns)
}
