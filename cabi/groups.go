package cabi

// #include "api.h"
import "C"

import (
	"cmp"
	"context"
	"errors"
	"time"
	"unsafe"

	"github.com/hetlink/hetlink/cabi/nccl"
	"github.com/hetlink/hetlink/cabi/oneccl"
	"github.com/hetlink/hetlink/core"
	"github.com/hetlink/hetlink/internal/awake"
	"github.com/hetlink/hetlink/internal/fault"
)

var (
	groups Handles[core.Group]
	tasks  Handles[task]
)

// task is a request of a group's.
type task struct {
	*core.Task
	sender *C.int // of a receive from any rank
}

func (c *apiCall) limit() time.Duration { return time.Duration(c.timeout) * time.Millisecond }

// within returns a context that ends at the call's time-out.
func (c *apiCall) within(what string) (context.Context, context.CancelFunc) {
	if c.timeout < 0 {
		return context.WithCancel(context.Background())
	}
	return awake.WithTimeout(context.Background(), c.limit(), fault.Remote.Errorf("%s timed out after %v", what, c.limit()))
}

func meet(c *apiCall) error {
	return giving(c, &groups, func() (*core.Group, error) {
		if c.token == nil {
			return nil, errNoID
		}
		ctx, cancel := c.within("joining")
		defer cancel()
		return core.Meet(ctx, *(*core.ID)(c.token), int(c.rank), int(c.ranks))
	})
}

func useGPU(_ *apiCall, g *core.Group) error {
	device, err := CurrentDevice()
	if err != nil {
		return err
	}
	if device.Ordinal() < 0 {
		return fault.Usage.Errorf("the calling thread has no GPU")
	}
	return g.Use(device, cmp.Or(oneccl.For(device), nccl.Loaded().For(device)))
}

func start(c *apiCall, g *core.Group) error {
	if (c.token == nil && c.size > 0) || c.size > mostInArray {
		return Invalid("the array of calls is NULL, or has more than %d", mostInArray)
	}
	given, calls := unsafe.Slice((*C.hetlink_call)(c.token), c.size), make([]call, c.size)
	for i := range calls {
		var err error
		if calls[i], err = readCall(&given[i], c.stream, nil); err != nil {
			return err
		}
	}
	run := func(comm *core.Communicator) (err error) {
		defer Recover(&err)
		for i := 0; i < len(calls) && err == nil; i++ {
			err = calls[i].run(comm)
		}
		return err
	}
	if c.out == nil {
		_, err := g.Start(run, c.limit(), false)
		return err
	}
	return givingTask(c, nil, func() (*core.Task, error) { return g.Start(run, c.limit(), true) })
}

func givingTask(c *apiCall, sender *C.int, begin func() (*core.Task, error)) error {
	return giving(c, &tasks, func() (*task, error) {
		t, err := begin()
		if err == nil && t.OnGPU {
			UsesGPU()
		}
		return &task{t, sender}, err
	})
}

func sendTagged(c *apiCall, g *core.Group) error {
	return givingTask(c, nil, func() (*core.Task, error) {
		return g.Send(uintptr(c.buffer), uint64(c.size), int(c.rank), uint64(c.tag))
	})
}

func receiveTagged(c *apiCall, g *core.Group) error {
	if c.peer == nil {
		return Invalid("the pointer to the peer is NULL")
	}
	peer, sender := int(*c.peer), c.peer
	if peer != core.AnyRank {
		sender = nil
	}
	return givingTask(c, sender, func() (*core.Task, error) { return g.Receive(uintptr(c.buffer), uint64(c.size), peer, uint64(c.tag)) })
}

// waitForAny takes a request of a channel's or of a group's.
func waitForAny(c *apiCall) error {
	t := tasks.Get(uintptr(c.handle))
	if t == nil {
		return waitOnChannel(c)
	}
	ctx := limitTo(int(c.timeout))
	defer ctx.end()
	err := t.Wait(ctx)
	if errors.Is(err, errPending) {
		return err
	}
	if tasks.Remove(uintptr(c.handle)) && t.sender != nil && err == nil {
		*t.sender = C.int(t.Peer)
	}
	if c.out != nil {
		*c.out = C.uint64_t(t.Size)
	}
	return err
}

var waitOnChannel = on(&requests, "request", wait)

func abortGroup(c *apiCall, g *core.Group) error {
	g.Abort(fault.Remote.Errorf("%s", cmp.Or(C.GoString((*C.char)(c.token)), "the group was aborted")))
	return nil
}

func closeGroup(c *apiCall, g *core.Group) error {
	defer groups.Remove(uintptr(c.handle))
	ctx, cancel := c.within("closing")
	defer cancel()
	return g.Close(ctx)
}
