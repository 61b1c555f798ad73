package e2e

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
	"github.com/hetlink/hetlink/tests/reference"
)

// An expert layer through hetlink_experts.h, and plainly beside it.

type tokenArrays struct{ Values, Scales, Experts, Weights uint64 }

// expertCall is a hetlink_experts_call.
type expertCall struct {
	Does, Flags, Mode, Experts, Tokens, Most, Counts, Route, RouteSize uint64
	Type, Width, Scales, Choices                                       uint64
	Sent, Receive                                                      tokenArrays
	ScaleStrides, Bias                                                 [2]uint64
	Mask, PerRank, PerExpert, Arrived, Tally, Origins, Ranges          uint64
	Room, RoomSize                                                     uint64
}

const (
	layoutKind, countKind, dispatchKind, combineKind                     = 0, 1, 2, 3
	counted, bounded, lowLatency                                         = 0, 1, 2
	withExperts, withWeights, again, toFP8, roundScales, exponentsScales = 1, 2, 4, 8, 16, 32

	unwritten = 0xdd
)

var fnuzs = reference.Elements[12]

// expertRank is one rank's part in a layer.
type expertRank struct {
	*harness.Rank
	expertCall
	number, host int
	fp8          reference.Element
	picks        [][]int64 // for each token
	received     int
	ticket       uint64
}

type layer struct {
	*job
	all                     []*expertRank
	rng                     *rand.Rand
	experts, width, choices int
	hosts                   int
}

// newLayer makes a group of the job's ranks, which are on hosts of these sizes.
func (j *job) newLayer(seed uint64, local, width, choices int, hosts ...int) *layer {
	l := &layer{job: j.meet(), rng: rand.New(rand.NewPCG(seed, 31)), experts: local * len(j.ranks), width: width, choices: choices, hosts: len(hosts)}
	for host, size := range hosts {
		for range size {
			l.all = append(l.all, &expertRank{Rank: j.ranks[len(l.all)], number: len(l.all), host: host})
		}
	}
	l.route(0)
	l.begin(counted, 0)
	l.measure(layoutKind)
	return l
}

func (l *layer) local() int { return l.experts / len(l.all) }

// route draws up to so many tokens for each rank. Some ranks have none, some choices are -1 or repeat, and at times one expert gets all.
func (l *layer) route(most int) {
	favourite, crowd := int64(l.rng.IntN(l.experts)), l.rng.IntN(4)
	for _, r := range l.all {
		r.picks = make([][]int64, []int{0, most, l.rng.IntN(most + 1), l.rng.IntN(most + 1)}[l.rng.IntN(4)])
		for t := range r.picks {
			for range l.choices {
				r.picks[t] = append(r.picks[t], []int64{int64(l.rng.IntN(l.experts)), favourite, -1}[map[bool]int{true: 1}[crowd == 0]+l.rng.IntN(10)/9])
			}
		}
	}
}

// begin readies each rank's call for a new route.
func (l *layer) begin(mode, most int) {
	for _, r := range l.all {
		r.expertCall = expertCall{
			Mode: uint64(mode), Experts: uint64(l.experts), Tokens: uint64(len(r.picks)), Most: uint64(most),
			Type: uint64(bfloats.Code), Width: uint64(l.width), Choices: uint64(l.choices), Sent: tokenArrays{Experts: l.put(r, slices.Concat(r.picks...))},
		}
	}
}

func bytesOf(data any) []byte {
	b, _ := binary.Append(nil, binary.LittleEndian, data)
	return b
}

// put gives NULL for nothing, as PyTorch does.
func (l *layer) put(r *expertRank, data any) uint64 {
	if b := bytesOf(data); len(b) > 0 {
		return l.upload(r.Rank, b)
	}
	return 0
}

func (l *layer) blank(r *expertRank, size int) uint64 { return l.put(r, blanks(size)) }

func blanks(size int) []byte { return bytes.Repeat([]byte{unwritten}, size) }

func (l *layer) has(r *expertRank, address uint64, want any, what string) {
	l.Helper()
	if b := bytesOf(want); len(b) > 0 {
		l.holds(r.Rank, address, b, []any{what, "of rank", r.number})
	}
}

func (l *layer) onHost(r *expertRank, size int, start []byte) uint64 {
	return l.ok(r.Send(harness.Here, "host", size, hex.EncodeToString(start)))
}

