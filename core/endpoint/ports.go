package endpoint

import (
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/netif"
	"github.com/hetlink/hetlink/core/internal/process"
)

// Interface is a network interface that hetlink may use.
type Interface struct {
	Name    string
	PCIPath string // its device in sysfs; empty for a virtual one
	Speed   int    // in Mbit/s; 0 if unknown
	RDMA    bool   // it is a port of an RDMA NIC
}

// Interfaces returns those that the settings choose, or without any setting those most
// likely to reach other hosts. With rdma it returns the RDMA ports instead, if there are any.
func Interfaces(rdma bool) (interfaces []Interface, err error) {
	node, cfg, err := process.Start()
	if err != nil {
		return nil, err
	}
	if rdma && node.Fabric() != nil {
		for _, p := range node.Fabric().Ports() {
			interfaces = append(interfaces, Interface{p.Name, p.PCIPath, p.Speed, true})
		}
		return interfaces, nil
	}
	nics, err := netif.Preferred(cfg.Interfaces)
	for _, nic := range nics {
		path, speed := nic.Hardware()
		interfaces = append(interfaces, Interface{nic.Name, path, speed, false})
	}
	return interfaces, err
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

// DMABuf is a descriptor for a GPU's memory, and where in it a buffer starts.
type DMABuf = gpu.DMABuf

// Pin lets RDMA use a buffer in place. Until release, its parts may be posted on Messages even if it lies on a GPU, which
// needs GPUDirect. A receive is then done only once that GPU can see it. The caller may close the DMABuf, if it gives one, at once.
func (e *Endpoint) Pin(b Buffer, receives bool, shared *DMABuf) (release func(), err error) {
	return e.Messages().Register(lane.Buffer{Address: b.Address, Size: b.Size, Receives: receives, GPU: b.GPU, DMABuf: shared})
}
