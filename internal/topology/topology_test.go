package topology

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

type machine struct {
	harness.Sysfs
	gpus []string
	nics []NIC
}

func (m *machine) gpu(path, address string, numa int) {
	m.GPU(path+"/"+address, numa)
	m.gpus = append(m.gpus, address)
}

func (m *machine) nic(path string, numa, gigabits int) {
	m.nics = append(m.nics, NIC{Locate(m.Device(path, "0x15b3", "0x020700", numa)), gigabits * 1000})
}

func (m *machine) choices() (all [][]int) {
	for _, gpu := range m.gpus {
		all = append(all, Nearest(m.Root, gpu, m.nics))
	}
	return all
}

// Two sockets, each with two switches, each with two GPUs and two NICs. The NICs are numbered against the GPUs.
func eightGPUs(t *testing.T, ownSwitch bool) *machine {
	m := &machine{Sysfs: harness.NewSysfs(t)}
	under := func(i int, device int) string {
		bus := 0x10 + i/2*0x30
		path := fmt.Sprintf("pci0000:%02x/0000:%02[1]x:01.0/0000:%02x:00.0", bus, bus+1)
		if ownSwitch {
			path += fmt.Sprintf("/0000:%02x:%02x.0/0000:%02x:00.0", bus+2, i%2, bus+3+i%2)
		}
		return fmt.Sprintf("%s/0000:%02x:%02x.0", path, bus+5, 2*(i%2)+device)
	}
	for i := range 8 {
		m.gpu(under(i, 0), fmt.Sprintf("0000:%02x:00.0", 0x20+i/2*0x30+i%2), i/4)
		m.nic(fmt.Sprintf("%s/0000:%02x:00.0", under(7-i, 1), 0x28+(7-i)/2*0x30+(7-i)%2), (7-i)/4, 400)
	}
	m.nic("pci0000:10/0000:10:02.0/0000:1f:00.0", 0, 25)
	m.Device("pci0000:10/0000:10:03.0/0000:1e:00.0", "0x1a03", "0x030000", 0) // the BMC's display
	return m
}

func TestEachGPUOfAServerTakesTheNICUnderItsSwitch(t *testing.T) {
	require.Equal(t, [][]int{{7}, {6}, {5}, {4}, {3}, {2}, {1}, {0}}, eightGPUs(t, true).choices())
}

func TestGPUsUnderOneSwitchDivideItsNICs(t *testing.T) {
	m := eightGPUs(t, false)
	require.Equal(t, [][]int{{6}, {7}, {4}, {5}, {2}, {3}, {0}, {1}}, m.choices())
	require.Equal(t, []int{0, 1, 2, 3, 4, 5, 6, 7}, Nearest(m.Root, "0000:ff:00.0", m.nics), "an unknown GPU takes all but the slow one")
}

// As under Hyper-V: every virtual function is alone in a PCI domain, and only NUMA nodes tell anything.
func TestGPUsOfAVirtualMachineDivideTheFunctionsOfTheirNode(t *testing.T) {
	m := &machine{Sysfs: harness.NewSysfs(t)}
	domain := func(n int) string { return fmt.Sprintf("LNXSYSTM:00/VMBUS:00/guid-%d/pci%04x:00", n, n) }
	m.nic(domain(0x50)+"/0050:00:02.0", 0, 40) // for the machine's own traffic
	for i := range 8 {
		m.gpu(domain(1+i), fmt.Sprintf("%04x:00:00.0", 1+i), 1-i/4)
	}
	for i := range 4 {
		m.nic(fmt.Sprintf("%s/%04x:00:00.0", domain(0x101+i), 0x101+i), i/2, 200)
	}
	require.Equal(t, [][]int{{3}, {3}, {4}, {4}, {1}, {1}, {2}, {2}}, m.choices())
}

// As under KVM: all on one bus, with no NUMA node.
func TestGPUsOnAFlatBusShareAllFunctionsEvenly(t *testing.T) {
	m := &machine{Sysfs: harness.NewSysfs(t)}
	for i := range 4 {
		m.nic(fmt.Sprintf("pci0000:00/0000:00:1%d.0", i), -1, 100)
	}
	m.gpu("pci0000:00", "0000:00:05.0", -1)
	require.Equal(t, [][]int{{0, 1, 2, 3}}, m.choices())
	m.gpu("pci0000:00", "0000:00:06.0", -1)
	require.Equal(t, [][]int{{0, 1}, {2, 3}}, m.choices())
}
