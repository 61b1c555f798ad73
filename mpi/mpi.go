// Package mpi owns the preload on MPI's profiling interface, which lets a stock Open MPI or MPICH take GPU buffers.
// It calls cabi, core and endpoint.
//
// A call takes one of three ways:
//
//	passed   it has no GPU buffer on this rank, and goes to the MPI library as it is
//	staged   this rank gives the library copies in the host's memory; the other ranks need not know
//	carried  a long collective runs on a hetlink communicator, which the ranks decide together
//
// Only the program's threads call MPI, and only inside its own calls, so every thread level works.
package mpi

// #include "call.h"
import "C"

import (
	"sync"
	"unsafe"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/core"
	"github.com/hetlink/hetlink/core/endpoint"
	"github.com/hetlink/hetlink/internal/fault"
)

const pass = C.HL_MPI_PASS

// call is one of the program's. Its first error sticks, and nothing asks the library any more after that.
type call struct {
	*function
	next  unsafe.Pointer
	words words
	err   error

	longSize role // a count that has 64 bits even without large counts

	comm           *communicator // once it has been asked for
	sent, received side
	answers        [6]int64 // room for the library's; see out
	status         statusRoom
}

// calls are on the heap, where their answers stay in place.
var calls = sync.Pool{New: func() any { return new(call) }}

//export hlgo_mpi
func hlgo_mpi(from *C.struct_hl_mpi_call) C.int {
	useLibrary(from.mpi)
	c := calls.Get().(*call)
	defer calls.Put(c)
	*c = call{next: from.taker, words: *(*words)(unsafe.Pointer(&from.words)), sent: c.sent.emptied(), received: c.received.emptied()}
	result := pass
	c.fail(cabi.Guard(func() error {
		c.function = functionOf(from.function)
		result = c.run(c)
		return nil
	}))
	if c.err != nil {
		result = c.raise()
	}
	return C.int(result)
}

func (c *call) fail(err error) {
	if c.err == nil {
		c.err = err
	}
}

func (c *call) word(r role) uintptr { return c.words[c.at[r]-1] }

func (c *call) set(r role, word uintptr) { c.words[c.at[r]-1] = word }

func (c *call) handle(r role) uintptr { return lib.handle(c.word(r)) }

func (c *call) int(r role) int { return int(int32(c.word(r))) }

func (c *call) count(r role) int64 {
	if c.wide || r == c.longSize {
		return int64(c.word(r))
	}
	return int64(c.int(r))
}

// deviceOf takes any word, since an argument that means nothing on this rank may hold anything.
func (c *call) deviceOf(address uintptr) core.Device {
	if address == 0 || address == lib.inPlace {
		return core.Device{}
	}
	device, err := core.DeviceAt(address)
	if c.fail(err); isGPU(device) {
		cabi.UsesGPU()
	}
	return device
}

func isGPU(d core.Device) bool { return d != core.Device{} }

// move takes any call that has buffers.
func move(c *call) int {
	if c.carry != nil && lib.jobHasGPUs() {
		if c.layOut() && c.isCarried() {
			return c.runCarried()
		}
	} else if c.next == nil || c.mayUseGPU(sendBuffer) || c.mayUseGPU(receiveBuffer) {
		c.layOut()
	}
	switch {
	case c.err != nil:
		return 0
	case c.next != nil && (!c.usesGPU() || c.suitsUCX()):
		return pass
	}
	return c.runStaged()
}

// mayUseGPU is true of MPI_BOTTOM too, whose type has the addresses.
func (c *call) mayUseGPU(buffer role) bool {
	return c.has(buffer) && (c.word(buffer) == 0 || isGPU(c.deviceOf(c.word(buffer))))
}

func (c *call) usesGPU() bool { return isGPU(c.sent.device) || isGPU(c.received.device) }

// refuse takes a call whose buffers the library uses at times that the preload cannot see.
func refuse(c *call) int {
	for i, r := range c.roles {
		if r == hostBuffer && !c.libraryTakes(c.words[i]) {
			c.fail(fault.Unsupported.Errorf("it cannot take GPU memory, which %#x is; copy the data to the host", c.words[i]))
		}
	}
	if c.next != nil {
		return pass
	}
	return c.forward(nil)
}

//export hlgo_mpi_forget
func hlgo_mpi_forget(handle C.uintptr_t) { cabi.Logged(func() { forgetHandle(uintptr(handle)) }) }

// libraryTakes reports whether the CPU may touch an address, or the library was built for its GPU.
func (c *call) libraryTakes(address uintptr) bool {
	device := c.deviceOf(address)
	if !isGPU(device) || endpoint.IsManaged(address) {
		return true
	}
	if isOn := lib.symbol("opal_cuda_support"); isOn != nil && !*(*bool)(isOn) { // Open MPI 4 answers by how it was built
		return false
	}
	for _, name := range map[string][]string{"cuda": {"cuda"}, "rocm": {"rocm", "hip"}, "xpu": {"ze"}}[device.Vendor()] {
		if query := lib.symbol("MPIX_Query_" + name + "_support"); query != nil && invoke(query, words{}) != 0 {
			return true
		}
	}
	return false
}
