package reference

import (
	"math"
	"math/rand/v2"
)

// Exact returns any integer, or a float small enough that no order of
// reducing up to six of them rounds.
func (e Element) Exact(rng *rand.Rand, op int) uint64 {
	switch {
	case !e.IsFloat():
		return rng.Uint64() & e.mask()
	case op == Prod:
		return e.Encode([]float64{-2, -1, 0.5, 1, 2}[rng.IntN(5)])
	case e.Size == 1:
		return e.Encode([]float64{-1, 1}[rng.IntN(2)])
	}
	return e.Encode(float64(rng.IntN(30)-15) + 0.5)
}

// AnyFinite returns a float from the type's whole range.
func (e Element) AnyFinite(rng *rand.Rand, _ int) uint64 {
	if e.values == nil {
		return e.Encode(math.Ldexp(rng.NormFloat64(), rng.IntN(270)-150))
	}
	return uint64(rng.IntN(len(e.values))) | e.signBit()*rng.Uint64N(2)
}

// fresh elements of a Problem are drawn and reduced one by one, which is slow.
const fresh = 1 << 16

// Problem returns each rank's input and their reduction. Past the fresh elements come random
// runs of those. They have no period, so a chunk in the wrong place still shows.
func (e Element) Problem(draw func(*rand.Rand, int) uint64, ranks, count, op int) (inputs [][]byte, want []byte) {
	rng := rand.New(rand.NewPCG(uint64(count), uint64(e.Code*8+op)))
	inputs, parts := make([][]byte, ranks), make([]uint64, ranks)
	if count > 0 {
		room := count*e.Size + 8 // Append writes a whole word
		want = make([]byte, 0, room)
		for i := range inputs {
			inputs[i] = make([]byte, 0, room)
		}
	}
	for range min(count, fresh) {
		for i := range parts {
			parts[i] = draw(rng, op)
			inputs[i] = e.Append(inputs[i], parts[i])
		}
		want = e.Append(want, e.Reduce(op, parts...))
	}
	for len(want) < count*e.Size {
		from := rng.IntN(fresh-1024) * e.Size
		to := from + min((1+rng.IntN(1024))*e.Size, count*e.Size-len(want))
		for i := range inputs {
			inputs[i] = append(inputs[i], inputs[i][from:to]...)
		}
		want = append(want, want[from:to]...)
	}
	return inputs, want
}

// edges returns the codes around zero, the smallest normal number, 1 and
// infinity, and the last ones, which are NaNs, with both signs.
func (e Element) edges() (codes []uint64) {
	centres := []uint64{0}
	if e.IsFloat() {
		one := e.Encode(1)
		centres = append(centres, e.Encode(2)-one, one, e.Encode(math.Inf(1)))
	}
	for _, centre := range centres {
		for code := centre - 2; code != centre+3; code++ {
			codes = append(codes, code&e.mask(), (code^e.signBit())&e.mask())
		}
	}
	return codes
}

// Pairs returns every pair of edge cases and then so many more. With 65,536
// those are all pairs of 8 bits, or every code of 16 bits with some other.
func (e Element) Pairs(more int) (xs, ys []uint64) {
	for _, x := range e.edges() {
		for _, y := range e.edges() {
			xs, ys = append(xs, x), append(ys, y)
		}
	}
	rng := rand.New(rand.NewPCG(uint64(e.Code), 0))
	for i := range uint64(more) {
		x := rng.Uint64()<<16 | i*40503&0xffff
		y := x >> 8
		if e.Size > 1 { // mostly of like size, where sums round and cancel
			y = x ^ rng.Uint64()&e.mask()>>rng.IntN(12) ^ e.signBit()*rng.Uint64N(2)
		}
		xs, ys = append(xs, x&e.mask()), append(ys, y&e.mask())
	}
	return xs, ys
}

// Noise returns bytes that depend only on the arguments.
func Noise(size, seed int) []byte {
	b := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(size), byte(seed >> 8), byte(seed >> 16)}).Read(b)
	return b
}
