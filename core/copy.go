package core

import (
	"cmp"
	"errors"
	"sync"

	"github.com/hetlink/hetlink/core/internal/gpu"
)

// OnGPU reports whether an address is in a GPU's memory.
func OnGPU(address uintptr) bool {
	device, _ := DeviceAt(address) // whoever uses the address meets the error
	return device.gpu != nil
}

// DeviceAt returns the GPU whose memory an address is, or else the host.
func DeviceAt(address uintptr) (Device, error) {
	g, err := owner(uint64(address))
	if g == nil {
		return Device{}, err
	}
	return Device{g}, err
}

var copiers = struct {
	sync.Mutex
	of map[gpu.GPU]gpu.Copier
}{of: map[gpu.GPU]gpu.Copier{}}

// Copy copies between the host's memory and a GPU's or the host's, and waits. It is for short
// messages. After an ErrDevice it may still be running, and its buffers must be left alone.
func Copy(dst, src uintptr, size uint64) error {
	node, err := running()
	to, toErr := classify(uint64(dst), size, true)
	from, fromErr := classify(uint64(src), size, false)
	if err = cmp.Or(err, toErr, fromErr); err != nil {
		return err
	}
	g := cmp.Or(to.GPU, from.GPU)
	if g == nil {
		copy(gpu.BytesAt(to.Address, size), gpu.BytesAt(from.Address, size))
		return nil
	}
	copiers.Lock()
	defer copiers.Unlock()
	if copiers.of[g] == nil {
		copier, err := g.NewCopier()
		if err != nil {
			return err
		}
		copiers.of[g] = copier
	}
	if err = gpu.Copy(copiers.of[g], to.Address, from.Address, size, node.Timeout()); errors.Is(err, gpu.ErrEndless) {
		delete(copiers.of, g)
	}
	return err
}
