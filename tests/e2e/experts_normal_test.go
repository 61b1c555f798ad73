package e2e

import (
	"slices"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/reference"
)

// lay starts a layout, whose results stay in each call.
func (l *layer) lay() {
	l.measure(layoutKind)
	for _, r := range l.all {
		r.Mask, r.PerRank, r.PerExpert = l.blank(r, len(r.picks)*len(l.all)), l.blank(r, 4*len(l.all)), l.blank(r, 4*l.experts)
	}
	l.start(false)
}

// checkLayout returns how often each expert is chosen.
func (l *layer) checkLayout() (chosen []int32) {
	chosen = make([]int32, l.experts)
	for _, r := range l.all {
		mask, perRank, perExpert := []bool{}, make([]int32, len(l.all)), make([]int32, l.experts)
		for _, picks := range r.picks {
			for rank := range l.all {
				if mask = append(mask, l.goesTo(picks, rank)); l.goesTo(picks, rank) {
					perRank[rank]++
				}
			}
			for _, expert := range picks {
				if expert >= 0 {
					perExpert[expert]++
					chosen[expert]++
				}
			}
		}
		l.has(r, r.Mask, mask, "the mask")
		l.has(r, r.PerRank, perRank, "the ranks' counts")
		l.has(r, r.PerExpert, perExpert, "the experts' counts")
	}
	return chosen
}

func (l *layer) readyToCount() {
	for _, r := range l.all {
		r.Counts, r.Arrived = l.onHost(r, 8*len(l.all)*len(l.all), nil), l.onHost(r, 4*l.local()+4, nil)
	}
	l.measure(countKind)
}

func (l *layer) count(chosen []int32) {
	l.readyToCount()
	l.start(false)
	for _, r := range l.all {
		require.Equal(l, bytesOf(chosen[r.number*l.local():][:l.local()]), bytesOf(l.wordsAt(r.Rank, r.Arrived, (l.local()+1)/2))[:4*l.local()])
	}
}

// shipment is what one rank dispatches.
type shipment struct {
	values          [][]byte
	scales, weights [][]float32
}

// load gives each call new tokens. FP8 has its scales in columns, with gaps.
func (l *layer) load(flags uint64, scales int) (all []shipment) {
	for _, r := range l.all {
		tokens := len(r.picks)
		b := shipment{scales: l.rowsOf(tokens, scales), weights: l.rowsOf(tokens, l.choices)}
		columns := make([]float32, scales*(tokens+3))
		for t, row := range l.rowsOf(tokens, l.width) {
			if b.values = append(b.values, encoded(bfloats, row)); scales > 0 {
				b.values[t] = noise(l.width, l.rng.Int())
			}
			for i, scale := range b.scales[t] {
				columns[i*(tokens+3)+t] = scale
			}
		}
		if r.Flags, r.Type, r.Scales = flags, uint64(bfloats.Code), uint64(scales); scales > 0 {
			r.Type, r.ScaleStrides = uint64(r.fp8.Code), [2]uint64{1, uint64(tokens + 3)}
		}
		r.Sent.Values, r.Sent.Scales, r.Sent.Weights = l.put(r, slices.Concat(b.values...)), l.put(r, columns), l.put(r, slices.Concat(b.weights...))
		all = append(all, b)
	}
	return all
}

func (l *layer) readyToDispatch() {
	l.measure(dispatchKind)
	for _, r := range l.all {
		rows := func(size int) uint64 { return l.blank(r, r.received*size) }
		r.Receive = tokenArrays{rows(l.width * reference.Elements[r.Type].Size), rows(4 * int(r.Scales)), rows(8 * l.choices), rows(4 * l.choices)}
	}
}

