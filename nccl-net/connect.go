package ncclnet

// #include "call.h"
import "C"

import (
	"context"
	"fmt"
	"sync"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/core/endpoint"
)

// An address is NCCL's handle, byte for byte.
var _ [C.HL_NET_HANDLE_SIZE]byte = endpoint.Handle{}

var listeners cabi.Handles[endpoint.Listener]

func listen(c *call) error {
	name, err := devices.nextInterface(int(c.device), false)
	if err != nil {
		return err
	}
	ls, err := endpoint.Listen(endpoint.Options{Interface: name})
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
	done   chan struct{}
	end    *endpoint.Endpoint
	err    error
}

// Keyed by the handle's bytes, since NCCL may move them between calls.
var dials = struct {
	sync.Mutex
	pending map[endpoint.Handle]*dial
}{pending: map[endpoint.Handle]*dial{}}

func connect(c *call) error {
	*(*uintptr)(c.out) = 0
	to, class := *(*endpoint.Handle)(c.handle), int(c.traffic_class)
	if comm := communicators.Get(uintptr(c.context)); comm != nil {
		class = comm.trafficClass
	}
	if class < -1 || class > 255 {
		return cabi.Invalid("traffic class %d is not one of 0 to 255", class)
	}
	if err := devices.with(int(c.device), func(*device) {}); err != nil {
		return err
	}

	dials.Lock()
	defer dials.Unlock()
	d := dials.pending[to]
	if d == nil {
		options := endpoint.Options{Plain: true, TrafficClass: uint8(max(class, 0))}
		options.Interface, _ = devices.nextInterface(int(c.device), true) // it exists
		ctx, cancel := context.WithCancel(context.Background())
		d = &dial{owner: uintptr(c.context), cancel: cancel, end: endpoint.New(), done: make(chan struct{})}
		dials.pending[to] = d
		go func() {
			defer close(d.done)
			defer cancel()
			defer cabi.Recover(&d.err)
			var address endpoint.Address
			if address, d.err = to.Address(); d.err == nil {
				d.err = d.end.Dial(ctx, address, options)
			}
		}()
	}
	select {
	case <-d.done:
	default:
		return nil
	}
	delete(dials.pending, to)
	if d.err != nil {
		return fmt.Errorf("cannot connect: %w", d.err)
	}
	establish(c, d.end, true)
	return nil
}

// abandonDials ends the connects of a communicator that was aborted half-way.
func abandonDials(owner uintptr) {
	dials.Lock()
	defer dials.Unlock()
	for to, d := range dials.pending {
		if d.owner != owner {
			continue
		}
		delete(dials.pending, to)
		d.cancel()
		go d.end.Abort(context.Canceled)
	}
}
