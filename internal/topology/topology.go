// Package topology owns what sysfs says about where devices lie on PCI. It calls nothing of hetlink's.
package topology

import (
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

// Place is where a device lies. The zero value is far from everything.
type Place struct {
	Path string   // its folder in sysfs; empty unless it is on PCI
	hops []string // its root complex, and then the bridges down to itself
	numa string
}

// Read returns the text of a file in sysfs, or nothing.
func Read(path ...string) string {
	text, _ := os.ReadFile(filepath.Join(path...))
	return strings.TrimSpace(string(text))
}

// Locate follows a link to a device's folder.
func Locate(link string) Place {
	path, _ := filepath.EvalSymlinks(link)
	_, below, _ := strings.Cut(path, "/devices/")
	_, hops, onPCI := strings.Cut("/"+below, "/pci")
	if !onPCI {
		return Place{}
	}
	return Place{path, strings.Split(hops, "/"), Read(path, "numa_node")}
}

// oneSwitch is the distance of two devices that each lie under a port of their own.
const oneSwitch = 4

// Distances beyond any number of hops under one switch.
const (
	sameRoot = 100 + iota
	sameNUMA
	far
)

// Distance grows with what lies between two devices: switches, a root complex, a CPU, or the link between CPUs.
func (p Place) Distance(other Place) int {
	shared := 0
	for shared < min(len(p.hops), len(other.hops)) && p.hops[shared] == other.hops[shared] {
		shared++
	}
	switch {
	case shared > 1:
		return len(p.hops) + len(other.hops) - 2*shared
	case p.Path == "" || other.Path == "" || p.numa != other.numa: // a virtual machine has all on one root
		return far
	case shared == 1:
		return sameRoot
	}
	return sameNUMA
}

// Relation names a Distance as nvidia-smi does: one switch, several, a root complex, a NUMA node, or none of those in common.
func (p Place) Relation(other Place) string {
	switch d := p.Distance(other); {
	case d <= oneSwitch:
		return "PIX"
	case d < sameRoot:
		return "PXB"
	default:
		return [...]string{"PHB", "NODE", "SYS"}[d-sameRoot]
	}
}

// IsWithin takes one of NCCL's levels, in which PHB is all under one CPU, and LOC is nothing.
func (p Place) IsWithin(level string, other Place) bool {
	d := p.Distance(other)
	return map[string]bool{"PIX": d <= oneSwitch, "PXB": d < sameRoot, "PHB": d < far, "SYS": true}[level]
}

// Switches returns the folders of the switch ports above a device.
func (p Place) Switches() (folders []string) {
	for path, depth := p.Path, len(p.hops)-1; depth > 2; depth-- { // not the root complex or its port
		path = filepath.Dir(path)
		folders = append(folders, path)
	}
	return folders
}

// GPU describes one, from sysfs or from hetlink-nvml. A size that is unknown is 0.
type GPU struct {
	Address string `json:"address"` // on PCI, as sysfs has it
	Vendor  string `json:"vendor"`
	Name    string `json:"name"`
	Driver  string `json:"driver,omitempty"`
	Memory  uint64 `json:"memory_bytes,omitempty"`
	BAR     uint64 `json:"bar_bytes,omitempty"`
}

// NIC is a port that a GPU may use.
type NIC struct {
	Place
	Speed int
}

// PortSpeed returns the rate of an RDMA device's port in Mbit/s, or 0 if it is unknown.
func PortSpeed(device string, port uint8) int {
	rate, _, _ := strings.Cut(Read(device, "ports", strconv.Itoa(int(port)), "rate"), " ")
	gigabits, _ := strconv.ParseFloat(rate, 64)
	return int(gigabits * 1000)
}

// Fastest returns the indices of the NICs with the highest speed, which leaves out those for management.
func Fastest(nics []NIC) []int { return best(nics, func(n NIC) int { return -n.Speed }) }

func best(nics []NIC, cost func(NIC) int) (indices []int) {
	for i, n := range nics {
		if len(indices) > 0 && cost(n) < cost(nics[indices[0]]) {
			indices = nil
		}
		if len(indices) == 0 || cost(n) == cost(nics[indices[0]]) {
			indices = append(indices, i)
		}
	}
	return indices
}

func nearest(gpu Place, nics []NIC) []int {
	fastest := nics[Fastest(nics)[0]].Speed
	return best(nics, func(n NIC) int {
		// A slow NIC wins only under the GPU's own switch.
		if d := gpu.Distance(n.Place); d < sameRoot || n.Speed == fastest {
			return d<<24 - n.Speed
		}
		return (far + 1) << 24
	})
}

// Nearest returns the indices of the NICs for the GPU at a PCI address. GPUs to
// which the same NICs are nearest divide them, as all do in a virtual machine.
func Nearest(sysfs, address string, nics []NIC) []int {
	devices := filepath.Join(sysfs, "bus/pci/devices")
	own := Locate(filepath.Join(devices, address))
	if own.Path == "" {
		return Fastest(nics)
	}
	tier, rank, rivals := nearest(own, nics), 0, 1
	entries, _ := os.ReadDir(devices) // sorted, so every process counts alike
	for _, entry := range entries {
		if other := filepath.Join(devices, entry.Name()); entry.Name() != address && GPUVendor(other) != "" && slices.Equal(tier, nearest(Locate(other), nics)) {
			if rivals++; entry.Name() < address {
				rank++
			}
		}
	}
	first := rank * len(tier) / rivals
	return tier[first:max((rank+1)*len(tier)/rivals, first+1)]
}

// GPUVendor names the maker of one of NVIDIA's, AMD's or Intel's display controllers and accelerators, and so not of a BMC's.
func GPUVendor(device string) string {
	if class := Read(device, "class"); !strings.HasPrefix(class, "0x03") && !strings.HasPrefix(class, "0x1200") {
		return ""
	}
	return map[string]string{"0x10de": "NVIDIA", "0x1002": "AMD", "0x8086": "Intel"}[Read(device, "vendor")]
}
