package host

import "unsafe"

//go:noescape
func combineAVX2(routine int, dst, x, y unsafe.Pointer, vectors int)

//go:noescape
func scaleF32AVX2(dst, src unsafe.Pointer, vectors int, by unsafe.Pointer)

//go:noescape
func scaleF64AVX2(dst, src unsafe.Pointer, vectors int, by unsafe.Pointer)

//go:noescape
func widenF16AVX2(dst *float32, src *uint16, vectors int)

//go:noescape
func narrowF16AVX2(dst *uint16, src *float32, vectors int)

//go:noescape
func widenBF16AVX2(dst *float32, src *uint16, vectors int)

//go:noescape
func narrowBF16AVX2(dst *uint16, src *float32, vectors int)
