package ncclnet

// #include "call.h"
import "C"

import (
	"context"
	"fmt"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/core/endpoint"
)

// An address is NCCL's handle, byte for byte.
var _ [C.HL_NET_HANDLE_SIZE]byte = endpoint.Handle{}

var listeners cabi.Handles[endpoint.Listener]

func (d *device) listen(c *call) error {
	ls, err := endpoint.Listen(endpoint.Options{Interface: d.nextInterface(&d.listens)})
	if err == nil {
		*(*endpoint.Handle)(c.handle), *(*uintptr)(c.out) = ls.Handle(), listeners.Add(ls)
	}
	return err
}

func useListener(c *call) error {
	switch ls := listeners.Get(uintptr(c.listener)); {
	case ls == nil && c.listener == 0 && c.verb == C.HL_NET_CLOSE_LISTENER:
	case ls == nil:
		return cabi.Invalid("%#x is not an open listener", c.listener)
	case c.verb == C.HL_NET_CLOSE_LISTENER:
		listeners.Remove(uintptr(c.listener))
		ls.Close()
	default:
		*(*uintptr)(c.out) = 0
		if end := ls.TryAccept(); end != nil {
			establish(c, end, false)
		}
	}
	return nil
}

// dial is a connect that NCCL is still calling again.
type dial struct {
	owner  uintptr // the context, if the version has them
	cancel context.CancelFunc
	end    *endpoint.Endpoint
	result chan error
}

// Keyed by the handle's bytes, since NCCL may move them between calls.
var dials = map[endpoint.Handle]*dial{}

func startDial(owner uintptr, to endpoint.Handle, options endpoint.Options) *dial {
	ctx, cancel := context.WithCancel(context.Background())
	d := &dial{owner, cancel, endpoint.New(), make(chan error, 1)}
	go func() {
		defer cancel()
		d.result <- cabi.Guard(func() error {
			address, err := to.Address()
			if err != nil {
				return err
			}
			return d.end.Dial(ctx, address, options)
		})
	}()
	return d
}

func (d *device) connect(c *call) error {
	to, class := *(*endpoint.Handle)(c.handle), int(c.traffic_class)
	if comm := communicators.Get(uintptr(c.context)); comm != nil {
		class = comm.trafficClass
	}
	if class < -1 || class > 255 {
		return cabi.Invalid("traffic class %d is not one of 0 to 255", class)
	}
	if dials[to] == nil {
		options := endpoint.Options{Interface: d.nextInterface(&d.dials), Plain: true, TrafficClass: uint8(max(class, 0))}
		dials[to] = startDial(uintptr(c.context), to, options)
	}
	select {
	case err := <-dials[to].result:
		defer delete(dials, to)
		if err != nil {
			return fmt.Errorf("cannot connect: %w", err)
		}
		establish(c, dials[to].end, true)
	default:
	}
	return nil
}

// abandonDials ends the connects of a communicator that was aborted half-way.
func abandonDials(owner uintptr) {
	for to, d := range dials {
		if d.owner == owner {
			delete(dials, to)
			d.cancel()
			go d.end.Abort(context.Canceled)
		}
	}
}
