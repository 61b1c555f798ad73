package gpu

import (
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/hetlink/hetlink/internal/logging"
)

// GPU is a Device with memory of its own, which the CPU never touches. Any
// thread may call it. The calls that give something back may wait until the
// whole GPU is idle, so they belong inside Release.
type GPU interface {
	Device
	// Allocation asks the driver which allocation holds an address.
	Allocation(address uint64) (Allocation, error)
	// Alloc returns memory that another GPU may write while a kernel reads it.
	// Memory that is meant for export has a multiple of Granule bytes.
	Alloc(size uint64) (address uint64, free func(), err error)
	// Pin lets the GPU use whole pages of host memory, at the address returned.
	Pin(b []byte) (address uint64, unpin func(), err error)
	// AllocHost returns the driver's own host memory, which needs no pinning.
	AllocHost(size int) (b []byte, address uint64, free func(), err error)
	// NewCopier returns a stream that nothing else uses.
	NewCopier() (Copier, error)
	// Export returns a handle for another process, good until done is called.
	Export(Allocation) (h Handle, done func(), err error)
	// Import maps another process's allocation. The caller still owns h.FD.
	Import(h Handle) (address uint64, unmap func(), err error)
	// DMABuf returns part of one allocation for a NIC. The caller owns the descriptor.
	DMABuf(address, size uint64) (DMABuf, error)
	// BusAddress returns the GPU's name on PCI, as sysfs has it, or nothing.
	BusAddress() string
	// NewProber loads the kernel.
	NewProber() (Prober, error)
	// Watchdog says why a kernel must not wait for long, if it must not.
	Watchdog() error
}

// Prober runs one probe at a time, on a stream that nothing else uses. See kernel.Probe.
type Prober interface {
	Start(address, patience uint64) error
	Done() (bool, error)
	Close()
}

// DMABuf is a dma-buf, and where in it some memory starts.
type DMABuf struct {
	FD     int
	Offset uint64
}

// Granule is the least that drivers share without what lies around it.
const Granule = 2 << 20

// Allocation is one of the driver's allocations or, under a virtual-memory
// allocator, one mapping. An address may come back after a free; an ID does not.
type Allocation struct{ ID, Base, Size uint64 }

// Handle names an allocation for another process of the same vendor.
type Handle struct {
	Bytes [64]byte
	FD    int // -1 if it needs none
	Size  uint64
}

// AddressOf returns the address of memory outside Go's heap.
func AddressOf(b []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(b)))) }

// BytesAt returns the host memory at an address outside Go's heap.
func BytesAt(address, size uint64) []byte {
	if size == 0 { // its address may be any, and Go ends a process that has one in the first page on a stack
		return nil
	}
	return unsafe.Slice((*byte)(unsafe.Add(nil, address)), size)
}

const (
	releaseWithin = 2 * time.Second
	exitWithin    = 500 * time.Millisecond
)

var (
	exiting   atomic.Bool
	releasing atomic.Int32
)

// Release runs f, which gives things back to a driver, and waits for it only so
// long: a driver holds a free back until every kernel of the process has ended.
func Release(f func()) {
	done := make(chan struct{})
	releasing.Add(1)
	go func() {
		defer close(done)
		defer releasing.Add(-1)
		if !exiting.Load() {
			f()
		}
	}()
	select {
	case <-done:
	case <-time.After(releaseWithin):
		logging.Log.Info("the GPU is busy; its memory will be freed when it is not")
	}
}

// Exit keeps Release away from drivers that are about to be torn down.
func Exit() {
	exiting.Store(true)
	for start := time.Now(); releasing.Load() > 0 && time.Since(start) < exitWithin; {
		time.Sleep(time.Millisecond)
	}
}
