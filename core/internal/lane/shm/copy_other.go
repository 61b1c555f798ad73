//go:build !amd64

package shm

import "unsafe"

func copyPastCache(dst, src *byte, n int) { copy(unsafe.Slice(dst, n), unsafe.Slice(src, n)) }
