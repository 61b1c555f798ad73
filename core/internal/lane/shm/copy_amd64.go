package shm

// copyPastCache takes an aligned dst and a positive multiple of stride. It ends with a fence.
//
//go:noescape
func copyPastCache(dst, src *byte, n int)
