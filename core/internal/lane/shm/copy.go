package shm

import "unsafe"

const (
	cacheLine = 64
	stride    = 2 * cacheLine
	// Up to this many bytes are probably read next by the same core.
	keepCached = 64 << 10
)

// copyOut takes bytes from a queue. A long destination is written past the cache:
// its old lines need not be fetched, and a GPU reads it without asking this core.
func copyOut(dst, src []byte) {
	if len(dst) <= keepCached || len(src) < cacheLine+stride {
		copy(dst, src)
		return
	}
	head := copy(dst[:-uintptr(unsafe.Pointer(&dst[0]))%cacheLine], src)
	body := (len(src) - head) / stride * stride
	copyPastCache(&dst[head], &src[head], body)
	copy(dst[head+body:], src[head+body:])
}
