package endpoint

import (
	"cmp"
	"runtime"
	"sync"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/host"
	"github.com/hetlink/hetlink/core/internal/process"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/fault"
)

// Buffer is memory outside Go's heap, whose owner is known.
type Buffer struct {
	GPU           gpu.GPU // nil for the host
	Address, Size uint64
}

func (b Buffer) bytes() []byte { return gpu.BytesAt(b.Address, b.Size) }

func (b Buffer) vendor() wire.Vendor {
	if b.GPU == nil {
		return wire.Host
	}
	return b.GPU.Info().Vendor
}

// Locate asks the drivers whose a buffer is. It does so each time, because an address may have changed hands.
func Locate(address uintptr, size uint64) (b Buffer, err error) {
	if b = (Buffer{Address: uint64(address), Size: size}); size == 0 || address == 0 {
		return b, nil
	}
	if b.GPU, err = process.Owner(b.Address); b.GPU == nil {
		return b, err
	}
	if last, _ := process.Owner(b.Address + size - 1); last != b.GPU {
		info := b.GPU.Info()
		err = fault.Argument.Errorf("the buffer at %#x on %v GPU %d is shorter than %d bytes", address, info.Vendor, info.Ordinal, size)
	}
	return b, err
}

// Check is Locate for a buffer that may be nobody's.
func Check(address uintptr, size uint64, write bool) (b Buffer, err error) {
	switch {
	case size == 0:
		return b, nil
	case address == 0:
		return b, fault.Argument.Errorf("the buffer is NULL")
	case size > wire.MaxBytes:
		return b, fault.Argument.Errorf("a size of %d is too large: a buffer must be under 1 TiB", size)
	}
	if b, err = Locate(address, size); err == nil && b.GPU == nil && !host.Usable(b.Address, size, write) {
		err = fault.Argument.Errorf("the %d bytes at %#x are neither usable host memory nor a GPU's", size, address)
	}
	return b, err
}

// HasDriver reports whether the process has loaded any vendor's driver. That changes only when it loads a library.
func HasDriver() bool { return process.HasDriver() }

// IsManaged reports whether the CPU may touch an address, although it is a GPU's.
func IsManaged(address uintptr) bool { return process.IsManaged(uint64(address)) }

// idleSpaces has a channel of them for each GPU, so that threads copy side by side.
var idleSpaces sync.Map

// Copy copies between the host's memory and a GPU's or the host's, and waits. It is for short messages.
func Copy(dst, src uintptr, size uint64) error {
	node, err := process.Running()
	to, toErr := Check(dst, size, true)
	from, fromErr := Check(src, size, false)
	if err = cmp.Or(err, toErr, fromErr); err != nil {
		return err
	}
	g := cmp.Or(to.GPU, from.GPU)
	if g == nil {
		copy(to.bytes(), from.bytes())
		return nil
	}
	return withSpace(g, func(space *gpu.Workspace) error {
		return space.Copy(to.Address, from.Address, size, node.Timeout(), nil)
	})
}

func withSpace(g gpu.GPU, use func(*gpu.Workspace) error) error {
	known, found := idleSpaces.Load(g)
	if !found {
		known, _ = idleSpaces.LoadOrStore(g, make(chan *gpu.Workspace, 1024)) // more than there are threads
	}
	var space *gpu.Workspace
	select {
	case space = <-known.(chan *gpu.Workspace):
	default:
		space = &gpu.Workspace{GPU: g}
	}
	err := use(space)
	select {
	case known.(chan *gpu.Workspace) <- space:
	default:
	}
	return err
}

// Run is bytes that follow each other, at an offset.
type Run struct{ Offset, Size int64 }

// CopyRuns copies parts of a program's buffer to the same offsets in memory of the caller's or, with stores, back. They may lie anywhere.
func CopyRuns(buffer, own uintptr, runs []Run, stores bool) error {
	node, err := process.Running()
	if err != nil {
		return err
	}
	var g gpu.GPU
	var batch gpu.Batch
	flush := func(space *gpu.Workspace) error { return space.CopyAll(&batch, node.Timeout(), nil) }
	for _, r := range runs {
		b, err := Check(buffer+uintptr(r.Offset), uint64(r.Size), stores)
		if err == nil && g != nil && (b.GPU != g || len(batch.Size) == wire.MaxBatch) {
			err = withSpace(g, flush)
		}
		to, from := uint64(own)+uint64(r.Offset), b.Address
		if stores {
			to, from = from, to
		}
		switch g = b.GPU; {
		case err != nil:
			return err
		case g == nil:
			copy(gpu.BytesAt(to, b.Size), gpu.BytesAt(from, b.Size))
		default:
			batch.Add(to, from, b.Size)
		}
	}
	if g == nil {
		return nil
	}
	return withSpace(g, flush)
}

// Fetch copies the start of the buffer to bytes of Go's.
func (b Buffer) Fetch(to []byte) error {
	if b.GPU == nil {
		copy(to, b.bytes())
		return nil
	}
	defer runtime.KeepAlive(to)
	return Copy(uintptr(gpu.AddressOf(to)), uintptr(b.Address), uint64(len(to)))
}

// Store is the reverse of Fetch.
func (b Buffer) Store(from []byte) error {
	if b.GPU == nil {
		copy(b.bytes(), from)
		return nil
	}
	defer runtime.KeepAlive(from)
	return Copy(uintptr(b.Address), uintptr(gpu.AddressOf(from)), uint64(len(from)))
}
