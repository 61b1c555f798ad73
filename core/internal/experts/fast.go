package experts

import (
	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// A low-latency route has one exchange each way, and no counts before it: a message's last chunk tells its length. A token goes
// to a rank once, however many of its experts are there. It comes back once for each, since only its own rank has the weights.
type fastRoute struct {
	rows uint64 // that may come
	// For each of those and each choice: its place among the experts' tokens, and among those that go back.
	into, back uint64
	ranges     uint64 // of the latter
}

func (p *planner) fastRoute() (r fastRoute) {
	r.rows = p.ranks * p.Most
	r.into, r.back, r.ranges = p.keep(4*r.rows*p.Choices), p.keep(4*r.rows*p.Choices), p.keep(8*p.ranks)
	p.plan.Received = p.local * r.rows
	return r
}

// mostBack returns how many rows can go back to one rank.
func (p *planner) mostBack() uint64 { return p.Most * min(p.Choices, p.local) }

// longestMessage is that of any call on tokens of this width.
func (p *planner) longestMessage() uint64 {
	return max(p.mostBack()*2*p.Width, p.Most*wire.RoundUp(2*p.Width+8*p.Choices+4, vector))
}

func (p *planner) dispatchFast() {
	r := p.fastRoute()
	t, s := p.newTrade(r.rows, r.rows), p.byRank(work.EachToken)
	s.Region, s.Counts, s.Places, s.Verdict = uint32(p.Most), p.take(4*p.ranks), p.take(4*p.Tokens*p.ranks), p.take(verdictSize)
	p.sort(s)
	t.Out, t.In.Region, t.Verdict = work.Side{Counts: s.Counts, Step: 1, Region: s.Region}, s.Region, s.Verdict
	p.measure(t)

	own := work.Tokens{Values: p.rows("sent values", p.Send.Values, p.Tokens, 2*p.Width, vector, false), Experts: s.Experts, Rows: s.Rows}
	packing := p.move(own, p.records(t.out, r.rows))
	packing.Places, packing.Fanout, packing.Flags = s.Places, s.Columns, uint32(p.when(ToFP8, work.Quantizes)|p.when(RoundScales, work.Rounds))
	p.scatter(packing)
	p.exchange(t, p.Most*p.size, p.longestMessage())
	p.handOut(r, p.records(t.in, r.rows), t.Spans)
}

// handOut gives each of this rank's experts the tokens that have come for it.
func (p *planner) handOut(r fastRoute, in work.Tokens, spans uint64) {
	all := work.Sort{
		Experts: in.Experts, Arrived: spans, Each: uint32(p.Most), Record: uint32(p.size), Rows: in.Rows, Unit: work.EachExpert,
		First: uint32(p.rank * p.local), Width: uint32(p.local), Columns: 1, Places: r.back, Ranges: r.ranges,
	}
	each := all
	each.Width, each.Columns, each.Region, each.Places = 1, uint32(p.local), in.Rows, r.into
	each.Counts, each.Tally = p.uses("counts of what has arrived", p.Arrived, 4*p.local, 4, true), p.optional("tally", p.Tally, 4*p.local, 4)
	each.Ranges = p.optional("ranges", p.Ranges, 8*p.local*p.ranks, 8)
	p.sort(all)
	p.sort(each)

	rows, scales := p.plan.Received, p.scales/max(p.when(Exponents, 4), 1)
	s := p.unpacking(in, work.Tokens{
		Values: p.rows("received values", p.Receive.Values, rows, p.values, vector, true),
		Origin: work.View{At: p.optional("origins", p.Origins, 4*rows, 4), Stride: 4},
		Scales: work.View{At: p.uses("received scales", p.Receive.Scales, rows*scales, 4, true), Stride: 4},
		Rows:   uint32(rows), ScaleStep: 4 * r.rows, ScaleBlock: r.rows * scales, BlockRows: in.Rows,
	})
	s.Places, s.Fanout, s.Choices = r.into, uint32(p.Choices), 0
	s.Flags |= uint32(p.when(Exponents, work.GivesExponents))
	p.scatter(s)
}

func (p *planner) combineFast() {
	r, sent, received := p.fastRoute(), p.ranks*p.mostBack(), p.Tokens*p.Choices
	t, s, places := p.newTrade(sent, received), p.byRank(work.EachExpert), p.take(4*received)
	s.Verdict = p.take(verdictSize)
	t.goBy(work.Side{Counts: r.ranges, Step: 2}, work.Side{Counts: p.place(s, places), Step: 1})
	t.Verdict = s.Verdict
	p.measure(t)

	packing := p.move(p.callers(p.Send, p.plan.Received, false), p.records(t.out, sent))
	packing.Sources, packing.Places, packing.Rows = r.into, r.back, uint32(r.rows*p.Choices)
	p.scatter(packing)
	p.exchange(t, p.mostBack()*p.size, p.longestMessage())
	p.lastSum(p.records(t.in, received), places, p.Choices).Factors = p.uses("sent weights", p.Send.Weights, 4*received, 4, false)
}
