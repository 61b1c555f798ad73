package doctor

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/hetlink/hetlink/cmd/hetlink/internal/child"
	"github.com/hetlink/hetlink/core/inspect"
	"github.com/hetlink/hetlink/internal/topology"
)

// CountCommand is the hidden subcommand that prints how many GPUs a vendor's driver sees.
const CountCommand = "count-gpus"

// GPU is one on PCI, or one that only NVML knows.
type GPU struct {
	topology.GPU
	// Paths has what lies between it and each NIC, and Nearest the RDMA NICs that it would use.
	Paths   map[string]string `json:"paths,omitempty"`
	Nearest []string          `json:"nearest,omitempty"`

	place topology.Place
}

// NIC is one on PCI, or any RDMA device.
type NIC struct {
	Name  string `json:"name"`
	RDMA  bool   `json:"rdma"`
	Speed int    `json:"mbit_per_second,omitempty"`

	place topology.Place
}

func names(folder string) []string {
	all, _ := fs.Glob(os.DirFS(folder), "*") // a machine may have none of a kind
	return all
}

func linkName(path ...string) string {
	target, _ := os.Readlink(filepath.Join(path...))
	return strings.TrimPrefix(filepath.Base(target), ".")
}

func (r *Report) readDevices(sysfs string) {
	var rdma []topology.NIC
	for _, class := range []string{"infiniband", "net"} {
		for _, name := range names(filepath.Join(sysfs, "class", class)) {
			folder := filepath.Join(sysfs, "class", class, name)
			n := NIC{Name: name, RDMA: class == "infiniband", place: topology.Locate(filepath.Join(folder, "device"))}
			if n.RDMA {
				n.Speed = topology.PortSpeed(folder, 1)
				rdma = append(rdma, topology.NIC{Place: n.place, Speed: n.Speed})
			} else if speed, _ := strconv.Atoi(topology.Read(folder, "speed")); speed > 0 {
				n.Speed = speed
			}
			// An RDMA NIC's own interface would only repeat its column.
			if n.RDMA || (n.place.Path != "" && !slices.ContainsFunc(rdma, func(o topology.NIC) bool { return o.Path == n.place.Path })) {
				r.NICs = append(r.NICs, n)
			}
		}
	}
	devices := filepath.Join(sysfs, "bus/pci/devices")
	for _, address := range names(devices) {
		folder := filepath.Join(devices, address)
		g := GPU{GPU: topology.GPU{Address: address, Vendor: topology.GPUVendor(folder)}, Paths: map[string]string{}}
		if g.Vendor == "" {
			continue
		}
		if g.Name = topology.Read(folder, "product_name"); g.Name == "" {
			g.Name = g.Vendor + " " + topology.Read(folder, "device")
		}
		g.place, g.Driver, g.BAR = topology.Locate(folder), linkName(folder, "driver"), largestBAR(folder)
		g.Memory, _ = strconv.ParseUint(topology.Read(folder, "mem_info_vram_total"), 10, 64)
		for _, n := range r.NICs {
			g.Paths[n.Name] = g.place.Relation(n.place)
		}
		if len(rdma) > 0 {
			for _, i := range topology.Nearest(sysfs, address, rdma) {
				g.Nearest = append(g.Nearest, r.NICs[i].Name)
			}
		}
		r.GPUs = append(r.GPUs, g)
	}
}

// largestBAR reads the first six resources. Those after them are the ROM's and the virtual functions'.
func largestBAR(device string) (largest uint64) {
	lines := strings.Split(topology.Read(device, "resource"), "\n")
	for _, line := range lines[:min(len(lines), 6)] {
		var first, last uint64
		if _, err := fmt.Sscanf(line, "0x%x 0x%x", &first, &last); err == nil && last > first {
			largest = max(largest, last-first+1)
		}
	}
	return largest
}

var (
	brokenDriver = advice{"gpus", Error, "A rank on these GPUs would fail as it joins.",
		"Make the driver's libraries match its kernel module, which after an upgrade takes a reboot. Then try the vendor's own tool, such as nvidia-smi."}
	brokenNVML = advice{"gpus", Warning, "NVIDIA's GPUs are described from sysfs alone. hetlink runs without NVML, but NCCL does not.", brokenDriver.fix}
	unseenGPUs = advice{"gpus", Warning, "A rank here would run on the host, or not start.",
		"Install the vendor's driver and runtime, give a container the devices, and check CUDA_VISIBLE_DEVICES, HIP_VISIBLE_DEVICES, ROCR_VISIBLE_DEVICES and ZE_AFFINITY_MASK."}
	noGPUs = advice{"gpus", Note, "Ranks here work on host memory. A PyTorch job then needs hetlink run --route torch, on every machine.", "Nothing, unless there should be one: then give the container or the virtual machine its GPUs."}
)

// askNVML also finds the GPUs of a sandbox whose sysfs has none.
func (r *Report) askNVML() {
	var all []topology.GPU
	if err := child.Ask(&all, []string{"LD_BIND_NOW="}, filepath.Join(r.Tree, "libexec/hetlink-nvml")); err != nil {
		r.add(brokenNVML, "NVML: %v", err)
	}
	for _, known := range all {
		if i := slices.IndexFunc(r.GPUs, func(g GPU) bool { return g.Address == known.Address }); i >= 0 {
			known.BAR = max(known.BAR, r.GPUs[i].BAR)
			r.GPUs[i].GPU = known
		} else {
			r.GPUs = append(r.GPUs, GPU{GPU: known})
		}
	}
}

// askDrivers returns how many GPUs a job could use, for each vendor that has any.
func (r *Report) askDrivers() (counts []int) {
	before := len(r.Findings)
	for _, driver := range inspect.Drivers {
		var count int
		err := child.Ask(&count, nil, child.Self, CountCommand, driver.Vendor)
		present := slices.ContainsFunc(r.GPUs, func(g GPU) bool { return g.Vendor == driver.Vendor })
		switch {
		case err != nil:
			r.add(brokenDriver, "%s's driver: %v", driver.Vendor, err)
		case count > 0:
			counts = append(counts, count)
			r.ok("gpus", "%s's driver sees %d", driver.Vendor, count)
		case present:
			r.add(unseenGPUs, "the machine has a GPU of %s's, but no driver offers it to this process", driver.Vendor)
		}
	}
	if len(r.Findings) == before {
		r.add(noGPUs, "no GPU of NVIDIA's, AMD's or Intel's")
	}
	return counts
}
