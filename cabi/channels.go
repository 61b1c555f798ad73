package cabi

// #include "api.h"
import "C"

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/hetlink/hetlink/core"
)

var (
	listeners Handles[core.Listener]
	channels  Handles[core.Channel]
	requests  Handles[request]

	spareRequests Spares[request]

	errAborted   = fmt.Errorf("%w: the channel was aborted", core.ErrRemote)
	errNoAddress = Invalid("the pointer to the address is NULL")
)

// request is used again once its handle has ended, unless another thread still waits for it.
type request struct {
	core.Request
	waiters atomic.Int32
}

func listen(c *apiCall) error {
	return giving(c, &listeners, func() (*core.Listener, error) {
		if c.token == nil {
			return nil, errNoAddress
		}
		ls, err := core.Listen()
		if err == nil {
			*(*core.Address)(c.token) = ls.Address()
		}
		return ls, err
	})
}

func accept(c *apiCall, ls *core.Listener) error {
	ctx := limitTo(int(c.timeout))
	defer ctx.end()
	return giving(c, &channels, func() (*core.Channel, error) { return ls.Accept(ctx) })
}

func dial(c *apiCall) error {
	return giving(c, &channels, func() (*core.Channel, error) {
		if c.token == nil {
			return nil, errNoAddress
		}
		return core.Dial(context.Background(), *(*core.Address)(c.token))
	})
}

func posting(post func(*core.Channel, *core.Request, uintptr, uint64) error) func(*apiCall, *core.Channel) error {
	return func(c *apiCall, channel *core.Channel) error {
		return giving(c, &requests, func() (*request, error) {
			r := spareRequests.Get()
			err := post(channel, &r.Request, uintptr(c.buffer), uint64(c.size))
			if r.OnGPU() {
				UsesGPU()
			}
			return r, err
		})
	}
}

func wait(c *apiCall, r *request) error {
	ended := false
	r.waiters.Add(1)
	defer func() {
		if r.waiters.Add(-1) == 0 && ended {
			spareRequests.Put(r)
		}
	}()
	if requests.Get(uintptr(c.handle)) == nil { // since it was looked up, so r may be another's by now
		return c.notA("request")
	}
	ctx := limitTo(int(c.timeout))
	defer ctx.end()
	err := r.Wait(ctx)
	if errors.Is(err, errPending) {
		return err
	}
	if ended = requests.Remove(uintptr(c.handle)); c.out != nil {
		*c.out = C.uint64_t(r.Size())
	}
	return err
}
