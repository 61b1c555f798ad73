package driver

import (
	"fmt"
	"slices"
	"time"

	"github.com/hetlink/hetlink/core/internal/fault"
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/kernel"
	"github.com/hetlink/hetlink/core/internal/mem"
	"github.com/hetlink/hetlink/core/internal/metrics"
)

// maxBlocks keep the bus full, and leave most of the GPU to the job.
const maxBlocks = 16

type queue struct {
	*Device
	function uintptr
	pinned   []*mem.Segment
	unpinned func()
	own      uintptr // a private stream
	// order follows every launch and precedes the next, because the rings have
	// one user at a time whichever streams the caller picks.
	order  uintptr
	graphs graphs

	scratch Scratch
	plan    gpu.Plan
	wiring  kernel.Wiring
	params  [2]uintptr
}

// Open implements gpu.Device.
func (d *Device) Open(w gpu.Wiring) (gpu.Queue, error) {
	d.reap()
	q := &queue{Device: d, graphs: newGraphs()}
	q.params = [2]uintptr{Ptr(&q.plan), Ptr(&q.wiring)}
	q.wiring = kernel.Wiring{Slots: w.In.Slots, SlotSize: w.In.SlotSize, DataOffset: uint32(w.In.DataOffset())}
	if w.Flush {
		q.wiring.Flush = 1
	}
	if err := d.aside(func() error { return q.open(w) }); err != nil {
		q.Close(func() {})
		return nil, err
	}
	return q, nil
}

func (q *queue) open(w gpu.Wiring) (err error) {
	c := q.calls
	for _, step := range []func() error{
		func() (err error) { q.function, err = q.loadKernel(); return err },
		func() error { return q.pin(w.Status.Segment, &q.wiring.Status) },
		func() error { return q.pin(w.In.Segment, &q.wiring.In) },
		func() error { return q.pin(w.Out.Segment, &q.wiring.Out) },
		func() error { return c.StreamCreate.Call(Ptr(&q.own), StreamNonBlocking) },
		func() error { return c.EventCreate.Call(Ptr(&q.order), EventDisableTiming) },
		func() error { return c.EventCreate.Call(Ptr(&q.graphs.order), EventDisableTiming) },
		func() error { return c.Malloc.Call(Ptr(&q.wiring.State), kernel.StateSize) },
		func() error { return c.MemsetAsync.Call(uintptr(q.wiring.State), 0, kernel.StateSize, q.own) },
		func() error { return c.EventRecord.Call(q.order, q.own) },
	} {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

func (q *queue) pin(segment *mem.Segment, onDevice *uint64) error {
	if segment == nil {
		return nil
	}
	address, size := uintptr(gpu.AddressOf(segment.Bytes)), len(segment.Bytes)
	if err := q.calls.HostRegister.Call(address, uintptr(size), RegisterPortable|RegisterMapped); err != nil {
		return fmt.Errorf("pin %d bytes of staging memory: %w", size, err)
	}
	q.pinned = append(q.pinned, segment)
	metrics.Pinned.Add(int64(size))
	return q.calls.HostDevicePointer.Call(Ptr(onDevice), address, 0)
}

func (q *queue) Run(p *gpu.Plan, stream gpu.Stream) error {
	if stream.Own {
		return q.aside(func() error { return q.run(p, q.own) })
	}
	return q.with(&q.scratch, func() error { return q.run(p, stream.Handle) })
}

func (q *queue) run(p *gpu.Plan, stream uintptr) (err error) {
	c := q.calls
	q.scratch[0] = 0
	if err := c.IsCapturing.Call(stream, Ptr(&q.scratch)); err != nil {
		return fault.Argument.Errorf("stream %#x cannot be used: %v", stream, err.Error())
	}
	capturing := q.scratch[0] != 0
	q.plan = *p
	if q.plan.Src, err = q.locate("send", p.Src, p.SrcLen, capturing); err != nil {
		return err
	}
	if q.plan.Dst, err = q.locate("receive", p.Dst, p.Total, capturing); err != nil {
		return err
	}
	if capturing {
		p.Serial, q.plan.Serial = 0, 0
		return q.capture(stream)
	}
	if err := c.StreamWaitEvent.Call(stream, q.order, 0); err != nil {
		return err
	}
	if err := q.launch(stream); err != nil {
		return err
	}
	return c.EventRecord.Call(q.order, stream)
}

func (q *queue) launch(stream uintptr) error {
	// Items of one piece follow each other, so more blocks would only wait.
	blocks := uintptr(min(q.plan.Rounds*q.plan.Width, maxBlocks))
	return q.calls.Launch.Call(q.function, blocks, 1, 1, kernel.Threads, 1, 1, 0, stream, Ptr(&q.params), 0)
}

// locate asks the driver about both ends of a buffer. A kernel that strayed
// from the GPU's memory would take the job's whole context with it.
func (q *queue) locate(role string, address, size uint64, capturing bool) (uint64, error) {
	if address == 0 {
		return 0, nil
	}
	first := q.vendor.Locate(&q.scratch, address)
	switch {
	case first == 0 && capturing:
		return address, nil // a graph's own allocations do not exist yet
	case first == 0:
		return 0, fault.Argument.Errorf("the %s buffer at %#x is not memory that %v GPU %d can use", role, address, q.info.Vendor, q.info.Ordinal)
	case q.vendor.Locate(&q.scratch, address+size-1) != first+size-1:
		return 0, fault.Argument.Errorf("the %s buffer at %#x is shorter than the %d bytes that the call needs", role, address, size)
	}
	return first, nil
}

func (q *queue) Idle() bool {
	// After any other error nothing is running either.
	status := int32(0)
	_ = q.aside(func() error {
		if q.order != 0 {
			status = q.calls.EventQuery.Status(q.order)
		}
		return nil
	})
	return status != NotReady
}

func (q *queue) Close(unpinned func()) {
	for !q.Idle() {
		time.Sleep(time.Millisecond)
	}
	if q.unpinned = unpinned; !q.Replayable() {
		q.release()
		return
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	q.closed = append(q.closed, q)
}

// reap releases the closed queues whose graphs are gone. It waits for the next
// Open, because graphs often go while the process exits and the driver with it.
func (d *Device) reap() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.closed = slices.DeleteFunc(d.closed, func(q *queue) bool {
		gone := !q.Replayable()
		if gone {
			q.release()
		}
		return gone
	})
}

func (q *queue) release() {
	q.graphs.close()
	c := q.calls
	// These fail only if the context is broken or gone, and its memory with it.
	_ = q.aside(func() error {
		for _, resource := range []struct {
			release *Func
			handle  uintptr
		}{{c.Free, uintptr(q.wiring.State)}, {c.EventDestroy, q.order}, {c.EventDestroy, q.graphs.order}, {c.StreamDestroy, q.own}} {
			if resource.handle != 0 {
				resource.release.Status(resource.handle)
			}
		}
		for _, segment := range q.pinned {
			c.HostUnregister.Status(uintptr(gpu.AddressOf(segment.Bytes)))
		}
		return nil
	})
	for _, segment := range q.pinned {
		metrics.Pinned.Add(-int64(len(segment.Bytes)))
	}
	q.unpinned()
}
