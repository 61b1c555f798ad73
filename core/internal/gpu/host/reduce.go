package host

import (
	"math"
	"unsafe"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/wire"
)

type integer interface {
	int8 | uint8 | int32 | uint32 | int64 | uint64
}

type float interface{ float32 | float64 }

// reduce combines a chunk, if there is one, with this rank's own elements. It
// returns dst, which may be own.
func reduce(p *gpu.Plan, does uint32, dst, taken, own []byte) []byte {
	f := reduceNarrow[uint16]
	switch e := p.Element; [2]uint32{e.Class, e.Bits} {
	case [2]uint32{gpu.Signed, 8}:
		f = reduceIntegers[int8]
	case [2]uint32{gpu.Unsigned, 8}:
		f = reduceIntegers[uint8]
	case [2]uint32{gpu.Signed, 32}:
		f = reduceIntegers[int32]
	case [2]uint32{gpu.Unsigned, 32}:
		f = reduceIntegers[uint32]
	case [2]uint32{gpu.Signed, 64}:
		f = reduceIntegers[int64]
	case [2]uint32{gpu.Unsigned, 64}:
		f = reduceIntegers[uint64]
	case [2]uint32{gpu.Single, 32}:
		f = reduceFloats[float32]
	case [2]uint32{gpu.Double, 64}:
		f = reduceFloats[float64]
	case [2]uint32{gpu.Narrow, 8}:
		f = reduceNarrow[uint8]
	}
	f(p, does, dst, taken, own)
	return dst
}

func view[T any](b []byte) []T {
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(b))), len(b)/int(unsafe.Sizeof(*new(T))))
}

// apply prefers a number to a NaN in Max and Min, as fmax and fmin do.
func apply[T integer | float](op wire.Op, x, y T) T {
	switch {
	case op == wire.Prod:
		return x * y
	case op != wire.Max && op != wire.Min:
		return x + y
	case math.IsNaN(float64(y)), op == wire.Max && x > y, op == wire.Min && x < y:
		return x
	}
	return y
}

func combine[T integer | float](op wire.Op, dst, taken, own []T) {
	dst, own = dst[:len(taken)], own[:len(taken)]
	if op == wire.Sum {
		for i, x := range taken {
			dst[i] = x + own[i]
		}
		return
	}
	for i, x := range taken {
		dst[i] = apply(op, x, own[i])
	}
}

// reduceIntegers averages by dividing last, as NCCL does.
func reduceIntegers[T integer](p *gpu.Plan, does uint32, dst, taken, own []byte) {
	result := view[T](dst)
	if taken == nil {
		copy(dst, own)
	} else {
		combine(wire.Op(p.Op), result, view[T](taken), view[T](own))
	}
	if wire.Op(p.Op) != wire.Avg || does&gpu.Finish == 0 {
		return
	}
	for i, sum := range result {
		// In 64 bits, because the number of ranks may not fit T.
		if sum < 0 {
			result[i] = T(int64(sum) / int64(p.Ranks))
		} else {
			result[i] = T(uint64(sum) / uint64(p.Ranks))
		}
	}
}

// reduceFloats averages by scaling first, as NCCL does, so the sum cannot overflow.
func reduceFloats[T float](p *gpu.Plan, _ uint32, dst, taken, own []byte) {
	op, result, mine := wire.Op(p.Op), view[T](dst), view[T](own)
	if op == wire.Avg {
		scale := 1 / T(p.Ranks)
		for i, y := range mine {
			result[i] = y * scale
		}
		op, mine = wire.Sum, result
	}
	combine(op, result, view[T](taken), mine)
}

func reduceNarrow[T uint8 | uint16](p *gpu.Plan, _ uint32, dst, taken, own []byte) {
	e, op, result, theirs := &p.Element, wire.Op(p.Op), view[T](dst), view[T](taken)
	scale := 1 / float32(p.Ranks)
	for i, code := range view[T](own) {
		y := widen(e, uint32(code))
		if op == wire.Avg {
			y = float32(y * scale) // the conversion forbids fusing with the addition
		}
		if taken != nil {
			y = apply(op, widen(e, uint32(theirs[i])), y)
		}
		result[i] = T(narrow(e, y))
	}
}

const (
	signBit  = 1 << 31
	infinity = 0x7f800000
	quietNaN = 0x7fc00000
)

func widen(e *gpu.Element, code uint32) float32 {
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
func narrow(e *gpu.Element, f float32) (code uint32) {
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
