package host

import (
	"unsafe"

	"golang.org/x/sys/cpu"

	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// Each function here does the whole vectors at the start of its slices with
// AVX2, if it can, and returns how many elements that was.

const vectorSize = 32

// Every CPU with AVX2 has F16C too.
var hasAVX2 = cpu.X86.HasAVX2

// The routines of avx2_amd64.s. Each takes a count above 0.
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
	none
)

func vectorsIn[T any](s []T) (vectors, elements int) {
	if !hasAVX2 {
		return 0, 0
	}
	each := vectorSize / int(unsafe.Sizeof(s[0]))
	return len(s) / each, len(s) / each * each
}

func start[T any](s []T) unsafe.Pointer { return unsafe.Pointer(unsafe.SliceData(s)) }

func combineVectors[T integer | float](op wire.Op, dst, x, y []T) int {
	routines := [...]int{addI64, none, none, none} // by wire.Op
	switch any(T(0)).(type) {
	case float32:
		routines = [...]int{addF32, mulF32, maxF32, minF32}
	case float64:
		routines = [...]int{addF64, mulF64, maxF64, minF64}
	case int8:
		routines = [...]int{addI8, none, maxI8, minI8}
	case uint8:
		routines = [...]int{addI8, none, maxU8, minU8}
	case int32:
		routines = [...]int{addI32, mulI32, maxI32, minI32}
	case uint32:
		routines = [...]int{addI32, mulI32, maxU32, minU32}
	}
	if op >= wire.Avg {
		op = wire.Sum
	}
	vectors, done := vectorsIn(x)
	if vectors == 0 || routines[op] == none {
		return 0
	}
	combineAVX2(routines[op], start(dst[:done]), start(x), start(y[:done]), vectors)
	return done
}

func scaleVectors[T integer | float](dst, src []T, by T) int {
	vectors, done := vectorsIn(src)
	if vectors == 0 {
		return 0
	}
	switch any(T(0)).(type) {
	case float32:
		scaleF32AVX2(start(dst[:done]), start(src), vectors, unsafe.Pointer(&by))
	case float64:
		scaleF64AVX2(start(dst[:done]), start(src), vectors, unsafe.Pointer(&by))
	default:
		return 0
	}
	return done
}

var float16 = work.ElementOf(wire.Float16)

func widenVectors(e *work.Element, dst []float32, src []uint16) int {
	vectors, done := vectorsIn(dst[:len(src)])
	if vectors > 0 && *e == float16 {
		widenF16AVX2(&dst[0], &src[0], vectors)
	} else if vectors > 0 {
		widenBF16AVX2(&dst[0], &src[0], vectors)
	}
	return done
}

func narrowVectors(e *work.Element, dst []uint16, src []float32) int {
	vectors, done := vectorsIn(src[:len(dst)])
	if vectors > 0 && *e == float16 {
		narrowF16AVX2(&dst[0], &src[0], vectors)
	} else if vectors > 0 {
		narrowBF16AVX2(&dst[0], &src[0], vectors)
	}
	return done
}
