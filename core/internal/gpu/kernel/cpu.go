package kernel

/*
// An ISO mode keeps the compiler from fusing a multiply and an add, which would round unlike the GPUs.
#cgo CFLAGS: -std=c11 -fno-strict-aliasing

static unsigned first; // with a constant, the compiler would warn of the loops over earlier threads

#define KERNEL static
#define INLINE static inline
#define SHARED
#define AT(address, size) ((void)(size), (u8 *)(address))
#define BARRIER()
#define THREAD first
#define THREADS 1u
#define BLOCK 0u
#define BLOCKS 1u

#include "experts.cu"

static void hl_route(const void *routing) { hetlink_experts(*(const struct routing *)routing); }
*/
import "C"

import (
	"unsafe"

	"github.com/hetlink/hetlink/core/internal/gpu/work"
)

// RouteOnCPU runs the experts' kernel on the calling thread, as one block of one thread.
func RouteOnCPU(r *work.Routing) { C.hl_route(unsafe.Pointer(r)) }
