// Package ze owns the declarations of Level Zero, and Intel's GPUs behind them.
// It calls driver for the library, and gpu and kernel.
package ze

// static __thread int current;
// static int *hl_ze_current(void) { return &current; }
import "C"

import (
	"cmp"
	"fmt"
	"runtime"
	"slices"
	"sync"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/driver"
	"github.com/hetlink/hetlink/core/internal/gpu/kernel"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/fault"
)

var loaded = driver.Watch{Names: []string{"libze_loader.so.1"}}

var state struct {
	sync.Mutex
	devices  []*device
	contexts []uintptr // the program's
	own      []uintptr // one for each driver, while the program has named none
}

// device is a GPU in one context.
type device struct {
	context, handle  uintptr
	number           int // its place in state.devices, from 1
	info             gpu.Info
	doubles          bool
	alone            func() (uintptr, error) // returns a context that has no other GPU
	computes, copies uint32                  // queue groups
	modules          driver.Cache[kernel.Module, uintptr]
}

// Choose makes a GPU the calling thread's current one, which Level Zero itself
// has no notion of. Both handles must outlive hetlink's use of them.
func Choose(context, handle uintptr) error {
	if context == 0 && handle == 0 {
		*C.hl_ze_current() = 0
		return nil
	}
	d, err := adopt(context, handle)
	if err == nil {
		*C.hl_ze_current() = C.int(d.number)
	}
	return err
}

// adopt returns a GPU in one of the program's contexts, in which Find looks from then on.
func adopt(context, handle uintptr) (*device, error) {
	if context == 0 || handle == 0 {
		return nil, fault.Argument.Errorf("the Level Zero context or device is NULL")
	}
	if ok, err := library.Ready(loaded.Handle()); !ok {
		return nil, cmp.Or(err, fault.Usage.Errorf("this process has not loaded %s", loaded.Names[0]))
	}
	state.Lock()
	defer state.Unlock()
	if _, err := deviceOf(context, handle); err != nil {
		return nil, err
	}
	if !slices.Contains(state.contexts, context) {
		state.contexts = append(state.contexts, context)
	}
	return state.devices[numberOf(context, handle)-1], nil
}

// Current returns the GPU that this thread has chosen, or nil.
func Current() (gpu.GPU, error) {
	state.Lock()
	defer state.Unlock()
	if number := *C.hl_ze_current(); number > 0 {
		return state.devices[number-1], nil
	}
	return nil, nil
}

// IsLoaded reports whether the process has the vendor's library.
func IsLoaded() bool { return loaded.Handle() != nil }

// Find returns the GPU whose memory an address is, or nil.
func Find(address uint64) (gpu.GPU, error) {
	if ok, err := library.Ready(loaded.Handle()); !ok {
		return nil, err
	}
	state.Lock()
	defer state.Unlock()
	contexts := state.contexts
	if len(contexts) == 0 {
		contexts = ownContexts()
	}
	var context, owner uintptr
	for _, candidate := range contexts {
		p, handle, err := inspect(candidate, address)
		// Intel's driver answers in any context, so one that has this GPU is preferred.
		if err == nil && p.kind == memoryDevice && (context == 0 || numberOf(candidate, handle) > 0) {
			context, owner = candidate, handle
		}
	}
	if context == 0 {
		return nil, nil
	}
	return deviceOf(context, owner)
}

// Count starts Level Zero, if it is there, and returns how many GPUs it sees. It is for a program that brings no context.
func Count() (int32, error) {
	if ok, err := library.Ready(driver.Load(loaded.Names...)); !ok || zeInit.Status(onlyGPUs) != 0 {
		return 0, err
	}
	return int32(len(firstDriversGPUs())), nil
}

func firstDriversGPUs() []uintptr {
	if drivers := list(uintptr(0), zeDriverGet); len(drivers) > 0 {
		return list(uintptr(0), zeDeviceGet, drivers[0])
	}
	return nil
}

// At returns one of the GPUs that Count has found, in a context of hetlink's.
func At(ordinal int32) (gpu.GPU, error) {
	state.Lock()
	defer state.Unlock()
	contexts := ownContexts()
	if len(contexts) == 0 {
		return nil, fault.Device.Errorf("Level Zero gives no context")
	}
	return deviceOf(contexts[0], firstDriversGPUs()[ordinal])
}

