package core

import (
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/cuda"
	"github.com/hetlink/hetlink/core/internal/gpu/hip"
	"github.com/hetlink/hetlink/core/internal/gpu/host"
)

// Device is where a rank's buffers live. The zero value is the host.
type Device struct{ gpu gpu.Device }

// CurrentDevice returns the GPU that the calling thread uses, or the host if
// the process has none.
func CurrentDevice() (Device, error) {
	// A machine may have both vendors, so what the process already uses comes first.
	for _, find := range []func() (gpu.Device, error){cuda.Current, hip.Current, cuda.Default} {
		if d, err := find(); d != nil || err != nil {
			return Device{d}, err
		}
	}
	return Device{}, nil
}

func (d Device) backend() gpu.Device {
	if d.gpu == nil {
		return host.Device{}
	}
	return d.gpu
}

// Vendor returns "cuda", "rocm" or "host".
func (d Device) Vendor() string { return d.backend().Info().Vendor.String() }

// Ordinal returns the vendor's number for the GPU, or -1 for the host.
func (d Device) Ordinal() int { return d.backend().Info().Ordinal }

// FNUZ reports whether the device's own FP8 types are the FNUZ ones.
func (d Device) FNUZ() bool { return d.backend().Info().FNUZ }

// Use runs f with the device current on the calling thread.
func (d Device) Use(f func()) error { return d.backend().Use(f) }
