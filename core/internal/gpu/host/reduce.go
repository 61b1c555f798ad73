package host

import (
	"math"
	"unsafe"

	"golang.org/x/sys/cpu"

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
	defer restoreFloats(standardFloats())
	reducers[p.Element.Class][p.Element.Bits/8](p, does, dst, taken, own)
	return dst
}

func view[T, From any](b []From) []T {
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(b))), uintptr(len(b))*unsafe.Sizeof(*new(From))/unsafe.Sizeof(*new(T)))
}

// scaleOf returns the scale, whose low bytes hold it.
func scaleOf[T number](p *work.Reduction) T { return *(*T)(unsafe.Pointer(&p.Scale)) }

// canonical gives any NaN the code that the kernel does: all ones but the sign.
func canonical[T number](x T) T {
	if x != x { //nolint:gocritic // math.IsNaN would convert every integer
		bits := uint64(math.MaxInt64) >> (64 - 8*unsafe.Sizeof(x))
		return *(*T)(unsafe.Pointer(&bits))
	}
	return x
}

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
			dst[i] = canonical(x * own[i])
		}
	case wire.Max, wire.Min:
		for i, x := range taken {
			dst[i] = canonical(extreme(op, x, own[i]))
		}
	default:
		for i, x := range taken {
			dst[i] = canonical(x + own[i])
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

const vectorSize = 32

// Every CPU with AVX2 has F16C too.
var hasAVX2 = cpu.X86.HasAVX2

// The routines of avx2_amd64.s. Each takes an even count above 0. To scale, y is one factor, and conversions ignore it.
const (
	addF32 = iota
	mulF32
	maxF32
	minF32
	addF64
	mulF64
	maxF64
	minF64
	addI8
	maxI8
	minI8
	maxU8
	minU8
	addI32
	mulI32
	maxI32
	minI32
	maxU32
	minU32
	addI64
	scaleF32
	scaleF64
	widenF16
	narrowF16
	widenBF16
	narrowBF16
	none
)

// inVectors has a routine do the pairs of vectors at the start of x, if it can, and returns how many elements that was.
func inVectors[To, From any](routine int, dst []To, x []From, y unsafe.Pointer) (done int) {
	each := vectorSize / int(max(unsafe.Sizeof(dst[0]), unsafe.Sizeof(x[0])))
	if done = len(x) - len(x)%(2*each); !hasAVX2 || routine == none || done == 0 {
		return 0
	}
	runAVX2(routine, start(dst[:done]), start(x), y, done/each)
	return done
}

func start[T any](s []T) unsafe.Pointer { return unsafe.Pointer(unsafe.SliceData(s)) }

// routinesOf returns those that combine a type, by wire.Op, and the one that scales it.
func routinesOf[T number]() (combining [wire.Avg]int, scaling int) {
	switch any(T(0)).(type) {
	case float32:
		return [...]int{addF32, mulF32, maxF32, minF32}, scaleF32
	case float64:
		return [...]int{addF64, mulF64, maxF64, minF64}, scaleF64
	case int8:
		return [...]int{addI8, none, maxI8, minI8}, none
	case uint8:
		return [...]int{addI8, none, maxU8, minU8}, none
	case int32:
		return [...]int{addI32, mulI32, maxI32, minI32}, none
	case uint32:
		return [...]int{addI32, mulI32, maxU32, minU32}, none
	}
	return [...]int{addI64, none, none, none}, none
}

var float16 = work.ElementOf(wire.Float16)

// conversionsOf returns the routines for a narrow float.
func conversionsOf(e *work.Element) (widening, narrowing int) {
	switch {
	case e.Bits == 8:
		return none, none
	case *e == float16:
		return widenF16, narrowF16
	}
	return widenBF16, narrowBF16
}