// ownContexts has none until the program has initialised Level Zero.
func ownContexts() []uintptr {
	if len(state.own) == 0 {
		for _, handle := range list(uintptr(0), zeDriverGet) {
			var context uintptr
			descriptor := describe(typeContext)
			if zeContextCreate.Status(handle, driver.Ptr(descriptor), driver.Ptr(&context)) == 0 {
				state.own = append(state.own, context)
			}
			runtime.KeepAlive(descriptor)
		}
	}
	return state.own
}

// list calls a function that gives a count and then fills an array. It returns
// nothing if that fails.
func list[T any](blank T, f *driver.Func, of ...uintptr) []T {
	var count uint32
	if f.Status(append(of, driver.Ptr(&count), 0)...) != 0 || count == 0 {
		return nil
	}
	all := slices.Repeat([]T{blank}, int(count))
	if f.Status(append(of, driver.Ptr(&count), driver.Ptr(&all[0]))...) != 0 {
		return nil
	}
	return all[:count]
}

// numberOf returns a device's number, or 0 if it is not known yet.
func numberOf(context, handle uintptr) int {
	return 1 + slices.IndexFunc(state.devices, func(d *device) bool { return d.context == context && d.handle == handle })
}

func deviceOf(context, handle uintptr) (gpu.GPU, error) {
	if number := numberOf(context, handle); number > 0 {
		return state.devices[number-1], nil
	}
	properties := deviceProperties{head: head{stype: typeDeviceProperties}}
	module := moduleProperties{head: head{stype: typeModuleProperties}}
	if err := cmp.Or(zeDeviceProperties.Call(handle, driver.Ptr(&properties)), zeModuleProperties.Call(handle, driver.Ptr(&module))); err != nil {
		return nil, err
	}
	groups := list(queueGroup{head: head{stype: typeQueueGroupProperties}}, zeQueueGroups, handle)
	computes := slices.IndexFunc(groups, func(g queueGroup) bool { return g.flags&groupComputes != 0 })
	if properties.kind != deviceTypeGPU || computes < 0 {
		return nil, fault.Unsupported.Errorf("the Level Zero device is not a GPU that runs kernels")
	}
	// An engine that only copies is never behind a kernel that waits.
	copies := slices.IndexFunc(groups, func(g queueGroup) bool { return g.flags&(groupComputes|groupCopies) == groupCopies })
	if copies < 0 {
		copies = computes
	}
	d := &device{
		context: context, handle: handle, number: len(state.devices) + 1, info: gpu.Info{Vendor: wire.XPU, UUID: properties.uuid, SeesPeers: true, OwnHostMemory: true},
		doubles: module.flags&hasDoubles != 0, computes: uint32(computes), copies: uint32(copies),
	}
	d.place()
	state.devices = append(state.devices, d)
	return d, nil
}

// place finds the device's driver. A sub-device is in no list, and counts as the first GPU.
func (d *device) place() {
	var owner uintptr
	for i, handle := range list(uintptr(0), zeDriverGet) {
		if ordinal := slices.Index(list(uintptr(0), zeDeviceGet, handle), d.handle); ordinal >= 0 || i == 0 {
			d.info.Ordinal, owner = max(ordinal, 0), handle
		}
	}
	d.alone = sync.OnceValues(func() (context uintptr, err error) {
		descriptor := describe(typeContext)
		defer runtime.KeepAlive(descriptor)
		err = zeContextCreateFor.Call(owner, driver.Ptr(descriptor), 1, driver.Ptr(&d.handle), driver.Ptr(&context))
		return context, err
	})
}

func (d *device) Info() gpu.Info { return d.info }

func (d *device) BusAddress() string {
	p := &pciProperties{head: head{stype: typePCIProperties}}
	if zePCIProperties.Call(d.handle, driver.Ptr(p)) != nil {
		return ""
	}
	return fmt.Sprintf("%04x:%02x:%02x.%x", p.domain, p.bus, p.slot, p.function)
}

func (d *device) Use(f func()) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	current := C.hl_ze_current()
	defer func(previous C.int) { *current = previous }(*current)
	*current = C.int(d.number)
	f()
	return nil
}
