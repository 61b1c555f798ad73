// Package cuda owns the declarations of NVIDIA's driver API, and finds the GPU
// that a thread uses. It calls driver.
package cuda

import (
	"runtime"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/driver"
	"github.com/hetlink/hetlink/core/internal/gpu/kernel"
	"github.com/hetlink/hetlink/core/internal/wire"
)

const soname = "libcuda.so.1"

const (
	errNoDevice            = 100
	errStubLibrary         = 34
	attributeDevicePointer = 3
)

var (
	library driver.Library
	loaded  = driver.Watch{Names: []string{soname}}
	calls   = driver.NewCalls(&library, wire.CUDA)

	cuInit            = library.Func("cuInit", "i")
	cuGetErrorName    = library.Func("cuGetErrorName", "ip")
	cuDeviceGet       = library.Func("cuDeviceGet", "pi")
	cuDeviceGetUUID   = library.Func("cuDeviceGetUuid_v2", "pi")
	cuDeviceAttribute = library.Func("cuDeviceGetAttribute", "pii")
	cuPrimaryRetain   = library.Func("cuDevicePrimaryCtxRetain", "pi")
	cuCtxGetCurrent   = library.Func("cuCtxGetCurrent", "p")
	cuCtxGetDevice    = library.Func("cuCtxGetDevice", "p")
	cuCtxGetID        = library.Optional("cuCtxGetId", "pp")
	cuCtxPush         = library.Func("cuCtxPushCurrent_v2", "p")
	cuCtxPop          = library.Func("cuCtxPopCurrent_v2", "p")
	cuPointerProperty = library.Func("cuPointerGetAttribute", "pil")
)

func init() {
	library.Explain = func(code int32) string {
		var name uintptr
		cuGetErrorName.Status(uintptr(code), driver.Ptr(&name))
		return driver.String(name)
	}
}

var (
	primaries driver.Cache[int32, context]
	devices   driver.Cache[[2]uint64, gpu.GPU] // by context and its id, which a reset changes
)

// Current returns the GPU whose context is current on this thread, or nil.
func Current() (gpu.GPU, error) {
	if ok, err := library.Ready(loaded.Handle()); !ok {
		return nil, err
	}
	var current uintptr
	if cuCtxGetCurrent.Status(driver.Ptr(&current)) != 0 || current == 0 {
		return nil, nil
	}
	return device(context(current))
}

// Default returns the GPU that CUDA uses for a thread that has chosen none, or
// nil if the process can see no GPU.
func Default() (gpu.GPU, error) {
	if ok, err := start(); !ok {
		return nil, err
	}
	return At(0)
}

func start() (hasGPUs bool, err error) {
	if ok, err := library.Ready(driver.Load(soname)); !ok {
		return false, err
	}
	code := cuInit.Status(0)
	if code == errNoDevice || code == errStubLibrary {
		return false, nil
	}
	return code == 0, cuInit.Failure(code)
}

// Count starts the driver, if there is one, and returns how many GPUs it sees.
func Count() (count int32, err error) {
	ok, err := start()
	for handle := new(int32); ok && cuDeviceGet.Status(driver.Ptr(handle), uintptr(count)) == 0; runtime.KeepAlive(handle) {
		count++
	}
	return count, err
}

// At returns a GPU in its primary context, which it retains for good.
func At(ordinal int32) (gpu.GPU, error) {
	ctx, err := primaries.Get(ordinal, retainPrimary)
	if err != nil {
		return nil, err
	}
	return device(ctx)
}

func retainPrimary(ordinal int32) (ctx context, err error) {
	var handle int32
	if err = cuDeviceGet.Call(driver.Ptr(&handle), uintptr(ordinal)); err == nil {
		err = cuPrimaryRetain.Call(driver.Ptr(&ctx), uintptr(handle))
	}
	return ctx, err
}

func device(ctx context) (gpu.GPU, error) {
	id := driver.Borrow()
	defer id.Return()
	if cuCtxGetID.Exists() {
		cuCtxGetID.Status(uintptr(ctx), driver.Ptr(id))
	}
	return devices.Get([2]uint64{uint64(ctx), id[0]}, func([2]uint64) (gpu.GPU, error) {
		var ordinal int32
		info := gpu.Info{Vendor: wire.CUDA, SeesPeers: true}
		if err := driver.NewDevice(calls, ctx, info).With(func() error {
			if err := cuCtxGetDevice.Call(driver.Ptr(&ordinal)); err != nil {
				return err
			}
			return cuDeviceGetUUID.Call(driver.Ptr(&info.UUID), uintptr(ordinal))
		}); err != nil {
			return nil, err
		}
		info.Ordinal, info.OrdersWrites = int(ordinal), ordersWrites(ordinal)
		return driver.NewDevice(calls, ctx, info), nil
	})
}

const (
	attributeMajor          = 75
	attributeHostPageTables = 100
	attributeWriteOrdering  = 118
	orderedForOwner         = 100
)

// ordersWrites asks for more than the driver's word. As in NCCL, the GPU must be Hopper or later, and must reach the
// host's flags by PCIe too, where a read cannot pass the NIC's writes. One that uses the host's page tables may not.
func ordersWrites(ordinal int32) bool {
	ask := func(attribute uintptr) int32 {
		value := new(int32)
		cuDeviceAttribute.Status(driver.Ptr(value), attribute, uintptr(ordinal)) // or it stays 0
		return *value
	}
	return ask(attributeWriteOrdering) >= orderedForOwner && ask(attributeMajor) >= 9 && ask(attributeHostPageTables) == 0
}

// context is a CUcontext.
type context uintptr

func (c context) Enter(*driver.Scratch) (uintptr, error) { return 0, cuCtxPush.Call(uintptr(c)) }

func (context) Leave(s *driver.Scratch, _ uintptr) { cuCtxPop.Status(driver.Ptr(s)) }

func (context) Locate(s *driver.Scratch, address uint64) uint64 {
	if cuPointerProperty.Status(driver.Ptr(s), attributeDevicePointer, uintptr(address)) != 0 {
		return 0
	}
	return s[0]
}

func (context) Code(m kernel.Module) (string, error) { return m.PTX(), nil }

func (context) CanCapture() error { return nil }

func (context) NewPrivateStream(stream *uintptr) error {
	return calls.StreamCreate.Call(driver.Ptr(stream), driver.StreamNonBlocking)
}
