package exec

import (
	"fmt"
	"math/bits"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/mem"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// Scratch is the device's memory that calls use one after another. What has been outgrown stays, since a graph may refer to it.
type Scratch struct {
	address, size uint64
	frees         []func()
}

// Reserve returns so many bytes, which last until the next call.
func (s *Scratch) Reserve(device gpu.Device, size uint64) (address uint64, err error) {
	if size <= s.size {
		return s.address, nil
	}
	if s.size > 0 {
		size = wire.RoundUp(size, 1<<max(bits.Len64(size)-2, 0)) // so that it is seldom outgrown
	}
	var free func()
	if g, ok := device.(gpu.GPU); ok {
		address, free, err = g.Alloc(size)
	} else if segment, failed := mem.NewPrivate(int(size)); failed == nil {
		address, free = gpu.AddressOf(segment.Bytes), segment.Close
	} else {
		err = failed
	}
	if err != nil {
		return 0, fmt.Errorf("allocate %d bytes of scratch memory: %w", size, err)
	}
	s.address, s.size, s.frees = address, size, append(s.frees, free)
	return address, nil
}

// Free belongs inside gpu.Release.
func (s *Scratch) Free() {
	for _, free := range s.frees {
		free()
	}
}
