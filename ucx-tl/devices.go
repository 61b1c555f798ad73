package ucxtl

// #include "call.h"
import "C"

import (
	"cmp"
	"slices"
	"unsafe"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/core/endpoint"
)

// What UCX is told, and chooses by. These are rounded from two cores, so that its own
// shared memory keeps the short messages, and RDMA all, unless the user says otherwise.
const (
	memoryLatency, memoryOverhead, memoryBandwidth    = 500e-9, 250e-9, 10e9
	networkLatency, networkOverhead, networkBandwidth = 5e-6, 3e-6, 2.4e9

	memoryAccess, networkAccess = 8e-6, 15e-6

	// A loopback beside real interfaces only starts connections to a local socket address.
	spareBandwidth = networkBandwidth / 100
)

const memory, loopback = "memory", "lo"

// listDevices has one for each network interface, since UCX finds the device for a socket address by that name.
func listDevices(all *[C.HL_UCT_DEVICES]C.struct_hl_uct_device) (status, error) {
	nics, err := endpoint.Interfaces(false)
	if err != nil {
		return 0, err
	}
	devices := all[:0]
	add := func(name string, d C.struct_hl_uct_device) {
		if len(devices) < len(all) {
			cabi.CopyString(unsafe.Pointer(&d.name), len(d.name), name)
			devices = append(devices, d)
		}
	}
	network := func(bandwidth float64) C.struct_hl_uct_device {
		return C.struct_hl_uct_device{kind: C.HL_DEVICE_NETWORK, latency: networkLatency, overhead: networkOverhead, access: networkAccess, bandwidth: C.double(bandwidth)}
	}
	add(memory, C.struct_hl_uct_device{kind: C.HL_DEVICE_MEMORY, latency: memoryLatency, overhead: memoryOverhead, access: memoryAccess, bandwidth: memoryBandwidth})
	for _, nic := range nics {
		add(nic.Name, network(min(cmp.Or(float64(nic.Speed)*1e6/8, networkBandwidth), networkBandwidth)))
	}
	if !slices.ContainsFunc(nics, func(nic endpoint.Interface) bool { return nic.Name == loopback }) {
		add(loopback, network(spareBandwidth))
	}
	return status(len(devices)), nil
}
