package ze

import (
	"encoding/binary"
	"runtime"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/driver"
	"github.com/hetlink/hetlink/internal/fault"
	"github.com/hetlink/hetlink/internal/sys"
)

const (
	// poolOffset is where a handle says how far into its descriptor's memory the allocation starts.
	poolOffset = 8
	// ownerOffset is where a handle has the exporter's process id, or else zeros.
	ownerOffset = 16
)

func inspect(context uintptr, address uint64) (p allocationProperties, owner uintptr, err error) {
	s := driver.Borrow()
	defer s.Return()
	out := driver.As[struct {
		allocationProperties
		owner uintptr
	}](s)
	out.stype = typeAllocation
	err = zeAllocProperties.Call(context, uintptr(address), driver.Ptr(&out.allocationProperties), driver.Ptr(&out.owner))
	return out.allocationProperties, out.owner, err
}

func (d *device) Allocation(address uint64) (gpu.Allocation, error) {
	s := driver.Borrow()
	defer s.Return()
	a := driver.As[gpu.Allocation](s)
	p, _, err := inspect(d.context, address)
	if a.ID = p.id; err == nil {
		err = zeAddressRange.Call(d.context, uintptr(address), driver.Ptr(&a.Base), driver.Ptr(&a.Size))
	}
	return *a, err
}

func (d *device) Alloc(size uint64) (address uint64, free func(), err error) {
	descriptor := describe(typeDeviceMemory, uncached)
	defer runtime.KeepAlive(descriptor)
	err = zeAllocDevice.Call(d.context, driver.Ptr(descriptor), uintptr(size), pageSize, d.handle, driver.Ptr(&address))
	return address, func() { zeFree.Status(d.context, uintptr(address)) }, err
}

// Export relies on a handle starting with a descriptor, as Intel's do.
func (d *device) Export(a gpu.Allocation) (h gpu.Handle, done func(), err error) {
	if tiles := new(uint32); zeSubDevices.Status(d.handle, driver.Ptr(tiles), 0) == 0 && *tiles > 1 { // a handle would have only the first's part
		return h, nil, fault.Device.Errorf("the GPU's memory lies on %d tiles, and cannot be shared; with ZE_FLAT_DEVICE_HIERARCHY=FLAT each is a GPU", *tiles)
	}
	if err := zeIpcGet.Call(d.context, uintptr(a.Base), driver.Ptr(&h.Bytes)); err != nil {
		return h, nil, err
	}
	h.FD, h.Size = int(binary.LittleEndian.Uint32(h.Bytes[:])), a.Size
	// Without the call, the driver closes the descriptor when the memory is freed.
	return h, func() { _ = zeIpcPut.CallWith(&h.Bytes, d.context) }, nil
}

// DMABuf takes the descriptor of a handle, which is one.
func (d *device) DMABuf(address, _ uint64) (shared gpu.DMABuf, err error) {
	a, err := d.Allocation(address)
	if err != nil {
		return shared, err
	}
	h, done, err := d.Export(a)
	if err != nil {
		return shared, err
	}
	defer done()
	shared.Offset = binary.LittleEndian.Uint64(h.Bytes[poolOffset:]) + address - a.Base
	shared.FD, err = sys.DupOwned(h.FD)
	return shared, err
}

// Import puts our own descriptor in the handle. Intel's driver would otherwise
// fetch one by process id, which finds other memory in another PID namespace.
// Some releases refrain if the id is 0, and some if the number has changed.
func (d *device) Import(h gpu.Handle) (address uint64, unmap func(), err error) {
	if err := driver.Missing(zeIpcClose); err != nil {
		return 0, nil, err
	}
	clear(h.Bytes[ownerOffset:][:4])
	theirs := int(binary.LittleEndian.Uint32(h.Bytes[:]))
	for fd := theirs; fd == theirs; {
		if fd, err = sys.DupOwned(h.FD); err != nil {
			return 0, nil, err
		}
		defer sys.CloseOwned(fd)
		binary.LittleEndian.PutUint32(h.Bytes[:], uint32(fd))
	}
	err = zeIpcOpen.CallWith(&h.Bytes, d.context, d.handle, uncached, driver.Ptr(&address))
	return address, func() { zeIpcClose.Status(d.context, uintptr(address)) }, err
}
