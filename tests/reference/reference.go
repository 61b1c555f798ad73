// Package reference works out reductions from the definitions of the element
// types. It shares nothing with the product.
package reference

import (
	"encoding/binary"
	"math"
	"sort"
)

// Element is an element type. Its code is hetlink.h's and, up to 11, NCCL's.
type Element struct {
	Name       string
	Code, Size int
	signed     bool

	// Narrow floats only.
	values   []float64 // of the finite codes, without the sign
	infinite bool      // the next code is infinity; any others are NaN
	fnuz     bool      // but the NaN is where -0 would be
}

func narrowFloat(e Element, mantissa, bias, finite int) Element {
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

// Elements are in the order of their codes.
var Elements = []Element{
	{Name: "int8", Code: 0, Size: 1, signed: true}, {Name: "uint8", Code: 1, Size: 1},
	{Name: "int32", Code: 2, Size: 4, signed: true}, {Name: "uint32", Code: 3, Size: 4},
	{Name: "int64", Code: 4, Size: 8, signed: true}, {Name: "uint64", Code: 5, Size: 8},
	narrowFloat(Element{Name: "float16", Code: 6, Size: 2, infinite: true}, 10, 15, 0x7c00),
	{Name: "float32", Code: 7, Size: 4}, {Name: "float64", Code: 8, Size: 8},
	narrowFloat(Element{Name: "bfloat16", Code: 9, Size: 2, infinite: true}, 7, 127, 0x7f80),
	narrowFloat(Element{Name: "e4m3", Code: 10, Size: 1}, 3, 7, 0x7f),
	narrowFloat(Element{Name: "e5m2", Code: 11, Size: 1, infinite: true}, 2, 15, 0x7c),
	narrowFloat(Element{Name: "e4m3fnuz", Code: 12, Size: 1, fnuz: true}, 3, 8, 0x80),
	narrowFloat(Element{Name: "e5m2fnuz", Code: 13, Size: 1, fnuz: true}, 2, 16, 0x80),
}

// The reductions. Up to Avg these are NCCL's codes.
const (
	Sum = iota
	Prod
	Max
	Min
	Avg
	PreMulSum
)

// IsFloat reports whether the type is a floating-point one.
func (e Element) IsFloat() bool { return e.Code >= 6 }

func (e Element) signBit() uint64 { return 1 << (8*e.Size - 1) }

func (e Element) mask() uint64 { return math.MaxUint64 >> (64 - 8*e.Size) }

// Decode returns the value of a float.
func (e Element) Decode(bits uint64) float64 {
	code := int(bits &^ e.signBit())
	sign := 1 - 2*float64(bits/e.signBit())
	switch {
	case e.Size == 4:
		return float64(math.Float32frombits(uint32(bits)))
	case e.Size == 8:
		return math.Float64frombits(bits)
	case e.infinite && code == len(e.values):
		return math.Inf(int(sign))
	case code >= len(e.values) || (e.fnuz && bits == e.signBit()):
		return math.NaN()
	}
	return math.Copysign(e.values[code], sign)
}

// Encode rounds to nearest, ties to even. FP8 saturates, even from infinity. Each type has one NaN.
func (e Element) Encode(v float64) uint64 {
	switch {
	case math.IsNaN(v) && e.fnuz:
		return e.signBit()
	case math.IsNaN(v):
		return e.signBit() - 1
	case e.Size == 4:
		return uint64(math.Float32bits(float32(v)))
	case e.Size == 8:
		return math.Float64bits(v)
	}
	a, n := math.Abs(v), len(e.values)
	c := sort.SearchFloat64s(e.values, a)
	above := 2*e.values[n-1] - e.values[n-2] // where infinity stands for rounding
	if c < n {
		above = e.values[c]
	}
	if c > 0 && (a-e.values[c-1] < above-a || (a-e.values[c-1] == above-a && c%2 == 1) || (c == n && e.Size == 1)) {
		c--
	}
	if math.Signbit(v) && (c > 0 || !e.fnuz) {
		return uint64(c) | e.signBit()
	}
	return uint64(c)
}

// Reduce reduces one element from each rank, and rounds once.
func (e Element) Reduce(op int, parts ...uint64) uint64 {
	if e.IsFloat() {
		return e.Encode(fold(op, parts, e.Decode, func(v float64) float64 { return v }))
	}
	if !e.signed {
		wrap := func(v uint64) uint64 { return v & e.mask() }
		return fold(op, parts, wrap, wrap)
	}
	spare := 64 - 8*e.Size
	wrap := func(v int64) int64 { return v << spare >> spare }
	return uint64(fold(op, parts, func(bits uint64) int64 { return wrap(int64(bits)) }, wrap)) & e.mask()
}

func fold[T int64 | uint64 | float64](op int, parts []uint64, decode func(uint64) T, wrap func(T) T) T {
	r := decode(parts[0])
	for _, bits := range parts[1:] {
		switch v := decode(bits); {
		case op == Prod:
			r = wrap(r * v)
		case op != Max && op != Min:
			r = wrap(r + v)
		case math.IsNaN(float64(r)): // as IEEE 754's maximumNumber and minimumNumber
			r = v
		case math.IsNaN(float64(v)):
		case op == Max:
			r = max(r, v)
		default:
			r = min(r, v)
		}
	}
	if op == Avg {
		r /= T(len(parts))
	}
	return r
}

// LastStep is what the last of four ranks makes of the others' result and its
// own element. As in NCCL, floats are averaged by scaling first.
func (e Element) LastStep(op int, others, own, scalar uint64) uint64 {
	switch {
	case op == PreMulSum:
		return e.Reduce(Sum, others, e.Reduce(Prod, own, scalar))
	case op != Avg:
		return e.Reduce(op, others, own)
	case !e.IsFloat():
		return e.Reduce(Avg, others, own, 0, 0)
	}
	quarter := float64(e.Decode(own) / 4)
	if e.Size == 4 {
		quarter = float64(float32(quarter))
	}
	return e.Encode(e.Decode(others) + quarter)
}

// Append appends one element.
func (e Element) Append(b []byte, bits uint64) []byte {
	return binary.LittleEndian.AppendUint64(b, bits)[:len(b)+e.Size]
}

// At returns the ith element.
func (e Element) At(b []byte, i int) uint64 {
	var bits [8]byte
	copy(bits[:], b[i*e.Size:][:e.Size])
	return binary.LittleEndian.Uint64(bits[:])
}
