package driver

import (
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/kernel"
)

type prober struct {
	*copier
	function  uintptr
	arguments [2]uint64
	params    [2]uintptr
}

// NewProber implements gpu.GPU.
func (d *Device) NewProber() (gpu.Prober, error) {
	p := new(prober)
	err := d.aside(func() (err error) { p.function, err = d.function(kernel.Main, kernel.ProbeName); return err })
	if err == nil {
		p.copier, err = d.newCopier()
	}
	return p, err
}

func (p *prober) Start(address, patience uint64) error {
	p.arguments, p.params = [2]uint64{address, patience}, [2]uintptr{Ptr(&p.arguments[0]), Ptr(&p.arguments[1])}
	return p.call(p.calls.Launch, p.function, 1, 1, 1, kernel.Threads, 1, 1, 0, p.stream, Ptr(&p.params), 0)
}

// Watchdog implements gpu.GPU. NVIDIA's GPUs from Pascal on, and AMD's under ROCm, interrupt a kernel instead.
func (*Device) Watchdog() error { return nil }
