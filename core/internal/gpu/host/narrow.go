package host

import (
	"math"

	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// block elements of each operand stay in the first cache as float32.
const block = 1024

func reduceNarrow[T uint8 | uint16](p *work.Reduction, _ uint32, dst, taken, own []byte) {
	var xs, ys [block]float32
	e, op, result, mine := &p.Element, wire.Op(p.Op), view[T](dst), view[T](own)
	for at := 0; at < len(mine); at += block {
		end := min(at+block, len(mine))
		x, y := xs[:end-at], ys[:end-at]
		widenAll(e, y, mine[at:end])
		switch op {
		case wire.Avg:
			scale(y, y, scaleOf[float32](p))
		case wire.PreMulSum: // the product is rounded to the type, as in NCCL
			scale(y, y, widen(e, uint32(p.Scale)))
			narrowAll(e, result[at:end], y)
			widenAll(e, y, result[at:end])
		}
		if taken != nil {
			widenAll(e, x, view[T](taken)[at:end])
			combine(op, y, x, y)
		}
		narrowAll(e, result[at:end], y)
	}
}

func widenAll[T uint8 | uint16](e *work.Element, dst []float32, codes []T) {
	routine, _ := conversionsOf(e)
	for i := inVectors(routine, dst, codes, nil); i < len(codes); i++ {
		dst[i] = widen(e, uint32(codes[i]))
	}
}

func narrowAll[T uint8 | uint16](e *work.Element, codes []T, src []float32) {
	_, routine := conversionsOf(e)
	for i := inVectors(routine, codes, src, nil); i < len(codes); i++ {
		codes[i] = T(narrow(e, src[i]))
	}
}

const (
	signBit  = 1 << 31
	infinity = 0x7f800000
	quietNaN = 0x7fc00000
)

func widen(e *work.Element, code uint32) float32 {
	sign := uint32(1) << (e.Bits - 1)
	magnitude := code & (sign - 1)
	bits := math.Float32bits(math.Float32frombits(magnitude<<(23-e.Mantissa)) * math.Float32frombits((254-e.Bias)<<23))
	if magnitude > e.Largest || code == e.NaN {
		if bits = quietNaN; e.Infinity != 0 && magnitude == e.Infinity {
			bits = infinity
		}
	}
	if code&sign != 0 {
		bits |= signBit
	}
	return math.Float32frombits(bits)
}

// narrow rounds to nearest, ties to even.
func narrow(e *work.Element, f float32) (code uint32) {
	bits, sign, shift := math.Float32bits(f), uint32(1)<<(e.Bits-1), 23-e.Mantissa
	switch magnitude := bits &^ signBit; {
	case magnitude > infinity:
		return e.NaN
	case magnitude < (128-e.Bias)<<23:
		// Adding a number whose last place is the smallest subnormal rounds for us.
		anchor := (128 - e.Bias + shift) << 23
		code = math.Float32bits(math.Float32frombits(magnitude)+math.Float32frombits(anchor)) - anchor
	default:
		magnitude -= (127 - e.Bias) << 23
		code = (magnitude + 1<<(shift-1) - 1 + magnitude>>shift&1) >> shift
	}
	if code > e.Largest {
		code = e.Overflow
	}
	if bits&signBit != 0 && (code != 0 || e.NaN != sign) {
		code |= sign
	}
	return code
}

// Reciprocal returns the bits of 1/n as a float of this type.
func Reciprocal(t wire.Type, n int) uint64 {
	var r work.Reduction
	if r.SetReduction(t, wire.Avg, n); r.Element.Class == work.Narrow {
		return uint64(narrow(&r.Element, scaleOf[float32](&r)))
	}
	return r.Scale
}
