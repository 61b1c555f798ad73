package host

import (
	"unsafe"

	"golang.org/x/sys/cpu"

	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/wire"
)

const vectorSize = 32

// Every CPU with AVX2 has F16C too.
var hasAVX2 = cpu.X86.HasAVX2

// The routines of avx2_amd64.s. Each takes a count above 0. To scale, y is one factor, and conversions ignore it.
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

// inVectors has a routine do the whole vectors at the start of x, if it can, and returns how many elements that was.
func inVectors[To, From any](routine int, dst []To, x []From, y unsafe.Pointer) (done int) {
	each := vectorSize / int(max(unsafe.Sizeof(dst[0]), unsafe.Sizeof(x[0])))
	if !hasAVX2 || routine == none || len(x) < each {
		return 0
	}
	done = len(x) / each * each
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
