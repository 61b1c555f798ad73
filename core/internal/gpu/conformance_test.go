package gpu_test

import (
	"slices"
	"testing"
	"time"

	"github.com/hetlink/hetlink/core/internal/gpu/conformance"
	"github.com/hetlink/hetlink/core/internal/gpu/hip"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// suite runs on other threads than the one that chose the device.
func suite(t *testing.T, b backend, except ...string) {
	tested := conformance.Backend{Device: b.Device, GPUs: b.gpus, Find: b.find, Patience: time.Minute, Brief: testing.Short()}
	if b.Info().Vendor == wire.ROCm {
		tested.LastError = hip.LastError
	}
	for _, test := range conformance.Tests(tested) {
		if !slices.Contains(except, test.Name) {
			t.Run(test.Name, func(t *testing.T) { test.Run(t, tested) })
		}
	}
}
