package process

import (
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/cuda"
	"github.com/hetlink/hetlink/core/internal/gpu/hip"
	"github.com/hetlink/hetlink/core/internal/gpu/host"
	"github.com/hetlink/hetlink/core/internal/gpu/ze"
	"github.com/hetlink/hetlink/core/internal/link"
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

// IsManaged is about memory that has an Owner. The other vendors' managed memory counts as the host's.
func IsManaged(address uint64) bool { return cuda.IsManaged(address) }

// Owner asks the drivers that the process has loaded whose memory an address is. It returns nil for the host's.
func Owner(address uint64) (gpu.GPU, error) {
	for _, find := range []func(uint64) (gpu.GPU, error){cuda.Find, hip.Find, ze.Find} {
		if g, err := find(address); g != nil || err != nil {
			return g, err
		}
	}
	return nil, nil
}
