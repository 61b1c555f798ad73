package experts

import (
	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// record is a token on its way: the bytes of each field, in their order.
type record struct {
	values, experts, scales, weights, origin, mask uint64

	payload uint64 // those that the caller knows of
	size    uint64
	choices uint64 // if they matter
}

func recordOf(c *Call, h *Hosts) record {
	r := record{values: c.Width * wire.Type(c.Type).Size(), scales: 4 * c.Scales, weights: c.when(WithWeights, 4*c.Choices)}
	switch fast := c.Mode == LowLatency; {
	case fast && c.Kind == Combine:
		r.weights, r.choices = 0, c.Choices
	case fast:
		r.experts, r.scales, r.weights, r.origin = 8*c.Choices, c.when(ToFP8, 4*c.Width/work.Scaled), 0, 4
	case c.Kind != Combine:
		if r.experts = c.when(WithExperts, 8*c.Choices); c.isFP8() {
			r.origin = 4
		}
		if h.relays && c.Mode == Counted && !c.has(Again) {
			r.mask = h.ranks
		}
	}
	if r.experts+r.weights > 0 {
		r.choices = c.Choices
	}
	r.payload = r.values + r.experts + r.scales + r.weights
	r.size = wire.RoundUp(r.payload+r.origin+r.mask, vector)
	return r
}

// records returns the fields of so many at an address.
func (r record) records(at, rows uint64) work.Tokens {
	return r.fields(work.View{At: at, Stride: r.size}, work.View{At: at + r.values, Stride: r.size}, rows)
}

// fields returns those of records whose tails, all that follows the values, may lie elsewhere.
func (r record) fields(values, tails work.View, rows uint64) work.Tokens {
	next := func(size uint64) (v work.View) {
		if size > 0 {
			v = tails
		}
		tails.At += size
		return v
	}
	return work.Tokens{
		Values: values, Experts: next(r.experts), Scales: next(r.scales), Weights: next(r.weights), Origin: next(r.origin), Mask: next(r.mask),
		ScaleStep: 4, Rows: uint32(rows), BlockRows: work.Nowhere,
	}
}

// callers returns so many of the caller's tokens, with the fields of a record.
func (p *planner) callers(f Fields, rows uint64, written bool) work.Tokens {
	role := "sent "
	if written {
		role = "received "
	}
	t := work.Tokens{
		Values:  p.rows(role+"values", f.Values, rows, p.values, vector, written),
		Experts: p.rows(role+"experts", f.Experts, rows, p.experts, 8, written),
		Weights: p.rows(role+"weights", f.Weights, rows, p.weights, 4, written),
		Rows:    uint32(rows), BlockRows: work.Nowhere, ScaleStep: 4,
	}
	if written {
		t.Scales = p.rows(role+"scales", f.Scales, rows, p.scales, 4, true)
	} else if p.scales > 0 && rows > 0 {
		size := 4 * (extent(rows, p.ScaleStrides[0]) + extent(p.Scales, p.ScaleStrides[1]) + 1)
		t.Scales, t.ScaleStep = work.View{At: p.uses(role+"scales", f.Scales, size, 4, false), Stride: 4 * p.ScaleStrides[0]}, 4*p.ScaleStrides[1]
	}
	return t
}

// move returns a scatter of each field of a record.
func (p *planner) move(from, to work.Tokens) work.Scatter {
	s := work.Scatter{
		From: from, To: to, Rows: from.Rows, Vectors: uint32(p.values / vector), Scales: uint32(p.scales / 4),
		Choices: uint32(max(p.experts/8, p.weights/4)), Ranks: uint32(p.ranks),
	}
	if wire.Type(p.Type) == wire.Float8E4M3FNUZ {
		s.Flags = work.FNUZ
	}
	return s
}

// unpacking returns one from records that have come to the caller's tokens.
func (p *planner) unpacking(from, to work.Tokens) work.Scatter {
	s := p.move(from, to)
	s.First, s.Width = uint32(p.rank*p.local), uint32(p.local)
	if s.Flags |= work.Unpacks; p.isFP8() {
		s.Flags |= work.Converts
	}
	if p.Mode != LowLatency {
		s.Flags |= uint32(p.when(Exponents, work.HasExponents))
	}
	return s
}

// sum adds up rows from their places among records.
func (p *planner) sum(from, to work.Tokens, places, fanout uint64) *work.Sum {
	r := &work.Routing{Does: work.Sums, Sum: work.Sum{
		Values: from.Values, Weights: from.Weights, ToValues: to.Values, ToWeights: to.Weights, Places: places,
		Rows: to.Rows, Sources: from.Rows, Fanout: uint32(fanout), Vectors: uint32(p.values / vector), Choices: uint32(p.weights / 4),
	}}
	if to.Rows > 0 {
		p.add(r)
	}
	return &r.Sum
}

// lastSum gives the caller's tokens, with the biases.
func (p *planner) lastSum(from work.Tokens, places, fanout uint64) *work.Sum {
	s := p.sum(from, p.callers(p.Receive, p.Tokens, true), places, fanout)
	s.Bias = p.uses("bias", p.Bias[0], min(p.Bias[0], 1)*p.Tokens*p.values, vector, false)
	s.OtherBias = p.uses("second bias", p.Bias[1], min(p.Bias[1], 1)*p.Tokens*p.values, vector, false)
	return s
}
