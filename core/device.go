package core

import (
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/cuda"
	"github.com/hetlink/hetlink/core/internal/gpu/hip"
	"github.com/hetlink/hetlink/core/internal/gpu/ze"
	"github.com/hetlink/hetlink/core/internal/process"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/core/vendorccl"
	"github.com/hetlink/hetlink/internal/fault"
)

// Device is where a rank's buffers live. The zero value is the host.
type Device struct{ gpu gpu.GPU }

// CurrentDevice returns the GPU that the calling thread uses, or the host if
// the process has none.
func CurrentDevice() (Device, error) {
	g, err := process.CurrentGPU()
	return Device{g}, err
}

// DeviceAt returns the GPU whose memory an address is, or else the host.
func DeviceAt(address uintptr) (Device, error) {
	g, err := process.Owner(uint64(address))
	return Device{g}, err
}

// UseLevelZero makes an Intel GPU the calling thread's current device, since
// Level Zero has no such notion; two zeros undo it. The context and the device
// must outlive hetlink's use of them.
func UseLevelZero(context, device uintptr) error { return ze.Choose(context, device) }

// LevelZero is for hetlink's own front ends. It is nil unless the device is Intel's.
func (d Device) LevelZero() vendorccl.LevelZero {
	g, _ := d.gpu.(gpu.LevelZero)
	return g
}

func (d Device) backend() gpu.Device { return process.OrHost(d.gpu) }

// Sibling returns the CUDA or ROCm GPU with this ordinal, of the same vendor. The host's is the host.
func (d Device) Sibling(ordinal int) (Device, error) {
	if d.gpu == nil {
		return d, nil
	}
	at := map[wire.Vendor]func(int32) (gpu.GPU, error){wire.CUDA: cuda.At, wire.ROCm: hip.At}[d.gpu.Info().Vendor]
	if at == nil {
		return Device{}, fault.Unsupported.Errorf("%s GPUs cannot be chosen by number", d.Vendor())
	}
	g, err := at(int32(ordinal))
	if err != nil {
		return Device{}, fault.Argument.Errorf("there is no %s GPU %d: %v", d.Vendor(), ordinal, err.Error())
	}
	return Device{g}, nil
}

// Vendor returns "cuda", "rocm", "xpu" or "host".
func (d Device) Vendor() string { return d.backend().Info().Vendor.String() }

// Ordinal returns the vendor's number for the GPU, or -1 for the host.
func (d Device) Ordinal() int { return d.backend().Info().Ordinal }

// FNUZ reports whether the device's own FP8 types are the FNUZ ones.
func (d Device) FNUZ() bool { return d.backend().Info().FNUZ }

// Use runs f with the device current on the calling thread.
func (d Device) Use(f func()) error { return d.backend().Use(f) }

// Record puts a CUDA or ROCm event on a stream.
func (d Device) Record(event, stream uintptr) error {
	recorder, ok := d.gpu.(interface {
		Record(event, stream uintptr) error
	})
	if !ok {
		return fault.Argument.Errorf("a rank on %s has no such events", d.Vendor())
	}
	return recorder.Record(event, stream)
}
