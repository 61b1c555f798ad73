package host

import (
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/kernel"
	"github.com/hetlink/hetlink/core/internal/gpu/work"
)

type router struct{}

// NewRouter implements gpu.Device.
func (Device) NewRouter() (gpu.Router, error) { return router{}, nil }

func (router) Reaches(address, size uint64, written bool) bool { return Usable(address, size, written) }

func (router) Route(r *work.Routing, _ uintptr) error {
	kernel.RouteOnCPU(r)
	return nil
}

func (router) Close() {}
