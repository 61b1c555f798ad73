package face

import (
	"cmp"
	"sync"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/process"
)

// OnGPU reports whether an address is in a GPU's memory.
func OnGPU(address uintptr) bool {
	g, _ := process.Owner(uint64(address)) // whoever uses the address meets the error
	return g != nil
}

// HasDriver reports whether the process has loaded any vendor's driver. That changes only when it loads a library.
func HasDriver() bool { return process.HasDriver() }

var copiers = struct {
	sync.Mutex
	of map[gpu.GPU]gpu.Copier
}{of: map[gpu.GPU]gpu.Copier{}}

// Copy copies between the host's memory and a GPU's or the host's, and waits. It is for short messages.
func Copy(dst, src uintptr, size uint64) error {
	node, err := process.Running()
	to, toErr := process.Classify(uint64(dst), size, true)
	from, fromErr := process.Classify(uint64(src), size, false)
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
	return gpu.Copy(copiers.of[g], to.Address, from.Address, size, node.Timeout(), nil)
}
