package oneccl

// #include "call.h"
import "C"

import (
	"context"
	"math"
	"runtime"
	"sync"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/cabi/calls"
	inside "github.com/hetlink/hetlink/cabi/oneccl"
	"github.com/hetlink/hetlink/core"
)

// uniqueID is onecclUniqueId. It starts with what is the whole of an ncclUniqueId.
type uniqueID struct {
	core.ID
	_ [4096 - len(core.ID{})]byte
}

func newID(call *C.struct_hl_ccl_call) error {
	if call.out == nil {
		return calls.ErrNoResult
	}
	id, err := core.NewID()
	*(*uniqueID)(call.out) = uniqueID{ID: id}
	return err
}

// deviceOf asks on another thread, since the caller's may have a current GPU for other front ends.
func deviceOf(chosen C.struct_hl_ccl_device) (device core.Device, err error) {
	if chosen.handle == 0 {
		return device, nil
	}
	var asking sync.WaitGroup
	asking.Go(func() {
		defer cabi.Recover(&err)
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		if err = core.UseLevelZero(uintptr(chosen.context), uintptr(chosen.handle)); err == nil {
			device, err = cabi.CurrentDevice()
		}
		_ = core.UseLevelZero(0, 0) // cannot fail
	})
	asking.Wait()
	return device, err
}

func initRank(call *C.struct_hl_ccl_call) error {
	if call.count > math.MaxInt32 {
		return cabi.Invalid("%d ranks are too many", call.count)
	}
	device, err := deviceOf(call.device)
	if err != nil {
		return err
	}
	id, member := *(*core.ID)(call.id), core.Member{Rank: int(call.root), Size: int(call.count), Device: device, Library: inside.For(device), Streamless: true}
	return making(call, nil, member, int(call.device.index), func() (child core.Child, err error) {
		child.Rank, child.Size = member.Rank, member.Size
		child.Communicator, _, err = core.Join(context.Background(), id, member)
		return child, err
	})
}

func (c *communicator) split(call *C.struct_hl_ccl_call) error {
	color, key := int32(call.root), int32(call.key)
	return making(call, &c.Communicator, c.Member, c.device, func() (core.Child, error) { return c.Split(color, key, c.Member.Library) })
}

// making leaves the handle of what meet makes where the call wants it, now or when its group ends.
func making(call *C.struct_hl_ccl_call, parent *calls.Communicator, member core.Member, device int, meet func() (core.Child, error)) error {
	out := (*uintptr)(call.out)
	if out == nil {
		return calls.ErrNoResult
	}
	join := func() error {
		child, err := meet()
		if member.Rank, member.Size = child.Rank, child.Size; child.Communicator != nil {
			*out = communicators.Add(newCommunicator(child.Communicator, member, device))
		}
		return err
	}
	g := groups.Of(request(call))
	if g == nil {
		return join()
	}
	g.joins.Add(parent, join)
	return nil
}
