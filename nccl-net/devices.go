package ncclnet

// #include "call.h"
import "C"

import (
	"regexp"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/core/endpoint"
)

// NCCL derives both its number of channels and its choice of protocol from a
// device's speed, in Mbit/s. Most speeds get two channels, which are too few
// above 40 Gbit/s. High ones make it use LL, which doubles the bytes, for
// messages far too large for it. The first two get four channels, because NCCL
// covers each with two rings of a lower rate.
const (
	topSpeed     = 39_000
	virtualSpeed = 4_000 // the nearest such to the 10,000 that NCCL's Socket assumes
	tunedSpeed   = 8_000 // eight channels, which suit only large collectives and so need the tuner
)

func reportedSpeed(nic endpoint.Interface) int {
	if nic.RDMA && nic.Speed > 0 { // which NCCL's model is made for
		return nic.Speed
	}
	if nic.PCIPath == "" || nic.Speed == 0 { // a virtual interface's figure means nothing
		return virtualSpeed
	}
	return min(nic.Speed, topSpeed)
}

// pointersOf offers a GPU's only after a probe. A copy by the driver could wait for ever behind NCCL's kernel.
// All ports get the same: NCCL applies one rank's answer about a port to every GPU of the host.
func pointersOf(nic endpoint.Interface) C.int {
	if !nic.RDMA {
		return hostPointer
	}
	switch works, dmaBuf := endpoint.GPUDirect(); {
	case dmaBuf:
		return hostPointer | gpuPointer | dmaBufPointer
	case works:
		return hostPointer | gpuPointer
	}
	return hostPointer
}

// device is an interface, or several that NCCL has merged.
type device struct {
	props          C.struct_hl_device
	interfaces     []string
	listens, dials int
	rdma           bool
}

type deviceList struct {
	list     []*device // the physical ones, then the virtual ones
	physical int
	pointers atomic.Int32 // the kinds that any of them takes
	// visible is how many NCCL has heard of since it last loaded the plugin.
	// It takes all that it finds then for physical, though we never unload.
	visible int
	users   int // communicators
}

var devices deviceList

func newDevice(interfaces []string, pciPath *C.char, speed C.int, members []C.int) *device {
	d := &device{interfaces: interfaces}
	d.props.name, d.props.pci_path, d.props.speed = C.CString(strings.Join(interfaces, "+")), pciPath, speed
	d.props.count = C.int(copy(d.props.members[:], members))
	return d
}

// start notes an init, and returns the physical devices' names.
func (l *deviceList) start(interfaces []endpoint.Interface, counted bool) string {
	if l.list == nil {
		for i, nic := range interfaces {
			var path *C.char
			if nic.PCIPath != "" {
				path = C.CString(nic.PCIPath)
			}
			d := newDevice([]string{nic.Name}, path, C.int(reportedSpeed(nic)), []C.int{C.int(i)})
			d.props.pointers, d.rdma = pointersOf(nic), nic.RDMA
			l.list = append(l.list, d)
			l.pointers.Or(int32(d.props.pointers))
		}
		l.physical = len(l.list)
	}
	if l.users == 0 {
		l.visible = l.physical
	}
	if counted {
		l.users++
	}
	var names []string
	for _, d := range l.list[:l.physical] {
		names = append(names, d.interfaces...)
	}
	return strings.Join(names, ", ")
}

// has reports whether any device takes a kind of pointer. It needs no lock.
func (l *deviceList) has(kind int32) bool { return l.pointers.Load()&kind != 0 }

func (d *device) describe(tuned bool, out *C.struct_hl_device) {
	if *out = d.props; tuned && out.speed == virtualSpeed {
		out.speed = tunedSpeed
	}
}

// nextInterface spreads a virtual device's listens, or its dials, over its members.
func (d *device) nextInterface(turn *int) string {
	name := d.interfaces[*turn%len(d.interfaces)]
	*turn++
	return name
}

var pciAddress = regexp.MustCompile(`/[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]$`)

// NCCL loses a virtual device from its topology unless its members are on PCI.
func (d *device) onPCI() bool { return pciAddress.MatchString(C.GoString(d.props.pci_path)) }

// mayMerge reports whether to offer virtual devices. NCCL would merge any two
// that are not on PCI, and before 2.26 it takes a refusal for a failure.
func (l *deviceList) mayMerge() bool {
	return len(slices.DeleteFunc(slices.Clone(l.list[:l.physical]), (*device).onPCI)) < 2
}

// merge returns the index of a new virtual device.
func (l *deviceList) merge(members []int32) (int, error) {
	var interfaces []string
	var indices []C.int
	var speed C.int
	pointers := ^C.int(0)
	for i, member := range members {
		if member < 0 || int(member) >= l.physical || slices.Contains(members[:i], member) {
			return 0, cabi.Invalid("devices %v cannot be merged: there are %d physical ones, and each may come once", members, l.physical)
		}
		d := l.list[member]
		if len(members) > 1 && !d.onPCI() {
			return 0, cabi.Invalid("device %s cannot be merged: it is not on PCI", d.interfaces[0])
		}
		interfaces, indices, speed = append(interfaces, d.interfaces...), append(indices, C.int(member)), speed+d.props.speed
		pointers &= d.props.pointers
	}
	first := l.list[members[0]]
	if !first.rdma {
		speed = min(speed, topSpeed)
	}
	merged := newDevice(interfaces, first.props.pci_path, speed, indices)
	merged.props.pointers = pointers
	l.list = slices.Replace(l.list, l.visible, min(l.visible+1, len(l.list)), merged)
	l.visible++
	return l.visible - 1, nil
}
