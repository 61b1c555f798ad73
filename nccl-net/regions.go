package ncclnet

// #include "call.h"
import "C"

import (
	"slices"
	"unsafe"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/core"
)

// NCCL's kinds of pointer.
const hostPointer, gpuPointer, dmaBufPointer = 1, 2, 4

// region is memory that NCCL has registered with a connection.
type region struct {
	start, size uintptr
	release     func()
}

func (conn *connection) enroll(c *call) (err error) {
	switch {
	case c.pointer_type != hostPointer && !devices.has(gpuPointer):
		return cabi.Invalid("only host memory can be registered")
	case c.pointer_type != hostPointer && c.pointer_type != gpuPointer:
		return cabi.Invalid("%d is not a kind of pointer", c.pointer_type)
	}
	r := region{start: *(*uintptr)(unsafe.Pointer(c.buffers)), size: uintptr(*c.sizes)}
	if r.release, err = conn.Enroll(core.Region{
		Address: r.start, Size: uint64(r.size), Receives: !conn.sending, OnGPU: c.pointer_type == gpuPointer,
		HasDMABuf: c.dmabuf >= 0, DMABuf: int(c.dmabuf), Offset: uint64(c.offset),
	}); err != nil {
		return err
	}
	conn.mu.Lock()
	defer conn.mu.Unlock()
	if conn.regions == nil {
		conn.regions = map[uintptr]region{}
	}
	conn.lastRegion++
	conn.regions[conn.lastRegion], *(*uintptr)(c.out) = r, conn.lastRegion
	return nil
}

// release returns once nothing will touch the memory again. NCCL frees its
// buffers before it closes their connection, so this is our only warning.
func (conn *connection) release(handle uintptr) error {
	conn.mu.Lock()
	defer conn.mu.Unlock()
	gone, known := conn.regions[handle]
	if !known {
		return cabi.Invalid("%#x is not memory that is registered with this connection", handle)
	}
	for _, r := range conn.requests {
		if r.inFlight() && slices.ContainsFunc(r.buffers[:r.slot.count], func(b []byte) bool {
			at := uintptr(unsafe.Pointer(unsafe.SliceData(b)))
			return at < gone.start+gone.size && gone.start < at+uintptr(len(b))
		}) {
			conn.Abort(errInFlight)
		}
	}
	delete(conn.regions, handle)
	gone.release()
	return nil
}
