package gpu_test

import (
	"errors"
	"runtime"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/driver"
	"github.com/hetlink/hetlink/core/internal/gpu/driver/drivertest"
	"github.com/hetlink/hetlink/core/internal/gpu/host"
	"github.com/hetlink/hetlink/core/internal/gpu/kernel"
	"github.com/hetlink/hetlink/core/internal/gpu/work"
)

var (
	cl = driver.Library{Explain: func(int32) string { return "failed" }}

	clPlatforms = cl.Func("clGetPlatformIDs", "ipp")
	clDevices   = cl.Func("clGetDeviceIDs", "plipp")
	clContext   = cl.Func("clCreateContext", "pipppp")
	clQueue     = cl.Func("clCreateCommandQueueWithProperties", "pppp")
	clProgram   = cl.Func("clCreateProgramWithIL", "pplp")
	clBuild     = cl.Func("clBuildProgram", "pipppp")
	clKernel    = cl.Func("clCreateKernel", "ppp")
	clArgument  = cl.Func("clSetKernelArg", "pilp")
	clLaunch    = cl.Func("clEnqueueNDRangeKernel", "ppipppipp")
	clFlush     = cl.Func("clFlush", "p")
	clFinish    = cl.Func("clFinish", "p")
)

// clDevice runs the committed SPIR-V on a CPU, where a kernel may use any address.
type clDevice struct {
	host.Device
	queue             uintptr
	function, experts uintptr
}

func openCL(t *testing.T) gpu.Device {
	require.NoError(t, cl.Bind(driver.Load(drivertest.Dep(t, "pocl/lib/libOpenCL.so.1"))))
	const typeCPU = 2
	var platform, device uintptr
	require.NoError(t, clPlatforms.Call(1, driver.Ptr(&platform), 0))
	require.NoError(t, clDevices.Call(platform, typeCPU, 1, driver.Ptr(&device), 0))
	create := func(f *driver.Func, args ...uintptr) uintptr {
		var code int32
		object := f.Word(append(args, driver.Ptr(&code))...)
		require.NoError(t, f.Failure(code))
		return object
	}
	context := create(clContext, 0, 1, driver.Ptr(&device), 0, 0)
	load := func(m kernel.Module, name string) uintptr {
		code := m.SPIRV(kernel.Portable, true)
		program := create(clProgram, context, driver.Ptr(&code[0]), uintptr(len(code)))
		runtime.KeepAlive(code)
		require.NoError(t, clBuild.Call(program, 0, 0, 0, 0, 0))
		symbol, free := driver.CString(name)
		defer free()
		return create(clKernel, program, symbol)
	}
	return clDevice{queue: create(clQueue, context, device, 0), function: load(kernel.Main, kernel.Name), experts: load(kernel.Experts, kernel.ExpertsName)}
}

// clRouter has as many threads as a GPU.
type clRouter struct {
	gpu.Router
	clDevice
	routing      work.Routing
	global, size uintptr
}

func (d clDevice) NewRouter() (gpu.Router, error) {
	onHost, err := d.Device.NewRouter()
	return &clRouter{Router: onHost, clDevice: d, size: kernel.Threads}, err
}

func (r *clRouter) Route(routing *work.Routing, _ uintptr) error {
	defer runtime.KeepAlive(r)
	r.routing, r.global = *routing, r.size*uintptr(routing.Blocks())
	return errors.Join(
		clArgument.Call(r.experts, 0, unsafe.Sizeof(r.routing), driver.Ptr(&r.routing)),
		clLaunch.Call(r.queue, r.experts, 1, 0, driver.Ptr(&r.global), driver.Ptr(&r.size), 0, 0, 0))
}

type clRunner struct {
	clDevice
	kernel.Arguments
	state        gpu.Pinned
	global, size uintptr
}

func usable(address uint64) uint64 {
	if host.Usable(address, 1, false) {
		return address
	}
	return 0
}

func (d clDevice) Open(w gpu.Wiring) (_ gpu.Queue, err error) {
	q := &clRunner{clDevice: d, Arguments: kernel.NewArguments(w, d.Info(), usable), size: 16}
	q.state, err = gpu.NewPinned(d, int(q.StateSize))
	q.Wiring.State = q.state.Address
	return q, err
}

func (q *clRunner) Run(launch *work.Launch, _ gpu.Stream) error {
	defer runtime.KeepAlive(q)
	if err := q.Prepare(launch); err != nil {
		return err
	}
	q.global = q.size * uintptr(q.Blocks)
	return errors.Join(
		clArgument.Call(q.function, 0, unsafe.Sizeof(q.Launch), driver.Ptr(&q.Launch)),
		clArgument.Call(q.function, 1, unsafe.Sizeof(q.Wiring), driver.Ptr(&q.Wiring)),
		clLaunch.Call(q.queue, q.function, 1, 0, driver.Ptr(&q.global), driver.Ptr(&q.size), 0, 0, 0),
		clFlush.Call(q.queue))
}

func (*clRunner) Check(work.Transfer, gpu.Stream) (bool, error) { return false, nil }

func (*clRunner) Replayable() bool { return false }
func (q *clRunner) Idle() bool     { return clFinish.Call(q.queue) == nil }

func (q *clRunner) Close(unused func()) {
	q.Idle()
	q.state.Close()
	unused()
}
