package driver

import (
	"runtime"
	"strings"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/kernel"
)

// Vendor is what differs between CUDA and HIP, for one GPU.
type Vendor interface {
	// Enter makes the GPU current on this thread, until Leave is given its result.
	Enter(scratch *Scratch) (previous uintptr, err error)
	Leave(scratch *Scratch, previous uintptr)
	// Locate returns the address at which the GPU sees a byte, or 0 if it cannot.
	Locate(scratch *Scratch, address uint64) uint64
	// Code returns a module in a form that ModuleLoad takes.
	Code(kernel.Module) (string, error)
	// CanCapture says why graphs would not work, although their calls exist.
	CanCapture() error
	// These need the GPU current.
	NewPrivateStream(stream *uintptr) error
	Register(host, size uintptr) error
	NewWord() (Word, error)

	// These do the work of their namesakes in gpu, with the GPU current.
	Alloc(size uint64) (address uint64, free func(), err error)
	Copy(dst, src, size uint64, stream uintptr) error
	CopyAll(b *gpu.Batch, stream uintptr) error
	Export(base uint64, h *gpu.Handle) (done func(), err error)
	Import(h gpu.Handle) (address uint64, unmap func(), err error)
	DMABuf(address, size uint64) (gpu.DMABuf, error)
}

// Scratch takes a call's results without an allocation.
type Scratch [8]uint64

var scratches = sync.Pool{New: func() any { return new(Scratch) }}

// Borrow returns a zeroed Scratch, for a call that any thread may make.
func Borrow() *Scratch { return scratches.Get().(*Scratch) }

// Return ends the loan, and keeps the Scratch alive until then.
func (s *Scratch) Return() {
	*s = Scratch{}
	scratches.Put(s)
}

// As lays a struct without pointers over a Scratch.
func As[T any](s *Scratch) *T {
	if p := (*T)(unsafe.Pointer(s)); unsafe.Sizeof(*p) <= unsafe.Sizeof(*s) {
		return p
	}
	panic("a Scratch is too small")
}

// Cache keeps what a driver has made, for good. A failure is not kept, so the next caller tries again.
type Cache[K comparable, V any] struct {
	mu   sync.Mutex
	made map[K]V
}

// Get returns the key's value, which it has create make if there is none.
func (c *Cache[K, V]) Get(key K, create func(K) (V, error)) (V, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if value, found := c.made[key]; found {
		return value, nil
	}
	if c.made == nil {
		c.made = map[K]V{}
	}
	value, err := create(key)
	if err == nil {
		c.made[key] = value
	}
	return value, err
}

// Device is a GPU. There is one for each context, so the kernel loads once.
type Device struct {
	calls  *Calls
	vendor Vendor
	info   gpu.Info
	module Cache[kernel.Module, uintptr]

	mu     sync.Mutex
	closed []*queue // but a graph still refers to them
}

// NewDevice returns a device.
func NewDevice(calls *Calls, vendor Vendor, info gpu.Info) *Device {
	return &Device{calls: calls, vendor: vendor, info: info}
}

// Info implements gpu.Device.
func (d *Device) Info() gpu.Info { return d.info }

// BusAddress implements gpu.GPU.
func (d *Device) BusAddress() string {
	text := new([32]byte)
	_ = d.calls.BusID.Call(Ptr(text), uintptr(len(text)-1), uintptr(d.info.Ordinal)) // or it stays empty
	return strings.ToLower(unix.ByteSliceToString(text[:]))
}

// Use implements gpu.Device.
func (d *Device) Use(f func()) error {
	return d.With(func() error { f(); return nil })
}

// Record puts a caller's event on a caller's stream.
func (d *Device) Record(event, stream uintptr) error {
	return d.With(func() error { return d.calls.EventRecord.Call(event, stream) })
}

// With is Use for a function that may fail.
func (d *Device) With(f func() error) error {
	scratch := Borrow()
	defer scratch.Return()
	return d.with(scratch, f)
}

func (d *Device) with(scratch *Scratch, f func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	previous, err := d.vendor.Enter(scratch)
	if err != nil {
		return err
	}
	defer d.vendor.Leave(scratch, previous)
	return f()
}

// aside is With, for calls that would otherwise spoil another thread's graph capture.
func (d *Device) aside(f func() error) error {
	mode := Borrow()
	defer mode.Return()
	return d.With(func() error {
		if exchange := d.calls.ExchangeCaptureMode; exchange.Exists() {
			mode[0] = CaptureModeRelaxed
			exchange.Status(Ptr(mode))
			defer func() { exchange.Status(Ptr(mode)) }()
		}
		return f()
	})
}

// call makes one call aside.
func (d *Device) call(f *Func, args ...uintptr) error {
	return d.aside(func() error { return f.Call(args...) })
}

// function needs the GPU current.
func (d *Device) function(m kernel.Module, name string) (function uintptr, err error) {
	module, err := d.module.Get(m, d.loadModule)
	if err != nil {
		return 0, err
	}
	symbol, free := CString(name)
	defer free()
	err = d.calls.ModuleFunction.Call(Ptr(&function), module, symbol)
	return function, err
}

func (d *Device) loadModule(m kernel.Module) (module uintptr, err error) {
	code, err := d.vendor.Code(m)
	if err == nil {
		image, _ := CString(code) // never freed: a driver may load from it lazily
		err = d.calls.ModuleLoad.Call(Ptr(&module), image)
	}
	return module, err
}
