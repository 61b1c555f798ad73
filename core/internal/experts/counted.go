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

// area holds the records of some runs. Their values lie apart from their tails, so that those can be the caller's own and need no copy.
type area struct {
	work.Tokens
	runs  []run
	tails work.View
}

// area takes room for all of one.
func (p *planner) area(runs []run) area {
	return p.areaOf(runs, work.View{At: p.take(rowsOf(runs) * p.values), Stride: p.values})
}

// areaOf takes room for the tails alone.
func (p *planner) areaOf(runs []run, values work.View) area {
	tails := work.View{Stride: p.size - p.values}
	if tails.Stride == p.values {
		tails.Stride += vector
	}
	tails.At = p.take(rowsOf(runs) * tails.Stride)
	return area{p.fields(values, tails, rowsOf(runs)), runs, tails}
}

// parts are in the order in which they cross. Tails go first and never have the size of values, so that a rank which expects none notices them.
func (a area) parts() [2]work.View { return [2]work.View{a.tails, a.Values} }

// cross sends one area's runs, and receives the other's.
func (p *planner) cross(sent, received area) {
	var all Transfers
	for i, a := range [2]area{sent, received} {
		for _, part := range a.parts() {
			for _, r := range a.runs {
				if size := r.rows * part.Stride; size > 0 {
					all, part.At = append(all, sched.Transfer{Peer: int(r.peer), Sends: i == 0, Address: part.At, Bytes: size}), part.At+size
				}
			}
		}
	}
	p.add(all)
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
		p.pack(out.Tokens, r.places, r.columns)
	}
	own := p.callers(p.Receive, p.plan.Received, true)
	in := p.areaOf(r.last.in, own.Values)
	if p.cross(out, in); in.tails.Stride > 0 {
		p.scatter(p.unpacking(in.Tokens, own))
	}
}

// relayDispatch takes the tokens to their hosts, and leaves those that this rank hands out where the last hop starts.
func (p *planner) relayDispatch(r countedRoute, last area) {
	out, in, mates := p.area(r.first.out), p.area(r.first.in), uint64(0)
	if !p.has(Again) {
		var hosts work.Sort
		hosts, mates = p.byHost()
		p.place(hosts, r.places)
	}
	p.pack(out.Tokens, r.places, r.columns)
	if p.cross(out, in); !p.has(Again) {
		p.place(work.Sort{Mask: in.Mask, ColumnOf: mates, Rows: in.Rows, Columns: uint32(r.mates)}, r.relayed)
	}
	for i, part := range in.parts() {
		if part.Stride > 0 {
			from, to := work.Tokens{Values: part, Rows: in.Rows}, work.Tokens{Values: last.parts()[i], Rows: last.Rows}
			p.scatter(work.Scatter{From: from, To: to, Places: r.relayed, Rows: in.Rows, Fanout: uint32(r.mates), Vectors: uint32(part.Stride / vector)})
		}
	}
}

func (p *planner) combineCounted() {
	r := p.countedRoute()
	back, own := p.area(r.last.out), p.callers(p.Send, p.plan.Received, false)
	used := p.used
	sent := p.areaOf(r.last.in, own.Values)
	if sent.tails.Stride > 0 {
		p.scatter(p.move(own, sent.Tokens))
	}
	if p.cross(sent, back); p.relays {
		p.used = used
		sums, home := p.area(r.first.in), p.area(r.first.out)
		p.sum(back.Tokens, sums.Tokens, r.relayed, r.mates)
		p.cross(sums, home)
		back = home
	}
	p.lastSum(back.Tokens, r.places, r.columns)
}
