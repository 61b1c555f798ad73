package experts

import "github.com/hetlink/hetlink/core/internal/gpu/work"

// On a bounded route the counts stay on the device. It has no relays, since the host could not tell how much room those need.
type boundedRoute struct {
	counts, places, verdict, filled uint64
	out, in                         work.Side // of a dispatch
}

func (p *planner) boundedRoute() (r boundedRoute) {
	r.counts, r.places, r.verdict, r.filled = p.keep(4*p.ranks*p.ranks), p.keep(4*p.Tokens*p.ranks), p.keep(verdictSize), p.keep(4)
	r.out, r.in = work.Side{Counts: r.counts + 4*p.ranks*p.rank, Step: 1}, work.Side{Counts: r.counts + 4*p.rank, Step: uint32(p.ranks)}
	p.plan.Received = p.Most
	return r
}

func (t *trade) goBy(out, in work.Side) {
	t.Out.Counts, t.Out.Step, t.In.Counts, t.In.Step = out.Counts, out.Step, in.Counts, in.Step
}

func (p *planner) dispatchBounded() {
	r, t := p.boundedRoute(), p.newTrade(p.Tokens*p.ranks, p.Most)
	if !p.has(Again) {
		s := p.byMask()
		s.Verdict = r.verdict
		p.add(Copy{r.out.Counts, p.place(s, r.places), 4 * p.ranks})
		p.add(Gather{r.counts, 4 * p.ranks})
	}
	t.goBy(r.out, r.in)
	t.Verdict, t.Filled = r.verdict, r.filled
	p.measure(t)
	p.pack(p.records(t.out, p.Tokens*p.ranks), r.places, p.ranks)
	p.exchange(t, 0, 0)
	s := p.unpacking(p.records(t.in, p.Most), p.callers(p.Receive, p.Most, true))
	s.Filled = r.filled
	p.scatter(s)
}

func (p *planner) combineBounded() {
	r, t := p.boundedRoute(), p.newTrade(p.Most, p.Tokens*p.ranks)
	t.goBy(r.in, r.out)
	p.measure(t)
	s := p.move(p.callers(p.Send, p.Most, false), p.records(t.out, p.Most))
	s.Filled = r.filled
	p.scatter(s)
	p.exchange(t, 0, 0)
	p.lastSum(p.records(t.in, p.Tokens*p.ranks), r.places, p.ranks)
}
