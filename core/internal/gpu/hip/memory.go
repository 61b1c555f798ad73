package hip

import (
	"encoding/binary"
	"os"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/driver"
)

const (
	fineGrained      = 1
	signalMemory     = 2
	uncached         = 3 // from ROCm 6 on
	registerUncached = 1 << 31
	copyDefault      = 4
	// oldLazyPeerAccess is the only flag that early releases of ROCm 5 take for an import.
	oldLazyPeerAccess = 0
	// ownerOffset is where ROCm 6 keeps the exporter's process id in a handle.
	ownerOffset = 48
)

var (
	hipMallocWithFlags = library.Func("hipExtMallocWithFlags", "pli")
	hipMemcpyAsync     = library.Func("hipMemcpyAsync", "pplip")
)

// HIP has no call for a dma-buf before ROCm 7, but the runtime beneath it has from 5.6 on.
var (
	hsa       = driver.Library{Explain: func(int32) string { return "hsa_status_t" }}
	hsaExport = hsa.Optional("hsa_amd_portable_export_dmabuf", "plpp")
)

func (device) DMABuf(address, size uint64) (gpu.DMABuf, error) {
	_, _ = hsa.Ready(loaded.Handle()) // a handle also finds what its library depends on
	out := new(struct {
		fd     int32
		offset uint64
	})
	err := hsaExport.Call(uintptr(address), uintptr(size), driver.Ptr(&out.fd), driver.Ptr(&out.offset))
	return gpu.DMABuf{FD: int(out.fd), Offset: out.offset}, err
}

// IsLoaded reports whether the process has the vendor's library.
func IsLoaded() bool { return loaded.Handle() != nil }

// Find returns the GPU whose memory an address is, or nil.
func Find(address uint64) (gpu.GPU, error) {
	if ok, err := library.Ready(loaded.Handle()); !ok {
		return nil, err
	}
	s := driver.Borrow()
	defer s.Return()
	a := driver.As[pointerAttributes](s)
	if hipPointerInfo.Call(driver.Ptr(a), uintptr(address)) != nil || a.devicePointer == 0 || a.hostPointer != 0 {
		return nil, nil //nolint:nilerr // ROCm 5 answers for the host's memory with an error
	}
	return At(a.device)
}

// Alloc asks for uncached memory, or else fine-grained: a running kernel does
// not see another GPU's writes to the usual kind.
func (device) Alloc(size uint64) (address uint64, free func(), err error) {
	if !hipProperties6.Exists() || hipMallocWithFlags.Call(driver.Ptr(&address), uintptr(size), uncached) != nil {
		err = hipMallocWithFlags.Call(driver.Ptr(&address), uintptr(size), fineGrained)
	}
	return address, func() { _ = calls.Free.Call(uintptr(address)) }, err
}

// Register asks for uncached memory first, which ROCm has from version 7 on. Without it gfx950 does not see the host's writes.
func (device) Register(host, size uintptr) error {
	const flags = driver.RegisterPortable | driver.RegisterMapped
	if calls.HostRegister.Call(host, size, flags|registerUncached) == nil {
		return nil
	}
	return calls.HostRegister.Call(host, size, flags)
}

// NewWord asks for the only kind that HIP promises to wait for.
func (device) NewWord() (driver.Word, error) {
	var address uint64
	if err := hipMallocWithFlags.Call(driver.Ptr(&address), 8, signalMemory); err != nil {
		return driver.Word{}, err
	}
	return driver.Word{Host: address, Address: address, Free: func() { _ = calls.Free.Call(uintptr(address)) }}, nil
}

func (device) Copy(dst, src, size uint64, stream uintptr) error {
	return hipMemcpyAsync.Call(uintptr(dst), uintptr(src), uintptr(size), copyDefault, stream)
}

func (d device) CopyAll(b *gpu.Batch, stream uintptr) error {
	return b.Each(func(dst, src, size uint64) error { return d.Copy(dst, src, size, stream) })
}

func (device) Export(base uint64, h *gpu.Handle) (func(), error) { return calls.ExportIPC(base, h) }

// Import hides the exporter's process id if it equals ours, as it may in
// another PID namespace. HIP would refuse the handle as this process's own.
func (device) Import(h gpu.Handle) (uint64, func(), error) {
	if owner := h.Bytes[ownerOffset:][:4]; int(binary.LittleEndian.Uint32(owner)) == os.Getpid() {
		clear(owner)
	}
	address, unmap, err := calls.ImportIPC(h, driver.LazyPeerAccess)
	if err != nil && !hipProperties6.Exists() {
		return calls.ImportIPC(h, oldLazyPeerAccess)
	}
	return address, unmap, err
}
