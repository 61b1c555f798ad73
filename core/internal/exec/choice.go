package exec

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/kernel"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/internal/config"
	"github.com/hetlink/hetlink/internal/logging"
)

// verdicts has a *verdict for each GPU and setting.
var verdicts sync.Map

type verdict struct {
	sync.Mutex
	known bool
	unfit error
}

var errOff = errors.New("HETLINK_KERNEL is off")

// ByCopies reports whether a device's launches must do without the kernel. A GPU is probed once.
func ByCopies(ctx context.Context, device gpu.Device, wish config.Switch, limit time.Duration) (bool, error) {
	g, isGPU := device.(gpu.GPU)
	if !isGPU {
		return false, nil
	}
	entry, _ := verdicts.LoadOrStore([2]any{g, wish}, new(verdict))
	v := entry.(*verdict)
	v.Lock()
	defer v.Unlock()
	if v.known {
		return v.unfit != nil, nil
	}
	unfit, err := judge(ctx, g, wish, limit)
	if err != nil {
		return false, err
	}
	v.known, v.unfit = true, unfit
	if info := g.Info(); unfit != nil && wish != config.Off {
		metrics.Fallbacks[metrics.NoKernel].Note(unfit)
		logging.Log.Warn("collectives on this GPU use the driver's copies and the CPU, which is slower", "vendor", info.Vendor.String(), "gpu", info.Ordinal, "cause", unfit)
	}
	return unfit != nil, nil
}

// Excuse returns why a GPU will do without the kernel, as far as that is known before a probe.
func Excuse(g gpu.GPU, wish config.Switch) error {
	switch wish {
	case config.Off:
		return errOff
	case config.Auto:
		return g.Watchdog()
	}
	return nil
}

func judge(ctx context.Context, g gpu.GPU, wish config.Switch, limit time.Duration) (unfit, err error) {
	if unfit = Excuse(g, wish); unfit != nil {
		return unfit, nil
	}
	return kernel.Probe(ctx, g, limit)
}
