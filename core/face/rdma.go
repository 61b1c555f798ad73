package face

import (
	"github.com/hetlink/hetlink/core/internal/fault"
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/process"
)

// RDMAPorts returns those that hetlink may use, if any.
func RDMAPorts() (ports []Interface, err error) {
	node, _, err := process.Start()
	if err != nil || node.Fabric() == nil {
		return nil, err
	}
	for _, p := range node.Fabric().Ports() {
		ports = append(ports, Interface{p.Name, p.PCIPath, p.Speed, true})
	}
	return ports, nil
}

// GPUDirect probes whether an RDMA port reaches the memory of the calling thread's GPU, and
// whether one does so through a dma-buf. What comes in on other ports is then copied by such a one.
func GPUDirect() (works, dmaBuf bool) {
	node, err := process.Running()
	if err != nil || node.Fabric() == nil {
		return false, false
	}
	g := process.ChosenGPU()
	if g == nil {
		return false, false
	}
	dmaBuf, err = node.Fabric().Prove(g)
	return err == nil, dmaBuf
}

// Region is memory that a HostChannel will use for a while.
type Region struct {
	Address  uintptr
	Size     uint64
	Receives bool // only then can the peer write to it
	OnGPU    bool // which needs GPUDirect
	// With HasDMABuf, the memory starts at Offset in DMABuf, which the caller may close at once.
	HasDMABuf bool
	DMABuf    int
	Offset    uint64
}

// Register lets RDMA use a region in place. Until release, its buffers may be posted even if it
// lies on a GPU. A receive is done only once that GPU can see it.
func (c *HostChannel) Register(r Region) (release func(), err error) {
	b := lane.Buffer{Address: uint64(r.Address), Size: r.Size, Receives: r.Receives}
	if r.OnGPU {
		if b.GPU, err = process.Owner(b.Address); err != nil {
			return nil, err
		}
		if b.GPU == nil {
			return nil, fault.Argument.Errorf("%#x is in no GPU's memory, so it can be registered only as host memory", r.Address)
		}
	}
	if r.OnGPU && r.HasDMABuf {
		b.DMABuf = &gpu.DMABuf{FD: r.DMABuf, Offset: r.Offset}
	}
	return c.c.Register(b)
}
