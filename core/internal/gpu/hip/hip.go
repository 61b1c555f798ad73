// Package hip owns the declarations of AMD's HIP runtime, ROCm 5.2 to 7, and
// finds the GPU that a thread uses. It calls driver.
package hip

import (
	"crypto/sha256"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/driver"
	"github.com/hetlink/hetlink/core/internal/gpu/kernel"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/fault"
)

// Where gcnArchName lies in hipDeviceProp_t, before ROCm 6 and from then on.
const (
	archOffset5    = 396
	archOffset6    = 1160
	archSize       = 256
	propertiesRoom = 4096
)

// pointerAttributes is hipPointerAttribute_t. The values of its first field
// changed in ROCm 6, so nothing here reads it.
type pointerAttributes struct {
	_, device                  int32
	devicePointer, hostPointer uint64
	isManaged, _               int32
}

var (
	library driver.Library
	loaded  = driver.Watch{Names: sonames("libamdhip64")}
	calls   = driver.NewCalls(&library, wire.ROCm)
	devices driver.Cache[int32, gpu.GPU]

	hipGetErrorName   = library.Func("hipGetErrorName", "i")
	hipGetLastError   = library.Func("hipGetLastError", "")
	hipRuntimeVersion = library.Func("hipRuntimeGetVersion", "p")
	hipGetDeviceCount = library.Func("hipGetDeviceCount", "p")
	hipGetDevice      = library.Func("hipGetDevice", "p")
	hipSetDevice      = library.Func("hipSetDevice", "i")
	hipDeviceGetUUID  = library.Func("hipDeviceGetUuid", "pi")
	hipProperties5    = library.Func("hipGetDeviceProperties", "pi")
	hipProperties6    = library.Optional("hipGetDevicePropertiesR0600", "pi")
	hipStreamCreate   = library.Func("hipStreamCreateWithPriority", "pii")
	hipPointerInfo    = library.Func("hipPointerGetAttributes", "pp")
)

func init() {
	library.Explain = func(code int32) string { return hipGetErrorName.Text(uintptr(code)) }
	library.Forget = hipGetLastError // or the host would take our error for its own
	// HIP would run a write or a wait at once, and leave it out of the graph.
	calls.HostFunction = library.Optional("hipLaunchHostFunc", "ppp")
}

// sonames returns the names that a ROCm library may have, newest first.
func sonames(base string) []string {
	return []string{base + ".so.7", base + ".so.6", base + ".so.5", base + ".so"}
}

// Current returns this thread's GPU, or nil if the process has none. A program
// that uses HIP has loaded it by now, so this never loads it.
func Current() (gpu.GPU, error) {
	if ok, err := library.Ready(loaded.Handle()); !ok {
		return nil, err
	}
	var count, ordinal int32
	if hipGetDeviceCount.Call(driver.Ptr(&count)) != nil || count == 0 {
		return nil, nil //nolint:nilerr // HIP reports "no GPU" with several codes
	}
	if err := hipGetDevice.Call(driver.Ptr(&ordinal)); err != nil {
		return nil, err
	}
	return At(ordinal)
}

// Count loads the runtime, if there is one, and returns how many GPUs it sees.
func Count() (count int32, err error) {
	ok, err := library.Ready(driver.Load(append(slices.Clone(loaded.Names), "/opt/rocm/lib/libamdhip64.so")...))
	if !ok || hipGetDeviceCount.Call(driver.Ptr(&count)) != nil {
		return 0, err
	}
	return count, nil
}

// At returns a GPU, once Count, Current or Find has found one.
func At(ordinal int32) (gpu.GPU, error) { return devices.Get(ordinal, describe) }

func describe(ordinal int32) (gpu.GPU, error) {
	query, offset := hipProperties6, archOffset6
	if !query.Exists() {
		query, offset = hipProperties5, archOffset5
	}
	var properties [propertiesRoom]byte
	info := gpu.Info{Vendor: wire.ROCm, Ordinal: int(ordinal)}
	if err := query.Call(driver.Ptr(&properties), uintptr(ordinal)); err != nil {
		return nil, err
	}
	if err := hipDeviceGetUUID.Call(driver.Ptr(&info.UUID), uintptr(ordinal)); err != nil {
		return nil, err
	}
	// Many have no serial number, and all of those give the same.
	sum := sha256.Sum256(append(info.UUID[:], driver.NewDevice(calls, nil, info).BusAddress()...))
	info.UUID = [16]byte(sum[:])
	arch := unix.ByteSliceToString(properties[offset:][:archSize])
	info.FNUZ = strings.HasPrefix(arch, "gfx94")
	info.SeesPeers = info.FNUZ || strings.HasPrefix(arch, "gfx90a") || strings.HasPrefix(arch, "gfx95")
	return driver.NewDevice(calls, device{ordinal, arch}, info), nil
}

type device struct {
	ordinal int32
	arch    string
}

func (d device) Enter(s *driver.Scratch) (uintptr, error) {
	err := hipGetDevice.Call(driver.Ptr(s))
	previous := int32(s[0])
	if err == nil && previous != d.ordinal {
		err = hipSetDevice.Call(uintptr(d.ordinal))
	}
	return uintptr(previous), err
}

func (d device) Leave(_ *driver.Scratch, previous uintptr) {
	if int32(previous) != d.ordinal {
		hipSetDevice.Status(previous)
	}
}

func (d device) Locate(s *driver.Scratch, address uint64) uint64 {
	a := driver.As[pointerAttributes](s)
	if hipPointerInfo.Call(driver.Ptr(s), uintptr(address)) != nil {
		return 0
	}
	if onAnotherGPU := a.hostPointer == 0 && a.isManaged == 0 && a.device != d.ordinal; onAnotherGPU {
		return 0
	}
	return a.devicePointer
}

// NewPrivateStream takes the priority that programs leave alone. The streams of one priority share four
// hardware queues, in which a transfer that waits would hold up the library's beside it.
func (device) NewPrivateStream(stream *uintptr) error {
	const low = 1
	return hipStreamCreate.Call(driver.Ptr(stream), driver.StreamNonBlocking, low)
}

func (d device) Code(m kernel.Module) (string, error) {
	return Compile(m.Source(), d.arch, findCompiler)
}

// CanCapture needs executable graphs to keep their graph's user objects, or a live one would look gone.
func (device) CanCapture() error {
	const minor, major = 100_000, 10_000_000
	var version int32
	if err := hipRuntimeVersion.Call(driver.Ptr(&version)); err != nil || version >= 6*major+2*minor {
		return err
	}
	return fault.Unsupported.Errorf("that needs ROCm 6.2 or later, and this is %d.%d", version/major, version%major/minor)
}
