package cuda

import (
	"cmp"
	"runtime"

	"github.com/hetlink/hetlink/core/internal/gpu/driver"
	"github.com/hetlink/hetlink/internal/sys"
)

// Virtual memory, as under PyTorch's expandable segments.

const (
	allocationPinned = 1
	handleTypeFD     = 1
	locationDevice   = 1
	accessReadWrite  = 3
)

var (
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