func (l *layer) checkDispatch(sent []shipment) {
	for _, r := range l.all {
		var values []byte
		var scales, weights []float32
		var experts []int64
		rows := l.arrivingAt(r.number)
		for _, s := range rows {
			row, factor := sent[s.rank].values[s.token], float32(1)
			if r.Scales > 0 {
				row, factor = l.inFamily(row, l.all[s.rank].fp8, r.fp8)
			}
			values = append(values, row...)
			for _, scale := range sent[s.rank].scales[s.token] {
				scales = append(scales, scale*factor)
			}
			for k, expert := range l.all[s.rank].picks[s.token] {
				if l.isAt(expert, r.number) {
					experts, weights = append(experts, expert%int64(l.local())), append(weights, sent[s.rank].weights[s.token][k])
				} else {
					experts, weights = append(experts, -1), append(weights, 0)
				}
			}
		}
		spare := r.received - len(rows)
		require.True(l, spare == 0 || r.Mode == bounded)
		l.has(r, r.Receive.Values, append(values, blanks(spare*l.width*reference.Elements[r.Type].Size)...), "the values")
		l.has(r, r.Receive.Scales, scales, "the scales")
		if r.Flags&withExperts != 0 {
			l.has(r, r.Receive.Experts, append(experts, slices.Repeat([]int64{-1}, spare*l.choices)...), "the experts")
			l.has(r, r.Receive.Weights, append(weights, make([]float32, spare*l.choices)...), "the weights")
		}
	}
}

// readyToCombine gives each rank's experts new results, and returns the check of their sums.
func (l *layer) readyToCombine(flags uint64, biases int) (check func()) {
	var results, weights, bias [][][]float32
	for i, r := range l.all {
		results, weights = append(results, l.rowsOf(r.received, l.width)), append(weights, l.rowsOf(r.received, l.choices))
		r.Flags, r.Type, r.Scales, r.Bias = flags, uint64(bfloats.Code), 0, [2]uint64{}
		r.Sent.Values, r.Sent.Weights = l.put(r, encoded(bfloats, results[i]...)), l.put(r, slices.Concat(weights[i]...))
		r.Receive = tokenArrays{Values: l.blank(r, 2*len(r.picks)*l.width), Weights: l.blank(r, 4*len(r.picks)*l.choices)}
		bias = append(bias, l.rowsOf(biases*len(r.picks), l.width))
		for k := range biases {
			r.Bias[k] = l.put(r, encoded(bfloats, bias[i][k*len(r.picks):][:len(r.picks)]...))
		}
	}
	l.measure(combineKind)
	return func() {
		next := make([]int, len(l.all)) // each rank's row
		for _, r := range l.all {
			var want, wantWeights [][]float32
			for t, picks := range r.picks {
				total := make([]float32, l.width+l.choices)
				for k := range biases {
					addTo(total[:l.width], bias[r.number][k*len(r.picks)+t], 1)
				}
				parts := map[int][]float32{}
				for _, expert := range l.all {
					if row := next[expert.number]; l.goesTo(picks, expert.number) {
						parts[expert.number] = slices.Concat(results[expert.number][row], weights[expert.number][row])
						next[expert.number]++
					}
				}
				l.addUp(total, parts, r.Mode == counted && l.hosts > 1 && l.hosts < len(l.all))
				want, wantWeights = append(want, total[:l.width]), append(wantWeights, total[l.width:])
			}
			if l.has(r, r.Receive.Values, encoded(bfloats, want...), "the sums"); flags&withWeights != 0 {
				l.has(r, r.Receive.Weights, slices.Concat(wantWeights...), "the sums of the weights")
			}
		}
	}
}

// addUp adds the ranks' parts in their order. With relays each host adds its own first, and rounds the values.
func (l *layer) addUp(total []float32, parts map[int][]float32, relays bool) {
	for host := range l.hosts {
		sum := total
		if relays {
			sum = make([]float32, len(total))
		}
		for _, r := range l.all {
			if part := parts[r.number]; part != nil && r.host == host {
				addTo(sum, part, 1)
			}
		}
		if relays {
			for i := range l.width {
				sum[i] = rounded(sum[i])
			}
			addTo(total, sum, 1)
		}
	}
}

// forwardAndBack makes the calls of a training step on the present routing.
func (l *layer) forwardAndBack(mode, scales int) {
	most := 0
	for rank := range l.all {
		most = max(most, mode*(len(l.arrivingAt(rank))+l.rng.IntN(2)), mode)
	}
	l.begin(mode, most)
	l.lay()
	chosen, sent := l.checkLayout(), l.load(withExperts|withWeights, scales)
	if mode == counted {
		l.count(chosen)
	}
	for _, flags := range []uint64{0, withWeights} {
		l.readyToDispatch()
		l.start(false)
		l.checkDispatch(sent)
		check := l.readyToCombine(flags, l.rng.IntN(3))
		l.start(false)
		check()
		sent = l.load(again, 0)
	}
}
