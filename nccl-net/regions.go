package ncclnet

// #include "call.h"
import "C"

import (
	"fmt"
	"maps"
	"slices"
	"unsafe"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/core/endpoint"
)

// NCCL's kinds of pointer.
const hostPointer, gpuPointer, dmaBufPointer = 1, 2, 4

// NCCL may pass a GPU's memory because another rank's probe has passed.
const withoutDirect = "; NCCL_NET_GDR_LEVEL=LOC does without it"

// region is memory that NCCL has registered with a connection.
type region struct {
	start, size uintptr
	release     func()
}

func (conn *connection) enroll(c *call) (err error) {
	switch {
	case c.pointer_type != hostPointer && !devices.has(gpuPointer):
		return cabi.Invalid("only host memory can be registered, since GPUDirect RDMA has not been proven here%s", withoutDirect)
	case c.pointer_type != hostPointer && c.pointer_type != gpuPointer:
		return cabi.Invalid("%d is not a kind of pointer", c.pointer_type)
	}
	r := region{start: *(*uintptr)(unsafe.Pointer(c.buffers)), size: uintptr(*c.sizes)}
	b, shared := endpoint.Buffer{Address: uint64(r.start), Size: uint64(r.size)}, (*endpoint.DMABuf)(nil)
	if c.pointer_type == gpuPointer {
		first, failed := endpoint.Locate(r.start, 1)
		if b.GPU, err = first.GPU, failed; err == nil && b.GPU == nil {
			err = cabi.Invalid("%#x is in no GPU's memory, so it can be registered only as host memory", r.start)
		}
	}
	if b.GPU != nil && c.dmabuf >= 0 {
		shared = &endpoint.DMABuf{FD: int(c.dmabuf), Offset: uint64(c.offset)}
	}
	if err == nil {
		r.release, err = conn.end.Pin(b, !conn.sending, shared)
	}
	if err != nil {
		return fmt.Errorf("%w%s", err, withoutDirect)
	}
	conn.mu.Lock()
	defer conn.mu.Unlock()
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
	delete(conn.regions, handle)
	conn.lingering = slices.DeleteFunc(append(conn.lingering, gone), func(r region) bool {
		if conn.stillNeeds(r) {
			return false
		}
		r.release()
		return true
	})
	return nil
}

// stillNeeds reports whether a request in a released region may go on, because another region has
// its buffer too. If none has, the connection ends.
func (conn *connection) stillNeeds(gone region) (needed bool) {
	kept := slices.Collect(maps.Values(conn.regions))
	for _, r := range conn.requests {
		for _, b := range r.buffers[:r.slot.count] {
			start := uintptr(unsafe.Pointer(unsafe.SliceData(b)))
			end := start + uintptr(len(b))
			if !r.inFlight() || start >= gone.start+gone.size || end <= gone.start {
				continue
			}
			if needed = slices.ContainsFunc(kept, func(k region) bool { return start >= k.start && end <= k.start+k.size }); !needed {
				conn.Abort(errInFlight)
				return false
			}
		}
	}
	return needed
}
