package driver

import (
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/internal/sys"
)

// undo returns a function that gives a resource back. That fails only if the
// context is broken or gone, and the resource with it.
func (d *Device) undo(f *Func, resource uintptr) func() {
	return func() { _ = d.call(f, resource) }
}

// Allocation implements gpu.GPU.
func (d *Device) Allocation(address uint64) (gpu.Allocation, error) {
	s := Borrow()
	defer s.Return()
	base, size, id := &s[0], &s[1], &s[2]
	err := d.aside(func() error {
		if err := d.calls.AddressRange.Call(Ptr(base), Ptr(size), uintptr(address)); err != nil {
			return err
		}
		return d.calls.PointerAttribute.Call(Ptr(id), AttributeBufferID, uintptr(address)) // HIP writes 32 bits
	})
	return gpu.Allocation{ID: *id, Base: *base, Size: *size}, err
}

// Alloc implements gpu.GPU.
func (d *Device) Alloc(size uint64) (uint64, func(), error) {
	return d.acquire(func() (uint64, func(), error) { return d.vendor.Alloc(size) })
}

// acquire runs f, and later what undoes it, with the GPU current.
func (d *Device) acquire(f func() (uint64, func(), error)) (address uint64, release func(), err error) {
	var undo func()
	err = d.aside(func() (err error) { address, undo, err = f(); return err })
	return address, func() { _ = d.aside(func() error { undo(); return nil }) }, err
}

// Pin implements gpu.GPU.
func (d *Device) Pin(b []byte) (address uint64, unpin func(), err error) {
	host := uintptr(gpu.AddressOf(b))
	if err = d.aside(func() error { return d.vendor.Register(host, uintptr(len(b))) }); err != nil {
		return 0, nil, err
	}
	return d.mapped(host, d.undo(d.calls.HostUnregister, host))
}

// AllocHost implements gpu.GPU.
func (d *Device) AllocHost(size int) (b []byte, address uint64, free func(), err error) {
	var host uintptr
	if err = d.call(d.calls.HostAlloc, Ptr(&host), uintptr(size), RegisterPortable|RegisterMapped); err != nil {
		return nil, 0, nil, err
	}
	address, free, err = d.mapped(host, d.undo(d.calls.HostFree, host))
	return gpu.BytesAt(uint64(host), uint64(size)), address, free, err
}

func (d *Device) mapped(host uintptr, release func()) (address uint64, _ func(), err error) {
	if err = d.call(d.calls.HostDevicePointer, Ptr(&address), host, 0); err != nil {
		gpu.Release(release)
	}
	return address, release, err
}

// Export implements gpu.GPU.
func (d *Device) Export(a gpu.Allocation) (h gpu.Handle, done func(), err error) {
	h = gpu.Handle{FD: -1, Size: a.Size}
	err = d.aside(func() (err error) { done, err = d.vendor.Export(a.Base, &h); return err })
	return h, done, err
}

// Import implements gpu.GPU.
func (d *Device) Import(h gpu.Handle) (uint64, func(), error) {
	return d.acquire(func() (uint64, func(), error) { return d.vendor.Import(h) })
}

// DMABuf implements gpu.GPU.
func (d *Device) DMABuf(address, size uint64) (shared gpu.DMABuf, err error) {
	if err = d.aside(func() (err error) { shared, err = d.vendor.DMABuf(address, size); return err }); err == nil {
		unix.CloseOnExec(shared.FD)
		sys.Own(shared.FD)
	}
	return shared, err
}

// ExportIPC is Vendor.Export for a whole allocation, by a handle that needs no descriptor.
func (c *Calls) ExportIPC(base uint64, h *gpu.Handle) (func(), error) {
	return func() {}, c.IPCGet.Call(Ptr(&h.Bytes), uintptr(base))
}

// ImportIPC is Vendor.Import for such a handle.
func (c *Calls) ImportIPC(h gpu.Handle, flags uintptr) (address uint64, unmap func(), err error) {
	if err = Missing(c.IPCClose); err == nil {
		err = c.IPCOpen.CallWith(&h.Bytes, Ptr(&address), flags)
	}
	return address, func() { _ = c.IPCClose.Call(uintptr(address)) }, err // as for undo
}

type copier struct {
	*Device
	stream uintptr
}

// NewCopier implements gpu.GPU.
func (d *Device) NewCopier() (gpu.Copier, error) { return d.newCopier() }

func (d *Device) newCopier() (*copier, error) {
	c := &copier{Device: d}
	if err := d.call(d.calls.StreamCreate, Ptr(&c.stream), StreamNonBlocking); err != nil {
		return nil, fmt.Errorf("make a stream for copies: %w", err)
	}
	return c, nil
}

func (c *copier) Start(dst, src, size uint64) error {
	return c.aside(func() error { return c.vendor.Copy(dst, src, size, c.stream) })
}

func (c *copier) StartAll(b *gpu.Batch) error {
	return c.aside(func() error { return c.vendor.CopyAll(b, c.stream) })
}

func (c *copier) Done() (done bool, err error) {
	err = c.aside(func() error {
		code := c.calls.StreamQuery.Status(c.stream)
		if done = code != NotReady; done {
			return c.calls.StreamQuery.Failure(code)
		}
		return nil
	})
	return done, err
}

func (c *copier) Close() { c.undo(c.calls.StreamDestroy, c.stream)() }
