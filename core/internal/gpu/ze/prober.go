package ze

import (
	"cmp"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/driver"
	"github.com/hetlink/hetlink/core/internal/gpu/kernel"
)

type prober struct {
	copier
	function  uintptr
	arguments [2]uint64
	groups    [3]uint32
}

func (d *device) NewProber() (_ gpu.Prober, err error) {
	p := &prober{groups: [3]uint32{1, 1, 1}}
	if p.stream, err = d.newStream(d.computes); err == nil {
		p.function, err = d.newKernel(kernel.Main, kernel.ProbeName)
	}
	if err != nil {
		p.Close()
	}
	return p, err
}

func (p *prober) Start(address, patience uint64) (err error) {
	p.arguments = [2]uint64{address, patience}
	p.ended, err = p.event()
	if err = cmp.Or(err, zeSetArgument.Call(p.function, 0, 8, driver.Ptr(&p.arguments[0])), zeSetArgument.Call(p.function, 1, 8, driver.Ptr(&p.arguments[1]))); err != nil {
		return err
	}
	return zeLaunch.Call(p.list, p.function, driver.Ptr(&p.groups), p.ended, 0, 0)
}

func (p *prober) Close() {
	if p.function != 0 {
		zeKernelDestroy.Status(p.function)
	}
	p.stream.Close()
}
