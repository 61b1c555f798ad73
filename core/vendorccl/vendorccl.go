// Package vendorccl owns the communicator of NCCL, RCCL or oneCCL that works inside an island: joining it,
// calling it, and ending it while other threads may be in it. cabi/nccl and cabi/oneccl implement its
// interfaces, which is why it is not internal; it is no part of the API. It calls gpu and sched.
package vendorccl

import (
	"cmp"
	"context"
	"sync/atomic"
	"time"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/sched"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// Library is a vendor's collective library.
type Library interface {
	// Name tells libraries, and their versions, apart.
	Name() string
	// NewID makes one of the library's own ids.
	NewID() ([]byte, error)
	// Join waits for the other ranks of an island.
	Join(id []byte, rank, size int) (Island, error)
}

// Island is a library's communicator. It is called with its GPU current, except for Err.
type Island interface {
	// Run enqueues a group.
	Run(*Group) error
	// Err returns the library's asynchronous error.
	Err() error
	// End frees it. With abort that releases its calls, even one that is still in Run.
	End(abort bool)
}

// Group is calls that run together on a stream.
type Group struct {
	Parts  []sched.Part
	Stream uintptr
	// For the parts that reduce, as in a sched.Call. The operation is never an average.
	Type             wire.Type
	Op               wire.Op
	Scalar, ScalarAt uint64
}

// Part is one call to an Island: a Verb, the addresses to Send from and to Receive at, the Bytes of each rank, and the Peer or root.
type Part = sched.Part

// LevelZero is what oneCCL needs of its GPU. That library gets only collectives on the GPU's own memory, and never has to multiply.
type LevelZero = gpu.LevelZero

// Marks order its queue with a stream.
type Marks = gpu.Marks

// The verbs of a Part.
const (
	AllReduce     = sched.AllReduce
	Reduce        = sched.Reduce
	ReduceScatter = sched.ReduceScatter
	Broadcast     = sched.Broadcast
	AllGather     = sched.AllGather
	Send          = sched.Send
)

// Straggler is how long the end of an island waits for a call that is inside the library.
// One that takes longer is waiting for its peers, and only the abort releases it.
const Straggler = 500 * time.Millisecond

// Handle keeps calls away from an Island that has ended. That of a rank which is alone never has one.
type Handle struct {
	device  gpu.Device
	joined  atomic.Pointer[Island]
	users   atomic.Int32
	running atomic.Bool // one of them is in Run

	// Run's, so that it needs no allocation.
	call   func()
	island Island
	group  Group
	err    error
}

// NewHandle returns one without an Island.
func NewHandle(device gpu.Device) *Handle {
	h := &Handle{device: device}
	h.call = func() { h.err = h.island.Run(&h.group) }
	return h
}

// Join cannot stop a library that waits for its ranks, so it leaves that behind if ctx ends.
func (h *Handle) Join(ctx context.Context, library Library, id []byte, rank, size int) error {
	result := make(chan error)
	go func() {
		var joined Island
		var err error
		if unusable := h.device.Use(func() { joined, err = library.Join(id, rank, size) }); unusable != nil {
			err = unusable
		} else if err == nil {
			h.joined.Store(&joined)
		}
		select {
		case result <- err:
		case <-ctx.Done():
			gpu.Release(func() { h.End(true) })
		}
	}()
	select {
	case err := <-result:
		return err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// IsOpen reports whether there is an Island.
func (h *Handle) IsOpen() bool { return h.joined.Load() != nil }

// IsRunning reports whether a thread is in Run.
func (h *Handle) IsRunning() bool { return h.running.Load() }

// Run enqueues a group, unless the Island has ended. One thread may call it at a time.
func (h *Handle) Run(g Group) (open bool, err error) {
	h.users.Add(1)
	defer h.users.Add(-1)
	joined := h.joined.Load()
	if joined == nil {
		return false, nil
	}
	h.running.Store(true)
	defer h.running.Store(false)
	h.island, h.group, h.err = *joined, g, nil
	err = h.device.Use(h.call)
	return true, cmp.Or(err, h.err)
}

// Err returns the library's asynchronous error.
func (h *Handle) Err() error {
	h.users.Add(1)
	defer h.users.Add(-1)
	if joined := h.joined.Load(); joined != nil {
		return (*joined).Err()
	}
	return nil
}

// Shut refuses further calls. It returns the Island to its first caller, and whether a call is stuck in it.
func (h *Handle) Shut() (joined *Island, stuck bool) {
	joined = h.joined.Swap(nil)
	for start := time.Now(); h.users.Load() > 0; time.Sleep(time.Millisecond) {
		if time.Since(start) > Straggler {
			return joined, true
		}
	}
	return joined, false
}

// End belongs inside gpu.Release.
func (h *Handle) End(abort bool) {
	if joined, _ := h.Shut(); joined != nil {
		_ = h.device.Use(func() { (*joined).End(abort) }) // without its context it is gone already
	}
}
