package ze

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/hetlink/hetlink/internal/topology"
)

// Watchdog goes by Linux's driver, which resets an engine that does not yield in time.
// Under i915 an administrator can take the time limits away. Under xe they are assumed to apply.
func (d *device) Watchdog() error {
	engines, _ := filepath.Glob(filepath.Join(d.folder(), "drm/card*/engine/[cr]cs*"))
	if len(engines) == 0 {
		return errors.New("its driver may reset it if a kernel waits for a late peer")
	}
	for _, engine := range engines {
		for _, limit := range []string{"preempt_timeout_ms", "heartbeat_interval_ms"} {
			if value := topology.Read(engine, limit); value != "0" {
				return fmt.Errorf("its driver resets it if a kernel waits for a late peer, since %s is %s and not 0", filepath.Join(engine, limit), value)
			}
		}
	}
	return d.requestLimit()
}

func (d *device) folder() string { return filepath.Join("/sys/bus/pci/devices", d.BusAddress()) }

// requestLimit says why even a list that only waits would be ended. Only root can read that limit, which is on by default.
func (d *device) requestLimit() error {
	file := filepath.Join(d.folder(), "driver/module/parameters/request_timeout_ms")
	if _, err := os.Stat(file); errors.Is(err, os.ErrNotExist) || topology.Read(file) == "0" {
		return nil
	}
	return fmt.Errorf("its driver ends work that waits for a late peer, since %s is not known to be 0", file)
}
