package preload

// #include "call.h"
import "C"

import (
	"cmp"
	"unsafe"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/cabi/calls"
)

// group is the calls that one thread has deferred until ncclGroupEnd.
type group struct {
	calls.Group
	inits []*initCall
}

var groups calls.Groups[group]

func (g *group) end() error {
	inits := g.inits
	g.inits = nil
	made := runInits(inits)
	return cmp.Or(begun(made), g.Run(), made) // an init that is in progress must hide no error
}

// collectiveConfig is ncclCollConfig_t. What it leaves out only tunes NCCL's kernels.
type collectiveConfig struct {
	size     uint64
	magic    uint32
	_        [60]byte
	launched uintptr // an event
}

// configure records the event before the launch, as NCCL does under older drivers.
func (c *communicator) configure(config *collectiveConfig, stream uintptr) error {
	switch {
	case config == nil:
	case config.magic != configMagic:
		return cabi.Invalid("the ncclCollConfig_t was not set up with NCCL_COLLCONFIG_INITIALIZER")
	case config.size >= uint64(unsafe.Sizeof(*config)) && config.launched != 0:
		return c.Member.Device.Record(config.launched, stream)
	}
	return nil
}

// submit takes a call that moves data.
func (c *communicator) submit(call *C.struct_hl_call) error {
	if err := c.configure((*collectiveConfig)(call.config), uintptr(call.stream)); err != nil {
		return err
	}
	if g := groups.Of(request(call)); g != nil {
		return c.Submit(request(call), &g.Group)
	}
	return c.Submit(request(call), nil)
}
