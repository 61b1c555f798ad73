// Package all knows every lane, so that nothing above it has to. docs/extending.md says how to add one.
package all

import (
	"errors"
	"fmt"
	"slices"

	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/lane/ipc"
	"github.com/hetlink/hetlink/core/internal/lane/rdma"
	"github.com/hetlink/hetlink/core/internal/lane/shm"
	"github.com/hetlink/hetlink/core/internal/lane/tcp"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/internal/config"
	"github.com/hetlink/hetlink/internal/logging"
)

// Open returns the lanes that the settings allow and the machine has, best first.
func Open(cfg config.Config) (lanes []lane.Lane, err error) {
	fabric, err := openRDMA(cfg)
	if fabric != nil {
		lanes = append(lanes, fabric)
	}
	if slices.Contains(cfg.Lanes, "ipc") {
		lanes = append(lanes, ipc.Lane{Timeout: cfg.Timeout})
	}
	if slices.Contains(cfg.Lanes, "shm") {
		lanes = append(lanes, &shm.Lane{Dir: cfg.Dir, Private: cfg.PrivateDir})
	}
	if slices.Contains(cfg.Lanes, "tcp") || fabric != nil {
		lanes = append(lanes, tcp.Lane{
			Interfaces: cfg.Interfaces, FirstPort: cfg.FirstPort, LastPort: cfg.LastPort, Advertise: cfg.Advertise, Encrypt: cfg.Encrypt,
		})
	}
	return lanes, err
}

// Ports lists those of the fabric, whatever the settings say of lanes. A machine without one has none, and no error.
func Ports(cfg config.Config) ([]lane.Port, error) {
	fabric, err := rdma.New(cfg.RDMA, cfg.Timeout)
	if errors.Is(err, rdma.ErrAbsent) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	defer fabric.Close()
	return fabric.Ports(), nil
}

// openRDMA returns nil if the lane is not to be had. That is an error only if TCP was not allowed in its place.
func openRDMA(cfg config.Config) (*rdma.Lane, error) {
	if !slices.Contains(cfg.Lanes, "rdma") {
		return nil, nil
	}
	var ln *rdma.Lane
	var err error
	switch {
	case cfg.Encrypt:
		err = errors.New("it cannot encrypt, and HETLINK_ENCRYPT is on")
	case cfg.RDMA.Off:
		err = errors.New("NCCL_IB_DISABLE is 1")
	default:
		ln, err = rdma.New(cfg.RDMA, cfg.Timeout)
	}
	log := logging.Log.Info
	switch {
	case err == nil:
		return ln, nil
	case !slices.Contains(cfg.Lanes, "tcp") && !slices.Contains(cfg.Lanes, "shm"):
		return nil, fmt.Errorf("lane rdma is the only one in HETLINK_LANES: %w", err)
	case errors.Is(err, rdma.ErrAbsent), cfg.RDMA.Off:
		log = logging.Log.Debug
	case !cfg.Encrypt:
		if metrics.Fallbacks[metrics.LaneUnavailable].Note(err); !errors.Is(err, rdma.ErrDown) { // many a server has an unused port
			log = logging.Log.Warn
		}
	}
	log("lane is unavailable; falling back", "lane", "rdma", "cause", err)
	return nil, nil
}
