package link

import "unsafe"

// store is the function of that name for a caller that holds mu. It gives that up while a GPU is waited for.
func (l *link) store(onGPU *region, dst, src []byte, watched bool, failed *error) int {
	if onGPU != nil && len(src) > 0 {
		l.mu.Unlock()
		defer l.mu.Lock()
	}
	return store(onGPU, dst, src, watched, failed)
}

// store is put for a receive's buffer, wherever that lies. The caller has claimed that part of it.
func store(onGPU *region, dst, src []byte, watched bool, failed *error) int {
	if onGPU == nil {
		return put(dst, src, watched)
	}
	n := min(len(dst), len(src))
	if *failed == nil {
		*failed = onGPU.Store(dst, src[:n])
	}
	return n
}

// put is copy, but if the buffer is watched it stores upwards. NCCL's LL
// protocols end each line with a flag, and neither Go's copy nor the kernel's
// promises to write that last.
func put(dst, src []byte, watched bool) int {
	n := min(len(dst), len(src))
	if !watched || n == 0 {
		return copy(dst, src)
	}
	to, from := unsafe.Pointer(&dst[0]), unsafe.Pointer(&src[0])
	i := 0
	for ; i < n && (uintptr(to)+uintptr(i))%8 != 0; i++ {
		dst[i] = src[i]
	}
	for ; i+8 <= n; i += 8 {
		*(*uint64)(unsafe.Add(to, i)) = *(*uint64)(unsafe.Add(from, i))
	}
	for ; i < n; i++ {
		dst[i] = src[i]
	}
	return n
}
