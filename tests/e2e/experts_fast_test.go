package e2e

import (
	"math"
	"slices"
)

// quantized returns a row's FP8 codes and scales.
func quantized(row []float32, rounds bool) (codes []byte, scales []float32) {
	for group := range slices.Chunk(row, 128) {
		most := float32(1e-4)
		for _, x := range group {
			most = max(most, x, -x)
		}
		scale, factor := most*(float32(1)/448), 448/most
		if rounds {
			scale = float32(math.Exp2(math.Ceil(math.Log2(float64(scale)))))
			factor = 1 / scale
		}
		for _, x := range group {
			codes = e4m3s.Append(codes, e4m3s.Encode(float64(x*factor)))
		}
		scales = append(scales, scale)
	}
	return codes, scales
}

func (l *layer) arrivingFor(expert int) []source {
	return l.arriving(func(picks []int64) bool { return slices.Contains(picks, int64(expert)) })
}

// fastPass is the tokens of one low-latency dispatch and its combine. Each rank's calls keep their buffers, so a graph can replay them.
type fastPass struct {
	*layer
	most                     int
	flags                    uint64
	dispatches, combines     []expertCall
	tokens, results, weights [][][]float32
	tallies                  [][]int32
}

func (l *layer) newFastPass(most int, flags uint64) *fastPass {
	p := &fastPass{layer: l, most: most, flags: flags}
	l.begin(lowLatency, most)
	for _, r := range l.all {
		if r.Flags = flags; flags&toFP8 != 0 {
			r.Type = uint64(r.fp8.Code)
		}
	}
	l.measure(dispatchKind)
	for _, r := range l.all {
		p.tallies = append(p.tallies, slices.Repeat([]int32{7}, l.local()))
		r.Sent.Values, r.Arrived, r.Tally = l.blank(r, 2*len(r.picks)*l.width), l.blank(r, 4*l.local()), l.put(r, p.tallies[r.number])
		r.Receive = tokenArrays{Values: l.blank(r, r.received*p.rowSize()), Scales: l.blank(r, r.received*p.scalesSize())}
		r.Origins, r.Ranges = l.blank(r, 4*r.received), l.blank(r, 8*l.experts)
		p.dispatches = append(p.dispatches, r.expertCall)
		r.Flags, r.Type = 0, uint64(bfloats.Code)
	}
	l.measure(combineKind)
	for _, r := range l.all {
		r.Sent.Values, r.Sent.Weights = l.blank(r, 2*r.received*l.width), l.blank(r, 4*len(r.picks)*l.choices)
		r.Receive = tokenArrays{Values: l.blank(r, 2*len(r.picks)*l.width)}
		p.combines = append(p.combines, r.expertCall)
	}
	return p
}

func (p *fastPass) rowSize() int { return p.width * (2 - int(p.flags/toFP8%2)) }

func (p *fastPass) scalesSize() int {
	return int(p.flags/toFP8%2) * p.width / 128 * map[bool]int{false: 4, true: 1}[p.flags&exponentsScales != 0]
}

// load puts the present routing and new values in the buffers.
func (p *fastPass) load() {
	p.tokens, p.results, p.weights = nil, nil, nil
	for i, r := range p.all {
		d, c := &p.dispatches[i], &p.combines[i]
		p.tokens, p.weights = append(p.tokens, p.rowsOf(len(r.picks), p.width)), append(p.weights, p.rowsOf(len(r.picks), p.choices))
		p.results = append(p.results, make([][]float32, p.local()*len(p.all)*p.most))
		results := blanks(2 * len(p.results[i]) * p.width)
		for e := range p.local() {
			for n, row := range p.rowsOf(len(p.arrivingFor(i*p.local()+e)), p.width) {
				p.results[i][e*len(p.all)*p.most+n] = row
				copy(results[2*(e*len(p.all)*p.most+n)*p.width:], encoded(bfloats, row))
			}
		}
		for address, data := range map[uint64][]byte{
			d.Sent.Experts: bytesOf(slices.Concat(r.picks...)), d.Sent.Values: encoded(bfloats, p.tokens[i]...),
			d.Receive.Values: blanks(len(p.results[i]) * p.rowSize()), d.Receive.Scales: blanks(len(p.results[i]) * p.scalesSize()), d.Origins: blanks(4 * len(p.results[i])),
			c.Sent.Values: results, c.Sent.Weights: bytesOf(slices.Concat(p.weights[i]...)),
		} {
			if address != 0 {
				if err := r.Put(address, data); err != nil {
					p.Fatal(err)
				}
			}
		}
	}
}

func (p *fastPass) choose(calls []expertCall) {
	for i, r := range p.all {
		r.expertCall = calls[i]
	}
}

func (p *fastPass) checkDispatch() {
	each := len(p.all) * p.most
	for i, r := range p.all {
		rows := p.local() * each
		values, scales, origins := blanks(rows*p.rowSize()), blanks(rows*p.scalesSize()), blanks(4*rows)
		counts, ranges := make([]int32, p.local()), make([][2]int32, p.experts)
		for e := range p.local() {
			for n, s := range p.arrivingFor(i*p.local() + e) {
				row := encoded(bfloats, p.tokens[s.rank][s.token])
				if p.flags&toFP8 != 0 {
					codes, own := quantized(p.tokens[s.rank][s.token], p.flags&roundScales != 0)
					var factor float32
					row, factor = p.inFamily(codes, e4m3s, r.fp8)
					for k, scale := range own {
						if at := scales[e*each*p.scalesSize():]; p.flags&exponentsScales != 0 {
							at[4*(k/4*each+n)+k%4] = byte(127 + math.Log2(float64(scale*factor)))
						} else {
							copy(at[4*(k*each+n):], bytesOf(scale*factor))
						}
					}
				}
				copy(values[(e*each+n)*p.rowSize():], row)
				copy(origins[4*(e*each+n):], bytesOf(int32(s.token)))
				ranges[e*len(p.all)+s.rank][0]++
				p.tallies[i][e]++
			}
			for rank := range p.all {
				ranges[e*len(p.all)+rank][1], counts[e] = counts[e], counts[e]+ranges[e*len(p.all)+rank][0]
			}
		}
		d := &p.dispatches[i]
		p.has(r, d.Arrived, counts, "the counts")
		p.has(r, d.Tally, p.tallies[i], "the tally")
		p.has(r, d.Ranges, ranges, "the ranges")
		p.has(r, d.Origins, origins, "the origins")
		p.has(r, d.Receive.Values, values, "the values")
		p.has(r, d.Receive.Scales, scales, "the scales")
	}
}

func (p *fastPass) checkCombine() {
	rows := make([][]source, p.experts)
	for expert := range rows {
		rows[expert] = p.arrivingFor(expert)
	}
	for i, r := range p.all {
		var want [][]float32
		for t, picks := range r.picks {
			want = append(want, make([]float32, p.width))
			for k, expert := range picks {
				if e := int(expert); e >= 0 {
					addTo(want[t], p.results[e/p.local()][e%p.local()*len(p.all)*p.most+slices.Index(rows[e], source{i, t})], p.weights[i][t][k])
				}
			}
		}
		p.has(r, p.combines[i].Receive.Values, encoded(bfloats, want...), "the weighted sums")
	}
}

func (p *fastPass) make(calls []expertCall, hold bool) {
	p.choose(calls)
	if p.start(hold); hold {
		p.finishAll()
	}
}

func (p *fastPass) run(hold bool) {
	p.load()
	p.make(p.dispatches, hold)
	p.checkDispatch()
	p.make(p.combines, hold)
	p.checkCombine()
}
