package doctor

import (
	"encoding/binary"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/hetlink/hetlink/internal/topology"
)

var (
	acsRedirects = advice{"acs", Warning, "Traffic between GPUs and NICs under one switch goes round through the CPU, which slows GPUDirect and IPC or breaks them.",
		"On bare metal, turn ACS off in the BIOS, or as root run `setpci -s <port> ECAP_ACS+0x6.w=0000` for each port. A host of virtual machines needs ACS: turn ATS on in the NICs instead."}
	acsUnknown = advice{"acs", Note, "If ACS is on, GPUDirect and IPC are slower, or fail their probes and are not used.",
		"Run `sudo hetlink doctor`, or look for ReqRedir+ in `sudo lspci -vvv | grep ACSCtl`."}
	iommuTranslates = advice{"iommu", Warning, "Writes from one device to another may be slow or dropped. hetlink then finds that by its probes, and stages through host memory.",
		"Boot with iommu=pt."}
	virtualFunctions = advice{"sr-iov", Note, "A virtual function shares its port, and reaches a GPU directly only with ATS.",
		"If the rdma probe shows no GPUDirect, turn ATS on in the NIC's firmware or use the physical function."}
	smallBAR = advice{"bar", Warning, "A NIC or another GPU can reach only that much of its memory at once, so large buffers are staged through the host.",
		"Turn on Above 4G Decoding and Resizable BAR in the BIOS."}
)

// checkPCI looks for what stands between devices that write to each other.
func (r *Report) checkPCI() {
	var places []topology.Place
	for _, g := range r.GPUs {
		places = append(places, g.place)
	}
	for _, n := range r.NICs {
		if n.RDMA {
			places = append(places, n.place)
		}
	}
	hasPeers := len(r.GPUs) > 0 && len(places) > 1
	r.checkBARs(hasPeers)
	if places = slices.DeleteFunc(places, func(p topology.Place) bool { return p.Path == "" }); len(places) == 0 {
		r.ok("pci", "sysfs shows no GPU or RDMA NIC, so there is no ACS, IOMMU or SR-IOV state to read")
		return
	}
	r.checkACS(places, hasPeers)
	var translated, virtual []string
	for _, p := range places {
		if strings.HasPrefix(topology.Read(p.Path, "iommu_group/type"), "DMA") {
			translated = append(translated, filepath.Base(p.Path))
		}
		if linkName(p.Path, "physfn") != "" {
			virtual = append(virtual, filepath.Base(p.Path))
		}
	}
	r.judge(iommuTranslates, translated, hasPeers, "the IOMMU translates for", "no GPU or RDMA NIC has its addresses translated")
	r.judge(virtualFunctions, virtual, hasPeers, "these are virtual functions:", "no GPU or RDMA NIC is a virtual function of this machine's")
}

// judge gives the advice if any device calls for it, and has a peer for which that matters.
func (r *Report) judge(a advice, devices []string, hasPeers bool, found, otherwise string) {
	switch list := strings.Join(devices, ", "); {
	case len(devices) == 0:
		r.ok(a.topic, "%s", otherwise)
	case hasPeers:
		r.add(a, "%s %s", found, list)
	default:
		r.ok(a.topic, "%s %s, but no device here writes to a GPU", found, list)
	}
}

func (r *Report) checkBARs(hasPeers bool) {
	const legacy = 256 << 20
	var small []string
	for _, g := range r.GPUs {
		if g.BAR > 0 && g.BAR <= legacy && !strings.HasPrefix(g.Address, "0000:00:02.") { // where Intel's integrated ones are
			small = append(small, g.Address+" ("+humanize.IBytes(g.BAR)+")")
		}
	}
	if len(r.GPUs) > 0 {
		r.judge(smallBAR, small, hasPeers, "the BAR is small on", "no GPU is known to have a small BAR")
	}
}

func (r *Report) checkACS(places []topology.Place, hasPeers bool) {
	var ports, redirecting []string
	for _, p := range places {
		ports = append(ports, p.Switches()...)
	}
	slices.Sort(ports)
	unreadable := false
	for _, port := range slices.Compact(ports) {
		config, _ := os.ReadFile(filepath.Join(port, "config"))
		if unreadable = unreadable || len(config) < 256; redirects(config) { // all but root get 64 bytes
			redirecting = append(redirecting, filepath.Base(port))
		}
	}
	if unreadable && len(redirecting) == 0 {
		r.add(acsUnknown, "only root can read whether the PCIe switches have ACS on")
		return
	}
	r.judge(acsRedirects, redirecting, hasPeers, "ACS redirects at", "no switch port above a GPU or an RDMA NIC redirects")
}

// redirects walks PCIe's extended capabilities to ACS's control register.
func redirects(config []byte) bool {
	const first, acs, requestsOrCompletions = 0x100, 0xd, 1<<2 | 1<<3
	for at, steps := first, 0; at >= first && at+8 <= len(config) && steps < len(config)/8; steps++ {
		header := binary.LittleEndian.Uint32(config[at:])
		if header&0xffff == acs {
			return binary.LittleEndian.Uint16(config[at+6:])&requestsOrCompletions != 0
		}
		at = int(header>>20) &^ 3
	}
	return false
}