func (l *layer) call(r *expertRank) uint64 {
	b := bytesOf(r.expertCall)
	return l.onHost(r, len(b), b)
}

// measure gives each call its kind and its room, and a dispatch that needs one its route. Neither is cleared.
func (l *layer) measure(kind uint64) {
	var needs []uint64
	var ends []harness.Pending
	for i, r := range l.all {
		r.Does = kind
		needs = append(needs, l.onHost(r, 32, nil))
		ends = append(ends, r.API("experts_measure", r.Comm, l.call(r), forever, needs[i]))
	}
	for i, r := range l.all {
		l.ok(ends[i])
		words := l.wordsAt(r.Rank, needs[i], 4)
		r.received, r.Room, r.RoomSize, r.fp8 = int(words[0]), l.put(r, noise(int(words[2]), i)), words[2], reference.Elements[words[3]]
		if r.Route == 0 {
			r.Route, r.RouteSize = l.put(r, noise(int(words[1]), i)), words[1]
		}
	}
}

func (l *layer) startOne(r *expertRank, hold bool) harness.Pending {
	return r.API("experts_start", r.Comm, l.call(r), r.Stream, forever, map[bool]any{true: "out", false: 0}[hold])
}

func (l *layer) startAll(hold bool) (ends []harness.Pending) {
	for _, r := range l.all {
		ends = append(ends, l.startOne(r, hold))
	}
	return ends
}

func (l *layer) start(hold bool) {
	l.Helper()
	for i, end := range l.startAll(hold) {
		l.all[i].ticket = l.ok(end)
	}
}

func (l *layer) finishAll() {
	var ends []harness.Pending
	for _, r := range l.all {
		ends = append(ends, r.API("experts_finish", r.Comm, r.ticket, r.Stream, forever))
	}
	for _, end := range ends {
		l.ok(end)
	}
}

// rowsOf returns so many rows of floats that bfloat16 holds, each of a magnitude of its own.
func (l *layer) rowsOf(count, width int) (rows [][]float32) {
	for range count {
		row, magnitude := make([]float32, width), math.Ldexp(float64(min(l.rng.IntN(20), 1)), l.rng.IntN(40)-25)
		for i := range row {
			row[i] = rounded(float32(l.rng.NormFloat64() * magnitude))
		}
		rows = append(rows, row)
	}
	return rows
}

func rounded(x float32) float32 { return float32(bfloats.Decode(bfloats.Encode(float64(x)))) }

func encoded(e reference.Element, rows ...[]float32) (b []byte) {
	for _, x := range slices.Concat(rows...) {
		b = e.Append(b, e.Encode(float64(x)))
	}
	return b
}

func addTo(total, row []float32, factor float32) {
	for i := range total {
		total[i] += float32(row[i] * factor)
	}
}

func (l *layer) isAt(expert int64, rank int) bool {
	return expert >= 0 && int(expert)/l.local() == rank
}

func (l *layer) goesTo(picks []int64, rank int) bool {
	return slices.ContainsFunc(picks, func(expert int64) bool { return l.isAt(expert, rank) })
}

// source names a token.
type source struct{ rank, token int }

// arriving returns the tokens that make a choice, in the order of their ranks.
func (l *layer) arriving(chooses func(picks []int64) bool) (all []source) {
	for _, r := range l.all {
		for t, picks := range r.picks {
			if chooses(picks) {
				all = append(all, source{r.number, t})
			}
		}
	}
	return all
}

func (l *layer) arrivingAt(rank int) []source {
	return l.arriving(func(picks []int64) bool { return l.goesTo(picks, rank) })
}

// inFamily returns FP8 codes as a rank gets them, and the factor for their scales. It checks that they mean the same numbers.
func (l *layer) inFamily(codes []byte, from, to reference.Element) (got []byte, factor float32) {
	if from.Code == to.Code {
		return codes, 1
	}
	factor, slack := float32(1), 1.0/1024 // the least of FNUZ, for which the other has no code
	if to.Code == fnuzs.Code {
		factor, slack = 2, 0
	}
	for _, code := range codes {
		meant := from.Decode(uint64(code))
		got = to.Append(got, to.Encode(meant/float64(factor)))
		if is := to.Decode(uint64(got[len(got)-1])) * float64(factor); math.Abs(is-meant) > slack {
			require.Failf(l, "FP8 changes its meaning", "%v becomes %v", meant, is)
		}
	}
	return got, factor
}
