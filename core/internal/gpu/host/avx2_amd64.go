package host

import "unsafe"

//go:noescape
func runAVX2(routine int, dst, x, y unsafe.Pointer, vectors int)
