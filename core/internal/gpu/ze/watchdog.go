package ze

import (
	"errors"
	"fmt"
	"path/filepath"

	"github.com/hetlink/hetlink/internal/topology"
)

// Watchdog goes by Linux's driver, which resets an engine that does not yield in time.
// Under i915 an administrator can take the time limits away. Under xe they are assumed to apply.
func (d *device) Watchdog() error {
	folder := filepath.Join("/sys/bus/pci/devices", d.BusAddress())
	engines, _ := filepath.Glob(filepath.Join(folder, "drm/card*/engine/[cr]cs*"))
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
	return nil
}
