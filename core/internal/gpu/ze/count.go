package ze

import (
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/driver"
	"github.com/hetlink/hetlink/internal/fault"
)

const onlyGPUs = 1 // a flag of zeInit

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
	d, err := deviceOf(contexts[0], firstDriversGPUs()[ordinal])
	if err != nil {
		return nil, err
	}
	return d, nil
}
