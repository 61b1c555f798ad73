package experts

import (
	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/sched"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// Plan is one rank's steps for one call.
type Plan struct {
	Sizes
	Steps   []Step
	Buffers []Buffer // all that the steps touch of the caller's
}

// Step is a *work.Routing, a Copy, a Gather, Transfers or a *sched.Trade. Each follows the one before on the caller's stream.
type Step any

// Copy is within the rank.
type Copy struct{ Dst, Src, Size uint64 }

// Gather is an all-gather in place, of so many bytes for each rank.
type Gather struct{ At, Size uint64 }

// Transfers are an all-to-all whose sizes the host knows.
type Transfers []sched.Transfer

// Buffer is memory on the rank's device.
type Buffer struct {
	Name            string
	At, Size, Align uint64
	Written         bool
}

// Setting is what a plan needs beside its call.
type Setting struct {
	*Hosts
	TablesAt uint64   // where the device sees the Hosts' Tables
	Report   uint64   // and where it leaves the ReportSize bytes of a count
	Counts   []uint32 // of a counted route
}

// planner lays a call's memory out as it makes the steps. Where the caller has given none, only the sizes count.
type planner struct {
	*Call
	Setting
	plan  Plan
	used  uint64 // of the room
	local uint64 // experts on a rank
	record
}

// Check comes before any other use of a call.
func (h *Hosts) Check(c *Call) error { return c.check(h.ranks) }

// Make returns the plan of a call that has been checked.
func Make(c *Call, s Setting) Plan {
	p := planner{Call: c, Setting: s, local: c.Experts / s.ranks, record: recordOf(c, s.Hosts)}
	switch dispatches := c.Kind == Dispatch; {
	case c.Kind == Layout:
		p.layout()
	case c.Kind == Count:
		p.count()
	case c.Mode == Counted && dispatches:
		p.dispatchCounted()
	case c.Mode == Counted:
		p.combineCounted()
	case c.Mode == Bounded && dispatches:
		p.dispatchBounded()
	case c.Mode == Bounded:
		p.combineBounded()
	case dispatches:
		p.dispatchFast()
	default:
		p.combineFast()
	}
	p.uses("route", c.Route, p.plan.Route, vector, true)
	p.uses("room", c.Room, p.plan.Room, vector, true)
	return p.plan
}

// take returns a part of the room, which lasts for the call.
func (p *planner) take(size uint64) uint64 {
	at := p.used
	p.used += wire.RoundUp(max(size, 1), wire.ChunkAlign)
	p.plan.Room = max(p.plan.Room, p.used)
	return p.Room + at
}

// keep returns a part of the route. Each call on a route asks for the same parts.
func (p *planner) keep(size uint64) uint64 {
	at := p.plan.Route
	p.plan.Route += wire.RoundUp(max(size, 1), vector)
	return p.Route + at
}

// uses returns the address of one of the caller's buffers, or 0 if that is empty.
func (p *planner) uses(name string, at, size, align uint64, written bool) uint64 {
	if size == 0 {
		return 0
	}
	p.plan.Buffers = append(p.plan.Buffers, Buffer{name, at, size, align, written})
	return at
}

// rows is uses for rows that follow each other.
func (p *planner) rows(name string, at, rows, size, align uint64, written bool) work.View {
	return work.View{At: p.uses(name, at, rows*size, align, written), Stride: size}
}

// optional is uses for an output that the caller need not want.
func (p *planner) optional(name string, at, size, align uint64) uint64 {
	return p.uses(name, at, min(at, 1)*size, align, true)
}

func (p *planner) add(s Step) { p.plan.Steps = append(p.plan.Steps, s) }

func (p *planner) sort(s work.Sort) {
	s.Choices, s.Ranks = uint32(p.Choices), uint32(p.ranks)
	p.add(&work.Routing{Does: work.Sorts, Sort: s})
}

// place gives the rows of each column the places after those of the one before. It returns where the columns' counts are.
func (p *planner) place(s work.Sort, places uint64) (counts uint64) {
	s.Counts = p.take(4 * uint64(s.Columns))
	p.sort(s)
	s.Earlier, s.Counts, s.Places, s.Verdict, s.All = s.Counts, 0, places, 0, 0
	p.sort(s)
	return s.Earlier
}

func (p *planner) scatter(s work.Scatter) {
	if s.Fanout = max(s.Fanout, 1); s.Rows > 0 {
		p.add(&work.Routing{Does: work.Scatters, Scatter: s})
	}
}

// trade is an exchange of records whose counts only the device knows.
type trade struct {
	work.Measure
	out, in uint64 // where the records are
	size    uint64 // of both
}

// newTrade takes room for so many records each way. The caller says where the counts are.
func (p *planner) newTrade(sent, received uint64) *trade {
	t := &trade{out: p.take(sent * p.size), in: p.take(received * p.size)}
	t.size = p.Room + p.used - t.out
	t.Measure = work.Measure{
		In: work.Side{Start: t.in - t.out, Rows: uint32(received)}, Spans: p.take(2 * work.SpanSize * p.ranks), Ranks: uint32(p.ranks), Record: uint32(p.size),
	}
	return t
}

func (p *planner) measure(t *trade) { p.add(&work.Routing{Does: work.Measures, Measure: t.Measure}) }

func (p *planner) exchange(t *trade, longest, later uint64) {
	p.add(&sched.Trade{Signature: p.signature(), Address: t.out, Size: t.size, Spans: t.Spans, Longest: longest, Expected: later})
}

func (p *planner) signature() wire.Signature {
	kind, most := wire.Dispatch, uint64(0)
	if p.Kind == Combine {
		kind = wire.Combine
	}
	if p.Mode == LowLatency {
		most = p.Most
	}
	return wire.ExpertSignature(kind, p.payload, p.choices, most, p.Experts)
}
