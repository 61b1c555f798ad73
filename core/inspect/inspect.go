// Package inspect is what the hetlink command needs of core's internals, which Go
// keeps from it. It is no part of the API, and changes without notice. Nothing here listens or writes.
package inspect

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/core/internal/lane/all"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/netif"
	"github.com/hetlink/hetlink/core/internal/sockdir"
	"github.com/hetlink/hetlink/internal/config"
)

// Settings are the process's.
type Settings struct{ cfg config.Config }

// Load reads them. The error names one that is not valid.
func Load() (Settings, error) {
	cfg, err := config.Load()
	return Settings{cfg}, err
}

// Unknown maps each variable that looks like a setting, and is none, to the nearest that is.
func Unknown() map[string]string { return config.Unknown() }

// Dir returns where Unix sockets live.
func (s Settings) Dir() string { return s.cfg.Dir }

// Allows reports whether a lane may be used.
func (s Settings) Allows(lane string) bool {
	return slices.Contains(s.cfg.Lanes, lane) && (lane != "rdma" || (!s.cfg.RDMA.Off && !s.cfg.Encrypt))
}

// CheckKey reads the key file, if there is one.
func (s Settings) CheckKey() error {
	_, err := s.cfg.Key()
	return err
}

// CheckDir says why Dir cannot be used.
func (s Settings) CheckDir() error {
	dir, err := filepath.Abs(s.cfg.Dir)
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
	return sockdir.Check(dir, s.cfg.PrivateDir)
}

// Interfaces names those most likely to carry TCP to other hosts.
func (s Settings) Interfaces() (names []string, err error) {
	nics, err := netif.Preferred(s.cfg.Interfaces)
	for _, nic := range nics {
		names = append(names, nic.Name)
	}
	return names, err
}

// RDMAPorts names those that would be used. A machine without RDMA has none, and no error.
func (s Settings) RDMAPorts() (names []string, err error) {
	ports, err := all.Ports(s.cfg)
	for _, p := range ports {
		names = append(names, p.Name)
	}
	return names, err
}

// Sent returns the payload bytes by lane. A communicator's are all in it once that is closed.
func Sent() map[string]uint64 {
	sent := map[string]uint64{}
	for _, t := range metrics.Lanes {
		sent[t.Lane] = t.Sent.Load()
	}
	return sent
}
