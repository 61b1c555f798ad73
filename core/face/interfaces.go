package face

import (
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

// Interfaces returns the interfaces that the settings choose, or without any
// setting those most likely to reach other hosts.
func Interfaces() (interfaces []Interface, err error) {
	_, cfg, err := process.Start()
	if err != nil {
		return nil, err
	}
	nics, err := netif.Preferred(cfg.Interfaces)
	for _, nic := range nics {
		path, speed := nic.Hardware()
		interfaces = append(interfaces, Interface{nic.Name, path, speed, false})
	}
	return interfaces, err
}
