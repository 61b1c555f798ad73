package doctor

import (
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/tests/harness"
)

const (
	upstream = "pci0000:10/0000:10:01.0/0000:11:00.0"
	gpuPort  = upstream + "/0000:12:00.0"
	nicPort  = upstream + "/0000:12:01.0"
	nearGPU  = gpuPort + "/0000:13:00.0"
	nearNIC  = nicPort + "/0000:14:00.0"
	farGPU   = "pci0000:80/0000:80:01.0/0000:81:00.0"
)

// configSpace has error reporting first, and then ACS with this control register.
func configSpace(control uint16) string {
	config := make([]byte, 4096)
	binary.LittleEndian.PutUint32(config[0x100:], 0x148<<20|1<<16|0x1)
	binary.LittleEndian.PutUint32(config[0x148:], 1<<16|0xd)
	binary.LittleEndian.PutUint32(config[0x14c:], uint32(control)<<16|0x1f) // it is capable of all
	return string(config)
}

func resources(bar uint64) string {
	line := func(size uint64) string {
		return fmt.Sprintf("0x%016x 0x%016x 0x000000000014220c\n", uint64(1<<44), 1<<44+size-1)
	}
	const unused = "0x0000000000000000 0x0000000000000000 0x0000000000000000\n"
	return line(16<<20) + line(bar) + unused + unused + unused + unused + unused + line(1<<40)
}

// server is in good order: an NVIDIA GPU and a NIC under one switch, an AMD GPU on the other socket, and a BMC's display.
func server(t *testing.T) harness.Sysfs {
	s := harness.NewSysfs(t)
	s.GPU(nearGPU, 0)
	s.Device(farGPU, "0x1002", "0x120000", 1)
	s.Device("pci0000:10/0000:10:03.0/0000:1e:00.0", "0x1a03", "0x030000", 0)
	s.NIC("mlx5_0", "127.0.0.1", nearNIC)
	for path, text := range map[string]string{
		nearGPU + "/device": "0x2330", nearGPU + "/resource": resources(128 << 30), nearGPU + "/iommu_group/type": "identity",
		farGPU + "/product_name": "Instinct", farGPU + "/mem_info_vram_total": "68719476736",
		upstream + "/config": configSpace(0), gpuPort + "/config": configSpace(0x01), nicPort + "/config": configSpace(0),
	} {
		s.Write(text, "devices", path)
	}
	require.NoError(t, os.Symlink("../../drivers/amdgpu", filepath.Join(s.Root, "devices", farGPU, "driver")))
	return s
}

func read(s harness.Sysfs) *Report {
	r := new(Report)
	r.readDevices(s.Root)
	r.checkPCI()
	return r
}

// troubles lists the findings that are not OK.
func troubles(t *testing.T, r *Report) (all []string) {
	for _, f := range r.Findings {
		if f.Level != OK {
			require.Contains(t, r.Text(), f.Meaning+"\n"+fmt.Sprintf("%25s", "Fix: ")+f.Fix)
			require.NotContains(t, []string{f.Meaning, f.Fix}, "")
			all = append(all, f.Level+": "+f.Found)
		}
	}
	return all
}

func TestServerInGoodOrder(t *testing.T) {
	r := read(server(t))
	require.Empty(t, troubles(t, r))
	require.Contains(t, r.Text(), `
GPU           Name           Driver  Memory  BAR
0000:13:00.0  NVIDIA 0x2330  none    -       128 GiB
0000:81:00.0  Instinct       amdgpu  64 GiB  -

GPU to NIC    mlx5_0
0000:13:00.0  PIX*
0000:81:00.0  SYS*
`)
}

func TestEachFaultOfAServerIsFoundAlone(t *testing.T) {
	for want, spoil := range map[string][2]string{
		"warning: ACS redirects at 0000:12:01.0":                         {nicPort + "/config", configSpace(0x1d)},
		"note: only root can read whether the PCIe switches have ACS on": {gpuPort + "/config", configSpace(0x1d)[:64]},
		"warning: the IOMMU translates for 0000:13:00.0":                 {nearGPU + "/iommu_group/type", "DMA-FQ"},
		"warning: the BAR is small on 0000:13:00.0 (256 MiB)":            {nearGPU + "/resource", resources(256 << 20)},
	} {
		s := server(t)
		s.Write(spoil[1], "devices", spoil[0])
		require.Equal(t, []string{want}, troubles(t, read(s)))
	}
	s := server(t)
	require.NoError(t, os.Symlink("../0000:14:00.1", filepath.Join(s.Root, "devices", nearNIC, "physfn")))
	require.Equal(t, []string{"note: these are virtual functions: 0000:14:00.0"}, troubles(t, read(s)))
}

func TestLoneGPUNeedsNoPeerToPeer(t *testing.T) {
	s := harness.NewSysfs(t)
	require.Empty(t, troubles(t, read(s)))
	s.GPU(farGPU, 0)
	s.Write("DMA", "devices", farGPU, "iommu_group/type")
	s.Write(resources(256<<20), "devices", farGPU, "resource")
	require.Empty(t, troubles(t, read(s)))
}

func TestCapabilitiesThatLoopOrOverrunEnd(t *testing.T) {
	for _, next := range []uint32{0x100, 0xffc, 0x40} {
		config := []byte(configSpace(0x1d))
		binary.LittleEndian.PutUint32(config[0x100:], next<<20|1)
		require.False(t, redirects(config))
	}
}

func TestLimitsOfTheHost(t *testing.T) {
	proc := harness.NewSysfs(t)
	proc.Write("4096\t131072\t212992", "sys/net/ipv4/tcp_rmem")
	proc.Write("4096\t16384\t4194304", "sys/net/ipv4/tcp_wmem")
	r := new(Report)
	r.checkMemlock(8 << 20)
	r.NICs = []NIC{{RDMA: true}}
	r.checkMemlock(unix.RLIM_INFINITY)
	r.checkMemlock(64 << 10)
	r.checkSocketBuffers(proc.Root)
	require.Equal(t, []string{"warning: locked memory is limited to 64 KiB", "warning: net.ipv4.tcp_rmem allows only 208 KiB"}, troubles(t, r))
}

func TestPartsOfAnotherInstallationAreFound(t *testing.T) {
	s := harness.NewSysfs(t)
	s.Write("", "this/lib/libhetlink-preload.so")
	s.Write("", "other/lib/libhetlink.so")
	r := &Report{Tree: s.Root + "/this"}
	r.checkPaths(func(name string) string {
		return map[string]string{"LD_PRELOAD": "/gone/liba.so " + r.Tree + "/lib/libhetlink-preload.so", "LD_LIBRARY_PATH": "/gone:" + s.Root + "/other/lib"}[name]
	})
	require.Equal(t, []string{fmt.Sprintf("error: LD_LIBRARY_PATH has %s/other/lib, which is not of the hetlink in %s", s.Root, r.Tree)}, troubles(t, r))
}
