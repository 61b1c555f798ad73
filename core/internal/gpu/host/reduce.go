package host

import (
	"math"
	"unsafe"

	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/wire"
)

type number interface {
	int8 | uint8 | int32 | uint32 | int64 | uint64 | float32 | float64
}

// reducers are by an element's class and its size in bytes.
var reducers = [...][9]func(p *work.Reduction, does uint32, dst, taken, own []byte){
	work.Signed:   {1: reduceAs[int8], 4: reduceAs[int32], 8: reduceAs[int64]},
	work.Unsigned: {1: reduceAs[uint8], 4: reduceAs[uint32], 8: reduceAs[uint64]},
	work.Single:   {4: reduceAs[float32]},
	work.Double:   {8: reduceAs[float64]},
	work.Narrow:   {1: reduceNarrow[uint8], 2: reduceNarrow[uint16]},
}

// reduce combines a chunk, if there is one, with this rank's own elements. It
// returns dst, which may be own.
func reduce(p *work.Reduction, does uint32, dst, taken, own []byte) []byte {
	reducers[p.Element.Class][p.Element.Bits/8](p, does, dst, taken, own)
	return dst
}

func view[T, From any](b []From) []T {
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(b))), uintptr(len(b))*unsafe.Sizeof(*new(From))/unsafe.Sizeof(*new(T)))
}

// scaleOf returns the scale, whose low bytes hold it.
func scaleOf[T number](p *work.Reduction) T { return *(*T)(unsafe.Pointer(&p.Scale)) }

// extreme prefers a number to a NaN, and puts -0 below +0.
func extreme[T number](op wire.Op, x, y T) T {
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

func combine[T number](op wire.Op, dst, taken, own []T) {
	if op >= wire.Avg {
		op = wire.Sum
	}
	routines, _ := routinesOf[T]()
	done := inVectors(routines[op], dst, taken, start(own[:len(taken)]))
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

func scale[T number](dst, src []T, by T) {
	_, routine := routinesOf[T]()
	for i := inVectors(routine, dst, src, unsafe.Pointer(&by)); i < len(src); i++ {
		dst[i] = src[i] * by
	}
}

// reduceAs averages as NCCL does: integers by dividing last, and floats by scaling first, so the sum cannot overflow.
func reduceAs[T number](p *work.Reduction, does uint32, dst, taken, own []byte) {
	op, result, mine := wire.Op(p.Op), view[T](dst), view[T](own)
	if p.Scales() {
		scale(result, mine, scaleOf[T](p))
		mine = result
	} else if taken == nil {
		copy(result, mine)
	}
	combine(op, result, view[T](taken), mine)
	if op != wire.Avg || p.Scales() || does&work.Finish == 0 {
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
