package cuda

import (
	"cmp"
	"os"
	"runtime"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/driver"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/sys"
)

const (
	attributeContext    = 1
	attributeMemoryType = 2
	attributeManaged    = 8
	attributeOrdinal    = 9
	memoryTypeDevice    = 2
	rangeHandleDMABuf   = 1
	allocationPinned    = 1
	handleTypeFD        = 1
	locationDevice      = 1
	accessReadWrite     = 3
	inStreamOrder       = 1
	overlapsCompute     = 1
)

var (
	cuPointerProperties = library.Func("cuPointerGetAttributes", "ippl")
	cuMemcpyAsync       = library.Func("cuMemcpyAsync", "lllp")
	cuMemcpyBatch       = library.Optional("cuMemcpyBatchAsync", "ppplpplpp")
	cuRangeHandle       = library.Optional("cuMemGetHandleForAddressRange", "pllil")

	// Virtual memory, as under PyTorch's expandable segments.
	cuMemCreate    = library.Optional("cuMemCreate", "plpl")
	cuMemRetain    = library.Optional("cuMemRetainAllocationHandle", "pp")
	cuMemRelease   = library.Optional("cuMemRelease", "l")
	cuMemExport    = library.Optional("cuMemExportToShareableHandle", "plil")
	cuMemImport    = library.Optional("cuMemImportFromShareableHandle", "ppi")
	cuMemReserve   = library.Optional("cuMemAddressReserve", "pllll")
	cuMemUnreserve = library.Optional("cuMemAddressFree", "ll")
	cuMemMap       = library.Optional("cuMemMap", "lllll")
	cuMemUnmap     = library.Optional("cuMemUnmap", "ll")
	cuMemSetAccess = library.Optional("cuMemSetAccess", "llpl")
)

// IsLoaded reports whether the process has the vendor's library.
func IsLoaded() bool { return loaded.Handle() != nil }

// Find returns the GPU whose memory an address is, or nil. It needs no context.
func Find(address uint64) (gpu.GPU, error) {
	if ok, err := library.Ready(loaded.Handle()); !ok {
		return nil, err
	}
	s := driver.Borrow()
	defer s.Return()
	q := driver.As[struct {
		attributes    [3]int32
		results       [3]uintptr
		owner         context
		kind, ordinal int32
	}](s)
	q.attributes = [3]int32{attributeContext, attributeMemoryType, attributeOrdinal}
	q.results = [3]uintptr{driver.Ptr(&q.owner), driver.Ptr(&q.kind), driver.Ptr(&q.ordinal)}
	code := cuPointerProperties.Status(3, driver.Ptr(&q.attributes), driver.Ptr(&q.results), uintptr(address))
	if code != 0 || q.kind != memoryTypeDevice {
		return nil, nil
	}
	if q.owner == 0 { // virtual memory and pools belong to no context
		return At(q.ordinal)
	}
	return device(q.owner)
}

// IsManaged reports whether an address is from cuMemAllocManaged.
func IsManaged(address uint64) bool {
	if ok, _ := library.Ready(loaded.Handle()); !ok {
		return false
	}
	s := driver.Borrow()
	defer s.Return()
	s[0], s[1] = attributeManaged, uint64(driver.Ptr(&s[2]))
	return cuPointerProperties.Status(1, driver.Ptr(&s[0]), driver.Ptr(&s[1]), uintptr(address)) == 0 && s[2] != 0
}

// Alloc prefers virtual memory for what will be exported. Its handles cross PID
// namespaces, and it may be freed while a peer has it mapped.
func (context) Alloc(size uint64) (address uint64, free func(), err error) {
	if size%gpu.Granule == 0 {
		if address, free, err = allocVirtual(size); err == nil {
			return address, free, nil
		}
	}
	err = calls.Malloc.Call(driver.Ptr(&address), uintptr(size))
	return address, func() { calls.Free.Status(uintptr(address)) }, err
}

func (context) Copy(dst, src, size uint64, stream uintptr) error {
	return cuMemcpyAsync.Call(uintptr(dst), uintptr(src), uintptr(size), stream)
}

// copyAttributes is CUmemcpyAttributes.
type copyAttributes struct {
	order int32
	_     [4]int32 // hints
	flags uint32
}

// Driver 580 takes another path for copies below about 24 KiB. Batches with those, on two streams, have failed the context. Very long batches are reported to hang.
const leastBatched, mostInBatch = 32 << 10, 32

// CopyAll makes few calls from CUDA 12.8 on. Unlike a kernel of ours, the copy engines neither take
// multiprocessors from the job nor wait for its kernels, and no module has to load in mid-job.
func (c context) CopyAll(b *gpu.Batch, stream uintptr) error {
	alone := func(dst, src, size uint64) error { return c.Copy(dst, src, size, stream) }
	for from, to := 0, 0; from < len(b.Size); from = to {
		to = from + max(batchable(b.Size[from:]), 1)
		if part := (gpu.Batch{Dst: b.Dst[from:to], Src: b.Src[from:to], Size: b.Size[from:to]}); to == from+1 || !startBatch(part, stream) {
			if err := part.Each(alone); err != nil {
				return err
			}
		}
	}
	return nil
}

// batchable returns how many of the first copies may go in one call.
func batchable(sizes []uint64) (count int) {
	for count < min(len(sizes), mostInBatch) && sizes[count] >= leastBatched {
		count++
	}
	return count
}

