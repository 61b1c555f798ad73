package cuda

import (
	"cmp"
	"runtime"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/driver"
	"github.com/hetlink/hetlink/core/internal/sys"
)

const (
	attributeContext    = 1
	attributeMemoryType = 2
	attributeOrdinal    = 9
	memoryTypeDevice    = 2
	handleTypeFD        = 1
	locationDevice      = 1
	accessReadWrite     = 3
)

var (
	cuPointerProperties = library.Func("cuPointerGetAttributes", "ippl")
	cuMemcpyAsync       = library.Func("cuMemcpyAsync", "lllp")

	legacy = driver.IPCCalls{
		Get:   library.Optional("cuIpcGetMemHandle", "pl"),
		Open:  library.Optional("cuIpcOpenMemHandle_v2", "phi"),
		Close: library.Optional("cuIpcCloseMemHandle", "l"),
	}

	// Virtual memory, as under PyTorch's expandable segments.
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

// access is CUmemAccessDesc.
type access struct{ locationType, ordinal, flags int32 }

// Find returns the GPU whose memory an address is, or nil. It needs no context.
func Find(address uint64) (gpu.GPU, error) {
	if ok, err := library.Ready(loaded.Handle()); !ok {
		return nil, err
	}
	q := &struct {
		attributes    [3]int32
		results       [3]uintptr
		owner         context
		kind, ordinal int32
	}{attributes: [3]int32{attributeContext, attributeMemoryType, attributeOrdinal}}
	q.results = [3]uintptr{driver.Ptr(&q.owner), driver.Ptr(&q.kind), driver.Ptr(&q.ordinal)}
	code := cuPointerProperties.Status(3, driver.Ptr(&q.attributes), driver.Ptr(&q.results), uintptr(address))
	if code != 0 || q.kind != memoryTypeDevice {
		return nil, nil
	}
	if q.owner == 0 { // virtual memory and pools belong to no context
		return primary(q.ordinal)
	}
	return device(q.owner)
}

func (context) Alloc(address *uint64, size uint64) error {
	return calls.Malloc.Call(driver.Ptr(address), uintptr(size))
}

func (context) Copy(dst, src, size uint64, stream uintptr) error {
	return cuMemcpyAsync.Call(uintptr(dst), uintptr(src), uintptr(size), stream)
}

func (context) Export(base uint64, h *gpu.Handle) (func(), error) {
	var physical uintptr
	if driver.Missing(cuMemRetain, cuMemRelease) != nil || cuMemRetain.Status(driver.Ptr(&physical), uintptr(base)) != 0 {
		return legacy.Export(base, h)
	}
	defer cuMemRelease.Status(physical)
	var fd int32
	if err := cuMemExport.Call(driver.Ptr(&fd), physical, handleTypeFD, 0); err != nil {
		return nil, err
	}
	h.FD = int(fd)
	sys.Own(h.FD) // or a forked child would keep the memory alive
	return func() { sys.CloseOwned(int(fd)) }, nil
}

func (context) Import(h gpu.Handle) (uint64, func(), error) {
	if h.FD < 0 {
		return legacy.Import(h, driver.LazyPeerAccess)
	}
	if err := driver.Missing(cuMemRelease, cuMemUnreserve, cuMemUnmap); err != nil {
		return 0, nil, err
	}
	var physical, address uintptr
	if err := cuMemImport.Call(driver.Ptr(&physical), uintptr(h.FD), handleTypeFD); err != nil {
		return 0, nil, err
	}
	defer cuMemRelease.Status(physical) // the mapping holds it from here
	size := uintptr(h.Size)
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
