//go:build !amd64

package host

import "unsafe"

// Without AVX2 this is not reached.
func runAVX2(int, unsafe.Pointer, unsafe.Pointer, unsafe.Pointer, int) {}
