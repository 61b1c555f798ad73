package driver

import (
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/kernel"
	"github.com/hetlink/hetlink/core/internal/gpu/work"
)

type router struct {
	*Device
	function uintptr
	routing  work.Routing
	params   [1]uintptr
	scratch  Scratch
}

// NewRouter implements gpu.Device.
func (d *Device) NewRouter() (gpu.Router, error) {
	r := &router{Device: d}
	r.params[0] = Ptr(&r.routing)
	return r, d.aside(func() (err error) { r.function, err = d.function(kernel.Experts, kernel.ExpertsName); return err })
}

func (r *router) Reaches(address, size uint64, _ bool) (reaches bool) {
	_ = r.with(&r.scratch, func() error { // or it reaches nothing
		reaches = r.vendor.Locate(&r.scratch, address) == address && r.vendor.Locate(&r.scratch, address+size-1) == address+size-1
		return nil
	})
	return reaches
}

func (r *router) Route(routing *work.Routing, stream uintptr) error {
	r.routing = *routing
	return r.with(&r.scratch, func() error {
		return r.calls.Launch.Call(r.function, uintptr(routing.Blocks()), 1, 1, kernel.Threads, 1, 1, 0, stream, Ptr(&r.params), 0)
	})
}

func (*router) Close() {}
