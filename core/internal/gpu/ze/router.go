package ze

import (
	"cmp"
	"time"
	"unsafe"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/driver"
	"github.com/hetlink/hetlink/core/internal/gpu/kernel"
	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/internal/fifo"
)

type router struct {
	*stream  // for its events
	function uintptr
	routing  work.Routing
	groups   [3]uint32
	running  fifo.Queue[uintptr] // an event for each launch, since a kernel must outlive those
}

func (d *device) NewRouter() (_ gpu.Router, err error) {
	r := &router{stream: &stream{device: d}, groups: [3]uint32{1, 1, 1}}
	if r.function, err = d.newKernel(kernel.Experts, kernel.ExpertsName); err != nil {
		r.Close()
	}
	return r, err
}

func (r *router) Reaches(address, size uint64, _ bool) bool {
	return r.locate(address) != 0 && r.locate(address+size-1) != 0
}

func (r *router) Route(routing *work.Routing, list uintptr) error {
	if list == 0 {
		return errNoList
	}
	r.routing, r.groups[0] = *routing, routing.Blocks()
	if err := cmp.Or(r.reap(), zeBarrier.Call(list, 0, 0, 0), zeSetArgument.Call(r.function, 0, unsafe.Sizeof(r.routing), driver.Ptr(&r.routing))); err != nil {
		return err
	}
	if err := zeLaunch.Call(list, r.function, driver.Ptr(&r.groups), 0, 0, 0); err != nil {
		return err
	}
	ended, err := r.barrier(list, 0, 0)
	if err == nil {
		r.running.Push(ended)
	}
	return err
}

func (r *router) reap() error {
	for r.running.Len() > 0 {
		if ended, err := isSignalled(r.running.At(0)); !ended {
			return err
		}
		if err := r.recycle(r.running.Pop()); err != nil {
			return err
		}
	}
	return nil
}

func (r *router) Close() {
	for r.reap() == nil && r.running.Len() > 0 { // after an error nothing is running
		time.Sleep(time.Millisecond)
	}
	if r.function != 0 {
		zeKernelDestroy.Status(r.function)
	}
	r.stream.Close()
}
