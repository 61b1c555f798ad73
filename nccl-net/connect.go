package ncclnet

// #include "call.h"
import "C"

import (
	"context"
	"fmt"
	"sync"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/core/face"
)

// An address is NCCL's handle, byte for byte.
var _ [C.HL_NET_HANDLE_SIZE]byte = face.Address{}

var listeners cabi.Handles[face.HostListener]

func listen(c *call) error {
	name, err := devices.nextInterface(int(c.device), false)
	if err != nil {
		return err
	}
	ls, err := face.ListenHost(name)
	if err == nil {
		*(*face.Address)(c.handle), *(*uintptr)(c.out) = ls.Address(), listeners.Add(ls)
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
		if channel := ls.TryAccept(); channel != nil {
			establish(c, channel, false)
		}
	}
	return nil
}

// dial is a connect that NCCL is still calling again.
type dial struct {
	owner   uintptr // the context, if the version has them
	cancel  context.CancelFunc
	done    chan struct{}
	channel *face.HostChannel
	err     error
}

// Keyed by the handle's bytes, since NCCL may move them between calls.
var dials = struct {
	sync.Mutex
	pending map[face.Address]*dial
}{pending: map[face.Address]*dial{}}

func connect(c *call) error {
	*(*uintptr)(c.out) = 0
	to, class := *(*face.Address)(c.handle), int(c.traffic_class)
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
		options := face.DialOptions{TrafficClass: uint8(max(class, 0))}
		options.Interface, _ = devices.nextInterface(int(c.device), true) // it exists
		ctx, cancel := context.WithCancel(context.Background())
		d = &dial{owner: uintptr(c.context), cancel: cancel, done: make(chan struct{})}
		dials.pending[to] = d
		go func() {
			defer close(d.done)
			defer cancel()
			defer cabi.Recover(&d.err)
			d.channel, d.err = face.DialHost(ctx, to, options)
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
	establish(c, d.channel, true)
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
		go func() {
			if <-d.done; d.channel != nil {
				d.channel.Abort(context.Canceled)
			}
		}()
	}
}
