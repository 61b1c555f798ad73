package mpi

import (
	"cmp"
	"math"
	"os"
	"sync"
	"unsafe"
)

// staged is a call that the library runs on shadows.
type staged struct {
	sent, received *shadow
	counted        bool      // only what the status counts is copied back
	narrowed       [][]int32 // arrays that the library reads until the call has ended
}

// statusRoom is more than an MPI_Status takes in either ABI.
type statusRoom [4]int64

func (c *call) runStaged() int {
	// The rest of the buffer must stay as it was after a short message. Only plain bytes can be cut at its end.
	counted := c.message && len(c.received.blocks) == 1 && c.received.blocks[0].plain
	c.received.reads = c.received.reads || (c.message && !counted)
	st := &staged{sent: c.shade(&c.sent), received: c.shade(&c.received), counted: counted}
	if st.sent != nil {
		// With large offsets the two may meet by chance, and the library would take that for a call in place.
		if st.received != nil && st.received.copy == st.sent.copy {
			st.sent.copy += alignment
		}
		c.set(c.sent.buffer, st.sent.copy)
	}
	if st.received != nil {
		c.set(c.received.buffer, st.received.copy)
	}
	if !c.persistent && c.err == nil {
		c.fail(st.fetch())
	}
	if counted && c.has(status) && c.word(status) == lib.noStatus {
		c.set(status, addressOf(&c.status))
	}
	code := c.forward(st)
	switch {
	case c.err != nil || (code != 0 && c.has(request)):
		st.free()
	case c.has(request):
		c.track(&tracked{staged: st, persistent: c.persistent, active: !c.persistent})
	case counted:
		c.fail(st.store(c, code, c.word(status)))
		st.free()
	default:
		c.fail(st.store(c, code, 0))
		st.free()
	}
	return code
}

// addressOf is for what lies on the heap, and so stays in place.
func addressOf[T any](object *T) uintptr { return uintptr(unsafe.Pointer(object)) }

func (st *staged) fetch() error { return cmp.Or(st.sent.fetch(), st.received.fetch()) }

// store follows a call that has ended with a code. After an error the buffer stays as it was.
func (st *staged) store(c *call, code int, status uintptr) error {
	size := int64(math.MaxInt64)
	switch {
	case code != 0:
		return nil
	case !st.counted || st.received == nil:
	case c.answer("PMPI_Test_cancelled", status) != 0:
		return nil
	default:
		size = c.answer("PMPI_Get_elements_x", status, lib.byteType)
	}
	return st.received.store(size)
}

func (st *staged) free() {
	st.sent.free()
	st.received.free()
}

// usesUCX reports whether all of Open MPI's messages go through hetlink's transport, as `--route ucx` has them.
var usesUCX = sync.OnceValue(func() bool {
	return lib.isOpenMPI() && os.Getenv("OMPI_MCA_pml") == "ucx" && os.Getenv("UCX_TLS") == "hetlink"
})

// suitsUCX reports whether the transport can take the call's buffers where they are. Older ones cannot take Intel's.
func (c *call) suitsUCX() bool {
	suits := func(s *side) bool { return !isGPU(s.device) || (s.blocks[0].plain && s.device.Vendor() != "xpu") }
	return c.suitsTransport && usesUCX() && suits(&c.sent) && suits(&c.received)
}
