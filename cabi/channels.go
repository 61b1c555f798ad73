package cabi

// #include "api.h"
import "C"

import (
	"context"
	"errors"
	"fmt"

	"github.com/hetlink/hetlink/core"
)

var (
	listeners Handles[core.Listener]
	channels  Handles[core.Channel]
	requests  Handles[core.Request]

	errAborted   = fmt.Errorf("%w: the channel was aborted", core.ErrRemote)
	errNoAddress = badArgument("the pointer to the address is NULL")
)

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
	ctx, cancel := c.limit()
	defer cancel()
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
		return giving(c, &requests, func() (*core.Request, error) {
			r := new(core.Request)
			err := post(channel, r, uintptr(c.buffer), uint64(c.size))
			if r.OnGPU() {
				UsesGPU()
			}
			return r, err
		})
	}
}

func wait(c *apiCall, r *core.Request) error {
	ctx, cancel := c.limit()
	defer cancel()
	err := r.Wait(ctx)
	if errors.Is(err, errPending) {
		return err
	}
	if requests.Remove(uintptr(c.handle)); c.out != nil {
		*c.out = C.uint64_t(r.Size())
	}
	return err
}
