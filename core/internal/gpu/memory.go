package gpu

import (
	"cmp"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/hetlink/hetlink/core/internal/spin"
	"github.com/hetlink/hetlink/internal/awake"
	"github.com/hetlink/hetlink/internal/fault"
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

// Copier runs one copy at a time, between any memory that its GPU can use.
type Copier interface {
	Start(dst, src, size uint64) error
	Done() (bool, error)
	Close()
}

// ErrEndless means that a Probe is still running. No driver can cancel one, so
// its copier and its buffers must be left alone for good.
var ErrEndless = fault.Device.Errorf("a copy on the GPU did not end")

// Probe copies between buffers of hetlink's own, and waits for at most the limit.
func Probe(c Copier, dst, src, size uint64, limit time.Duration) error {
	if err := c.Start(dst, src, size); err != nil {
		return err
	}
	if ended, err := await(c, limit); ended {
		return err
	}
	return fault.Device.Errorf("%w within %v", ErrEndless, limit)
}

// Copy copies and waits for as long as that takes, since nobody may have the buffers back sooner. At the limit
// it calls giveUp, unless that is nil, so that others need not wait too. It then ends with that error.
func Copy(c Copier, dst, src, size uint64, limit time.Duration, giveUp func(error)) error {
	if err := c.Start(dst, src, size); err != nil {
		return err
	}
	var overdue error
	for wait := limit; ; wait, limit = limit, 2*limit {
		if ended, err := await(c, wait); ended {
			return cmp.Or(overdue, err)
		}
		logging.Log.Warn("still waiting for a copy on the GPU, which no driver can cancel", "bytes", size, "after", limit)
		if overdue == nil && giveUp != nil {
			overdue = fault.Device.Errorf("a copy on the GPU did not end within %v", limit)
			giveUp(overdue)
		}
	}
}

// await reports whether the copy ended within the limit, well or not.
func await(c Copier, limit time.Duration) (ended bool, err error) {
	var backoff spin.Backoff
	defer backoff.Reset()
	for watch, late := new(awake.Stopwatch), false; !late; backoff.Pause() {
		if done, err := c.Done(); done || err != nil {
			return true, err
		}
		late = watch.Elapsed() > limit
	}
	return false, nil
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
