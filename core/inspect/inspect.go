// Package inspect is what the hetlink command needs of core's internals, which Go
// keeps from it. It is no part of the API, and changes without notice. Nothing here listens or writes.
package inspect

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/cuda"
	"github.com/hetlink/hetlink/core/internal/gpu/hip"
	"github.com/hetlink/hetlink/core/internal/gpu/ze"
	"github.com/hetlink/hetlink/core/internal/lane/all"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/netif"
	"github.com/hetlink/hetlink/core/internal/process"
	"github.com/hetlink/hetlink/core/internal/sockdir"
	"github.com/hetlink/hetlink/internal/config"
	"github.com/hetlink/hetlink/internal/report"
)

// CheckDir says why HETLINK_DIR cannot be used.
func CheckDir(cfg config.Config) error {
	dir, err := filepath.Abs(cfg.Dir)
	if err != nil {
		return err
	}
	existing := dir
	for errors.Is(unix.Access(existing, unix.F_OK), unix.ENOENT) {
		existing = filepath.Dir(existing)
	}
	if err := unix.Access(existing+"/", unix.W_OK|unix.X_OK); err != nil {
		return fmt.Errorf("no socket can be made in HETLINK_DIR=%s: %w", dir, err)
	}
	return sockdir.Check(dir, cfg.PrivateDir)
}

// Interfaces names those most likely to carry TCP to other hosts.
func Interfaces(cfg config.Config) (names []string, err error) {
	nics, err := netif.Preferred(cfg.Interfaces)
	for _, nic := range nics {
		names = append(names, nic.Name)
	}
	return names, err
}

// RDMAPorts names those that would be used. A machine without RDMA has none, and no error.
func RDMAPorts(cfg config.Config) (names []string, err error) {
	ports, err := all.Ports(cfg)
	for _, p := range ports {
		names = append(names, p.Name)
	}
	return names, err
}

// Lanes returns the bytes that each has carried. A communicator's are all in them once that is closed.
func Lanes() []report.Lane { return metrics.Report() }

// Peers returns those of the process's communicators.
func Peers() []report.Peer { return process.Peers() }

// GPU is one with its memory.
type GPU = gpu.GPU

// Granule is the size that an allocation must be a multiple of.
const Granule = gpu.Granule

// Driver is a vendor's. Count starts it, and At opens one of the GPUs that it has counted.
type Driver struct {
	Vendor string
	Count  func() (int32, error)
	At     func(ordinal int32) (GPU, error)

	find      func(address uint64) (GPU, error)
	lastError func() error
}

// Drivers has one for each vendor.
var Drivers = []Driver{
	{"NVIDIA", cuda.Count, cuda.At, cuda.Find, nil}, {"AMD", hip.Count, hip.At, hip.Find, hip.LastError}, {"Intel", ze.Count, ze.At, ze.Find, nil},
}

// DriverOf takes the Vendor of one of the Drivers.
func DriverOf(vendor string) Driver {
	return Drivers[slices.IndexFunc(Drivers, func(d Driver) bool { return d.Vendor == vendor })]
}

// PreferHIP has AMD's driver be this file and not the system's. It comes before any use of the Drivers.
func PreferHIP(path string) { hip.Prefer(path) }
