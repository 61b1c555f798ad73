package e2e

import (
	"encoding/binary"
	"math"
	"math/rand/v2"
	"sort"
)

// element is an ncclDataType_t, worked out here by the definitions and sharing
// nothing with the product.
type element struct {
	name       string
	code, size int
	signed     bool
	values     []float64 // of a narrow float's finite codes, without the sign
	saturates  bool
}

func narrowFloat(name string, code, size, mantissa, bias, finite int) element {
	e := element{name: name, code: code, size: size, saturates: size == 1}
	for c := range finite {
		exponent, fraction := c>>mantissa, float64(c%(1<<mantissa))/float64(int(1)<<mantissa)
		if exponent == 0 {
			e.values = append(e.values, math.Ldexp(fraction, 1-bias))
		} else {
			e.values = append(e.values, math.Ldexp(1+fraction, exponent-bias))
		}
	}
	return e
}

var (
	uint8s   = element{name: "uint8", code: 1, size: 1}
	int32s   = element{name: "int32", code: 2, size: 4, signed: true}
	float16s = narrowFloat("float16", 6, 2, 10, 15, 0x7c00)
	float32s = element{name: "float32", code: 7, size: 4}
	bfloats  = narrowFloat("bfloat16", 9, 2, 7, 127, 0x7f80)
	e4m3s    = narrowFloat("e4m3", 10, 1, 3, 7, 0x7f)

	elements = []element{
		{name: "int8", code: 0, size: 1, signed: true}, uint8s, int32s, {name: "uint32", code: 3, size: 4},
		{name: "int64", code: 4, size: 8, signed: true}, {name: "uint64", code: 5, size: 8},
		float16s, float32s, {name: "float64", code: 8, size: 8}, bfloats, e4m3s, narrowFloat("e5m2", 11, 1, 2, 15, 0x7c),
	}
)

// ncclRedOp_t.
const (
	sum = iota
	prod
	maximum
	minimum
	avg
)

func (e element) isFloat() bool { return e.code >= 6 }

func (e element) signBit() uint64 { return 1 << (8*e.size - 1) }

func (e element) decode(bits uint64) float64 {
	switch {
	case e.values != nil && bits&e.signBit() != 0:
		return -e.values[bits-e.signBit()]
	case e.values != nil:
		return e.values[bits]
	case e.size == 4:
		return float64(math.Float32frombits(uint32(bits)))
	}
	return math.Float64frombits(bits)
}

// encode rounds to nearest, ties to even.
func (e element) encode(v float64) uint64 {
	if e.values == nil && e.size == 4 {
		return uint64(math.Float32bits(float32(v)))
	} else if e.values == nil {
		return math.Float64bits(v)
	}
	a, n := math.Abs(v), len(e.values)
	c := sort.SearchFloat64s(e.values, a)
	above := 2*e.values[n-1] - e.values[n-2] // where infinity stands for rounding
	if c < n {
		above = e.values[c]
	}
	if c > 0 && (a-e.values[c-1] < above-a || (a-e.values[c-1] == above-a && c%2 == 1) || (c == n && e.saturates)) {
		c--
	}
	if math.Signbit(v) {
		return uint64(c) | e.signBit()
	}
	return uint64(c)
}

// random returns any integer, or a float small enough that no order of
// reducing up to six of them rounds.
func (e element) random(rng *rand.Rand, op int) uint64 {
	switch {
	case !e.isFloat():
		return rng.Uint64() >> (64 - 8*e.size)
	case op == prod:
		return e.encode([]float64{-2, -1, 0.5, 1, 2}[rng.IntN(5)])
	case e.size == 1:
		return e.encode([]float64{-1, 1}[rng.IntN(2)])
	}
	return e.encode(float64(rng.IntN(30)-15) + 0.5)
}

// anyFinite returns a float from the type's whole range.
func (e element) anyFinite(rng *rand.Rand, _ int) uint64 {
	if e.values == nil {
		return e.encode(math.Ldexp(rng.NormFloat64(), rng.IntN(270)-150))
	}
	return uint64(rng.IntN(len(e.values))) | e.signBit()*rng.Uint64N(2)
}

func (e element) reduce(op int, parts []uint64) uint64 {
	if e.isFloat() {
		values := make([]float64, len(parts))
		for i, bits := range parts {
			values[i] = e.decode(bits)
		}
		return e.encode(fold(op, values, func(v float64) float64 { return v }))
	}
	spare := 64 - 8*e.size
	if !e.signed {
		return fold(op, parts, func(v uint64) uint64 { return v << spare >> spare })
	}
	values := make([]int64, len(parts))
	for i, bits := range parts {
		values[i] = int64(bits) << spare >> spare
	}
	return uint64(fold(op, values, func(v int64) int64 { return v << spare >> spare }))
}

func fold[T int64 | uint64 | float64](op int, values []T, wrap func(T) T) T {
	r := values[0]
	for _, v := range values[1:] {
		r = wrap([]T{sum: r + v, prod: r * v, maximum: max(r, v), minimum: min(r, v), avg: r + v}[op])
	}
	if op == avg {
		r /= T(len(values))
	}
	return r
}

func (e element) append(b []byte, bits uint64) []byte {
	return binary.LittleEndian.AppendUint64(b, bits)[:len(b)+e.size]
}

// problem returns each rank's input and their reduction.
func (e element) problem(draw func(*rand.Rand, int) uint64, ranks, count, op int) (inputs [][]byte, want []byte) {
	rng := rand.New(rand.NewPCG(uint64(count), uint64(e.code*8+op)))
	inputs, parts := make([][]byte, ranks), make([]uint64, ranks)
	for range count {
		for i := range parts {
			parts[i] = draw(rng, op)
			inputs[i] = e.append(inputs[i], parts[i])
		}
		want = e.append(want, e.reduce(op, parts))
	}
	return inputs, want
}

func noise(size, seed int) []byte {
	b := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(size)}).Read(b)
	return b
}
