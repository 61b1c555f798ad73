//go:build !amd64

package host

import "unsafe"

// Without AVX2 no slice has whole vectors, and none of these is reached.
var (
	combineAVX2                   func(routine int, dst, x, y unsafe.Pointer, vectors int)
	scaleF32AVX2, scaleF64AVX2    func(dst, src unsafe.Pointer, vectors int, by unsafe.Pointer)
	widenF16AVX2, widenBF16AVX2   func(dst *float32, src *uint16, vectors int)
	narrowF16AVX2, narrowBF16AVX2 func(dst *uint16, src *float32, vectors int)
)
