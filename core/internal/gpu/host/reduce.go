package host

import (
	"math"
	"unsafe"

	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/wire"
)

type integer interface {
	int8 | uint8 | int32 | uint32 | int64 | uint64
}

type float interface{ float32 | float64 }

// reduce combines a chunk, if there is one, with this rank's own elements. It
// returns dst, which may be own.
func reduce(p *work.Reduction, does uint32, dst, taken, own []byte) []byte {
	f := reduceNarrow
	switch e := p.Element; [2]uint32{e.Class, e.Bits} {
	case [2]uint32{work.Signed, 8}:
		f = reduceIntegers[int8]
	case [2]uint32{work.Unsigned, 8}:
		f = reduceIntegers[uint8]
	case [2]uint32{work.Signed, 32}:
		f = reduceIntegers[int32]
	case [2]uint32{work.Unsigned, 32}:
		f = reduceIntegers[uint32]
	case [2]uint32{work.Signed, 64}:
		f = reduceIntegers[int64]
	case [2]uint32{work.Unsigned, 64}:
		f = reduceIntegers[uint64]
	case [2]uint32{work.Single, 32}:
		f = reduceFloats[float32]
	case [2]uint32{work.Double, 64}:
		f = reduceFloats[float64]
	}
	f(p, does, dst, taken, own)
	return dst
}

func view[T, From any](b []From) []T {
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(b))), uintptr(len(b))*unsafe.Sizeof(*new(From))/unsafe.Sizeof(*new(T)))
}

// scaleOf returns the scale, whose low bytes hold it.
func scaleOf[T integer | float](p *work.Reduction) T { return *(*T)(unsafe.Pointer(&p.Scale)) }

// extreme prefers a number to a NaN, and puts -0 below +0.
func extreme[T integer | float](op wire.Op, x, y T) T {
	switch {
	case math.IsNaN(float64(x)):
		return y
	case math.IsNaN(float64(y)):
		return x
	case op == wire.Max:
		return max(x, y)
	}
	return min(x, y)
}

func combine[T integer | float](op wire.Op, dst, taken, own []T) {
	done := combineVectors(op, dst, taken, own)
	dst, taken, own = dst[done:len(taken)], taken[done:], own[done:len(taken)]
	switch op {
	case wire.Prod:
		for i, x := range taken {
			dst[i] = x * own[i]
		}
	case wire.Max, wire.Min:
		for i, x := range taken {
			dst[i] = extreme(op, x, own[i])
		}
	default:
		for i, x := range taken {
			dst[i] = x + own[i]
		}
	}
}

func scale[T integer | float](dst, src []T, by T) {
	for i := scaleVectors(dst, src, by); i < len(src); i++ {
		dst[i] = src[i] * by
	}
}

// reduceIntegers averages by dividing last, as NCCL does.
func reduceIntegers[T integer](p *work.Reduction, does uint32, dst, taken, own []byte) {
	op, result, mine := wire.Op(p.Op), view[T](dst), view[T](own)
	if op == wire.PreMulSum {
		scale(result, mine, scaleOf[T](p))
		mine = result
	} else if taken == nil {
		copy(result, mine)
	}
	combine(op, result, view[T](taken), mine)
	if op != wire.Avg || does&work.Finish == 0 {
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
func reduceFloats[T float](p *work.Reduction, _ uint32, dst, taken, own []byte) {
	op, result, mine := wire.Op(p.Op), view[T](dst), view[T](own)
	if op >= wire.Avg {
		scale(result, mine, scaleOf[T](p))
		mine = result
	}
	combine(op, result, view[T](taken), mine)
}
