package cabi

import (
	"unsafe"
)

// BytesAt returns the host program's memory at an address.
func BytesAt[A uintptr | uint64](address A, size uint64) []byte {
	return unsafe.Slice((*byte)(unsafe.Add(nil, address)), size)
}

// Guard runs work, and returns its panic as an error.
func Guard(work func() error) (err error) {
	defer Recover(&err)
	return work()
}
