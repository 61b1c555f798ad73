package ze

import (
	"fmt"
	"runtime"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/driver"
	"github.com/hetlink/hetlink/internal/fault"
)

const (
	pageSize = 4096
	// Intel's driver keeps freed host memory for ten seconds, for the next who asks for its kind. Up to
	// release 26.31 it does so with a pin too. So that address must stay apart, and AllocHost asks for another kind.
	pinOutlivesFree = time.Minute
)

// allocHost maps the memory at an address, unless that is 0.
func allocHost(context uintptr, descriptor *flagged, size int, at uint64) (address uint64, free func(), err error) {
	defer runtime.KeepAlive(descriptor)
	address, free = at, func() { zeFree.Status(context, uintptr(address)) }
	if err = zeAllocHost.Call(context, driver.Ptr(descriptor), uintptr(size), pageSize, driver.Ptr(&address)); err == nil && at != 0 && address != at {
		gpu.Release(free)
		err = fault.Device.Errorf("the Level Zero driver cannot map memory that it did not allocate")
	}
	return address, free, err
}

func (d *device) AllocHost(size int) ([]byte, uint64, func(), error) {
	address, free, err := allocHost(d.context, describe(typeHostMemory), size, 0)
	if err != nil {
		return nil, 0, nil, err
	}
	return gpu.BytesAt(address, uint64(size)), address, free, nil
}

// Pin takes only shared memory, of which it pins a second mapping.
func (d *device) Pin(b []byte) (uint64, func(), error) {
	size := uintptr(len(b))
	second, err := unix.MremapPtr(unsafe.Pointer(&b[0]), 0, nil, size, unix.MREMAP_MAYMOVE)
	if err != nil {
		return 0, nil, fmt.Errorf("map the memory again: %w", err)
	}
	unmap := func() { _ = unix.MunmapPtr(second, size) } // it is mapped
	address, free, err := d.pin(uint64(uintptr(second)), len(b))
	if err != nil {
		unmap()
		return 0, nil, err
	}
	return address, func() {
		free()
		// If this fails, the pages only stay for as long.
		_, _ = unix.MmapPtr(-1, 0, second, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_FIXED|unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
		time.AfterFunc(pinOutlivesFree, unmap)
	}, nil
}

// pin prefers the standard's way, which maps the memory only for a context's first GPU. Older
// drivers have only Intel's own flag, with which they would pin past the end of anything large.
func (d *device) pin(at uint64, size int) (address uint64, free func(), err error) {
	descriptor, existing := describe(typeHostMemory, uncached), &systemMemory{head{stype: typeSystemMemory}, at, uint64(size)}
	descriptor.next = driver.Ptr(existing)
	defer runtime.KeepAlive(existing)
	alone, err := d.alone()
	if err == nil {
		address, free, err = allocHost(alone, descriptor, size, at)
	}
	if err != nil && size < gpu.Granule {
		return allocHost(d.context, describe(typeHostMemory, uncached|useHostPointer), size, at)
	}
	return address, free, err
}
