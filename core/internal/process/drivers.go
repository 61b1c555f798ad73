package process

import (
	"github.com/hetlink/hetlink/core/internal/fault"
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/cuda"
	"github.com/hetlink/hetlink/core/internal/gpu/hip"
	"github.com/hetlink/hetlink/core/internal/gpu/host"
	"github.com/hetlink/hetlink/core/internal/gpu/ze"
	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/transfer"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// CurrentGPU returns the one that the calling thread uses, or nil if the process has none.
func CurrentGPU() (gpu.GPU, error) {
	// A machine may have several vendors, so what the process already uses comes first.
	return firstOf(ze.Current, cuda.Current, hip.Current, cuda.Default)
}

// ChosenGPU is CurrentGPU, but loads no driver.
func ChosenGPU() gpu.GPU {
	g, _ := firstOf(ze.Current, cuda.Current, hip.Current) // whoever uses the GPU meets the error
	return g
}

func firstOf(finders ...func() (gpu.GPU, error)) (gpu.GPU, error) {
	for _, find := range finders {
		if g, err := find(); g != nil || err != nil {
			return g, err
		}
	}
	return nil, nil
}

// NearCaller prefers the RDMA ports of the calling thread's GPU.
func NearCaller(node *link.Node) *link.Node {
	if node.Fabric() == nil {
		return node
	}
	return node.Near(OrHost(ChosenGPU()))
}

// OrHost returns the host in place of a nil GPU.
func OrHost(g gpu.GPU) gpu.Device {
	if g == nil {
		return host.Device{}
	}
	return g
}

// HasDriver reports whether the process has loaded any vendor's driver.
func HasDriver() bool { return cuda.IsLoaded() || hip.IsLoaded() || ze.IsLoaded() }

// Owner asks the drivers that the process has loaded whose memory an address is. It returns nil for the host's.
func Owner(address uint64) (gpu.GPU, error) {
	for _, find := range []func(uint64) (gpu.GPU, error){cuda.Find, hip.Find, ze.Find} {
		if g, err := find(address); g != nil || err != nil {
			return g, err
		}
	}
	return nil, nil
}

// Classify asks the drivers each time, because an address may have changed hands.
func Classify(address, size uint64, write bool) (b transfer.Buffer, err error) {
	switch {
	case size == 0:
		return b, nil
	case address == 0:
		return b, fault.Argument.Errorf("the buffer is NULL")
	case size > wire.MaxBytes:
		return b, fault.Argument.Errorf("a size of %d is too large: a buffer must be under 1 TiB", size)
	}
	b = transfer.Buffer{Address: address, Size: size}
	if b.GPU, err = Owner(address); err != nil {
		return b, err
	}
	if b.GPU == nil {
		if !host.Usable(address, size, write) {
			err = fault.Argument.Errorf("the %d bytes at %#x are neither usable host memory nor a GPU's", size, address)
		}
	} else if last, _ := Owner(address + size - 1); last != b.GPU {
		info := b.GPU.Info()
		err = fault.Argument.Errorf("the buffer at %#x on %v GPU %d is shorter than %d bytes", address, info.Vendor, info.Ordinal, size)
	}
	return b, err
}
