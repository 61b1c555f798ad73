package harness

import (
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

// InGuest reports whether the test runs under `make test-rdma`, on the real libibverbs and Soft-RoCE.
func InGuest() bool { return os.Getenv("HETLINK_TEST_GUEST") != "" }

// SimVerbs returns the simulated libibverbs, or skips the test. tests/sim/verbs/sim.h describes it.
func SimVerbs(t testing.TB) string {
	path := Sim("verbs/libibverbs.so.1")
	if _, err := os.Stat(path); err != nil {
		t.Skip("needs", path)
	}
	return path
}

// Sysfs is a tree like /sys, of one simulated machine.
type Sysfs struct {
	t    testing.TB
	Root string
}

// NewSysfs returns a machine without devices.
func NewSysfs(t testing.TB) Sysfs { return Sysfs{t, SocketDir(t)} }

// Write makes a file, and its folder.
func (s Sysfs) Write(text string, path ...string) {
	full := filepath.Join(s.Root, filepath.Join(path...))
	require.NoError(s.t, os.MkdirAll(filepath.Dir(full), 0o700))
	require.NoError(s.t, os.WriteFile(full, []byte(text+"\n"), 0o600))
}

func (s Sysfs) link(device string, path ...string) {
	full := filepath.Join(s.Root, filepath.Join(path...))
	require.NoError(s.t, os.MkdirAll(filepath.Dir(full), 0o700))
	require.NoError(s.t, os.Symlink(filepath.Join(s.Root, "devices", device), full))
}

// Device adds a PCI device at a path under devices/, and returns its folder.
func (s Sysfs) Device(path, vendor, class string, numa int) string {
	for file, text := range map[string]string{"vendor": vendor, "class": class, "numa_node": fmt.Sprint(numa)} {
		s.Write(text, "devices", path, file)
	}
	s.link(path, "bus/pci/devices", filepath.Base(path))
	return filepath.Join(s.Root, "devices", path)
}

// GPU adds one of NVIDIA's.
func (s Sysfs) GPU(path string, numa int) { s.Device(path, "0x10de", "0x030200", numa) }

// NIC is a simulated NIC.
type NIC struct {
	Sysfs
	Name string
}

// NIC adds one of 400 Gbit/s, on PCI unless the path is empty.
func (s Sysfs) NIC(name, address, path string) NIC {
	n := NIC{s, name}
	n.Set("address", address)
	n.Set("ports/1/rate", "400 Gb/sec (4X NDR)")
	if path != "" {
		s.Device(path, "0x15b3", "0x020700", 0)
		s.link(path, "class/infiniband", name, "device")
	}
	return n
}

func (n NIC) file(name string) string { return filepath.Join(n.Root, "class/infiniband", n.Name, name) }

// Set writes one of the NIC's files.
func (n NIC) Set(file, text string) { n.Write(text, "class/infiniband", n.Name, file) }

// Clear removes one.
func (n NIC) Clear(file string) { require.NoError(n.t, os.Remove(n.file(file))) }

// Counts are a NIC's, over all processes.
type Counts struct {
	Received uint64 // bytes, from others
	OnHost   uint64 // bytes that it has read or written in the host's memory
	Agreed   uint64 // queue pairs with options of its vendor's
	Relaxed  uint64 // regions with relaxed ordering
}

// Counts returns zeros until the NIC has been opened.
func (n NIC) Counts() (c Counts) {
	counts, _ := os.ReadFile(n.file("carried"))
	_, _ = binary.Decode(counts, binary.LittleEndian, &c)
	return c
}

// Carried returns the bytes that the NIC has received.
func (n NIC) Carried() uint64 { return n.Counts().Received }