// startBatch reports whether one call has taken all the copies.
func startBatch(b gpu.Batch, stream uintptr) bool {
	s := driver.Borrow()
	defer s.Return()
	q := driver.As[struct {
		copyAttributes
		from, failed uintptr
	}](s)
	q.order, q.flags = inStreamOrder, overlapsCompute
	return cuMemcpyBatch.Exists() && cuMemcpyBatch.Status(driver.Ptr(&b.Dst[0]), driver.Ptr(&b.Src[0]), driver.Ptr(&b.Size[0]), uintptr(len(b.Size)),
		driver.Ptr(&q.copyAttributes), driver.Ptr(&q.from), 1, driver.Ptr(&q.failed), stream) == 0
}

func (context) Export(base uint64, h *gpu.Handle) (func(), error) {
	var physical uintptr
	if driver.Missing(cuMemRetain, cuMemRelease) != nil || cuMemRetain.Status(driver.Ptr(&physical), uintptr(base)) != 0 {
		return calls.ExportIPC(base, h)
	}
	defer cuMemRelease.Status(physical)
	fd, err := exportVirtual(physical)
	h.FD = fd
	return func() { sys.CloseOwned(fd) }, err
}

func (context) Import(h gpu.Handle) (uint64, func(), error) {
	if h.FD < 0 {
		return calls.ImportIPC(h, driver.LazyPeerAccess)
	}
	var physical uintptr
	if err := canRelease(); err != nil {
		return 0, nil, err
	}
	if err := cuMemImport.Call(driver.Ptr(&physical), uintptr(h.FD), handleTypeFD); err != nil {
		return 0, nil, err
	}
	return mapVirtual(physical, h.Size)
}

// DMABuf exports whole pages of the host's size, which is all that the driver takes.
func (context) DMABuf(address, size uint64) (gpu.DMABuf, error) {
	page, fd := uint64(os.Getpagesize()), new(int32)
	offset := address % page
	err := cuRangeHandle.Call(driver.Ptr(fd), uintptr(address-offset), uintptr(wire.RoundUp(offset+size, page)), rangeHandleDMABuf, 0)
	return gpu.DMABuf{FD: int(*fd), Offset: offset}, err
}

// access is CUmemAccessDesc.
type access struct{ locationType, ordinal, flags int32 }

// properties is CUmemAllocationProp.
type properties struct {
	kind, handleTypes, locationType, ordinal int32
	_                                        [2]uint64
}

func canRelease() error { return driver.Missing(cuMemRelease, cuMemUnreserve, cuMemUnmap) }

// allocVirtual fails unless the memory can really be exported.
func allocVirtual(size uint64) (uint64, func(), error) {
	p := &properties{kind: allocationPinned, handleTypes: handleTypeFD, locationType: locationDevice}
	defer runtime.KeepAlive(p)
	var physical uintptr
	err := cmp.Or(canRelease(), driver.Missing(cuMemRetain, cuMemImport), cuCtxGetDevice.Call(driver.Ptr(&p.ordinal)))
	if err == nil {
		err = cuMemCreate.Call(driver.Ptr(&physical), uintptr(size), driver.Ptr(p), 0)
	}
	if err != nil {
		return 0, nil, err
	}
	fd, err := exportVirtual(physical)
	if err != nil {
		cuMemRelease.Status(physical)
		return 0, nil, err
	}
	sys.CloseOwned(fd)
	return mapVirtual(physical, size)
}

func exportVirtual(physical uintptr) (int, error) {
	var fd int32
	if err := cuMemExport.Call(driver.Ptr(&fd), physical, handleTypeFD, 0); err != nil {
		return -1, err
	}
	sys.Own(int(fd)) // or a forked child would keep the memory alive
	return int(fd), nil
}

// mapVirtual takes over the handle, whose memory lives as long as the mapping.
func mapVirtual(physical uintptr, bytes uint64) (uint64, func(), error) {
	defer cuMemRelease.Status(physical)
	var address uintptr
	size := uintptr(bytes)
	if err := cuMemReserve.Call(driver.Ptr(&address), size, 0, 0, 0); err != nil {
		return 0, nil, err
	}
	if err := cuMemMap.Call(address, size, 0, physical, 0); err != nil {
		cuMemUnreserve.Status(address, size)
		return 0, nil, err
	}
	unmap := func() {
		cuMemUnmap.Status(address, size)
		cuMemUnreserve.Status(address, size)
	}
	grant := access{locationType: locationDevice, flags: accessReadWrite}
	defer runtime.KeepAlive(&grant)
	if err := cmp.Or(cuCtxGetDevice.Call(driver.Ptr(&grant.ordinal)), cuMemSetAccess.Call(address, size, driver.Ptr(&grant), 1)); err != nil {
		unmap()
		return 0, nil, err
	}
	return uint64(address), unmap, nil
}

func (context) NewWord() (w driver.Word, err error) {
	out := new([2]uint64)
	if err = calls.HostAlloc.Call(driver.Ptr(&out[0]), 8, driver.RegisterPortable|driver.RegisterMapped); err != nil {
		return w, err
	}
	err = calls.HostDevicePointer.Call(driver.Ptr(&out[1]), uintptr(out[0]), 0)
	return driver.Word{Host: out[0], Address: out[1], Free: func() { _ = calls.HostFree.Call(uintptr(out[0])) }}, err
}

func (context) Register(host, size uintptr) error {
	return calls.HostRegister.Call(host, size, driver.RegisterPortable|driver.RegisterMapped)
}
