package driver

/*
#include <stdint.h>
#include <stdlib.h>
#include <unistd.h>

struct stop { uint64_t *word, ticket; };

// A graph calls this on a thread of the driver's.
static void stop_here(void *argument) {
    struct stop *s = argument;
    __atomic_store_n(s->word, s->ticket, __ATOMIC_SEQ_CST);
    while (__atomic_load_n(s->word, __ATOMIC_SEQ_CST)) usleep(20);
}
static uintptr_t hl_stop_here(void) { return (uintptr_t)stop_here; }
*/
import "C"

import (
	"cmp"
	"sync/atomic"
	"unsafe"

	"github.com/hetlink/hetlink/core/internal/gpu"
)

// Word is host memory that a stream can write and wait for, with no kernel of ours.
type Word struct {
	Host, Address uint64
	Free          func()
}

func (w Word) value() *atomic.Uint64 {
	return (*atomic.Uint64)(unsafe.Pointer(&gpu.BytesAt(w.Host, 8)[0]))
}

// gate is a copies.Gate. A stream writes its ticket and waits for 0, so every replay does the same.
type gate struct {
	*Device
	ticket, serial Word
	stops          []*C.struct_stop
}

// newGate needs the GPU current, as do the gate's methods that call the driver.
func (d *Device) newGate() (g *gate, err error) {
	g = &gate{Device: d}
	for _, w := range []*Word{&g.ticket, &g.serial} {
		if err = cmp.Or(err, Missing(d.calls.WriteValue, d.calls.WaitValue)); err == nil {
			if *w, err = d.vendor.NewWord(); err == nil {
				w.value().Store(0)
			}
		}
	}
	if err != nil {
		gpu.Release(g.Close)
	}
	return g, err
}

func (g *gate) Copy(stream uintptr, dst, src, size uint64) error {
	return g.vendor.Copy(dst, src, size, stream)
}

// mayCapture lets one gate have the host functions. One thread runs them all, so two that wait could wait for each other.
func (g *gate) mayCapture() bool {
	owner := &g.calls.hostFunctions
	return g.calls.HostFunction == nil || owner.CompareAndSwap(nil, g) || owner.Load() == g
}

func (g *gate) Stop(stream uintptr, ticket uint64, capturing bool) error {
	c := g.calls
	if capturing && c.HostFunction != nil {
		stop := (*C.struct_stop)(C.malloc(C.sizeof_struct_stop))
		*stop, g.stops = C.struct_stop{(*C.uint64_t)(unsafe.Pointer(g.ticket.value())), C.uint64_t(ticket)}, append(g.stops, stop)
		return c.HostFunction.Call(stream, uintptr(C.hl_stop_here()), uintptr(unsafe.Pointer(stop)))
	}
	if err := c.WriteValue.Call(stream, uintptr(g.ticket.Address), uintptr(ticket), 0); err != nil {
		return err
	}
	// Only HIP takes a mask.
	return c.WaitValue.Call([]uintptr{stream, uintptr(g.ticket.Address), 0, WaitEqual, ^uintptr(0)}[:len(c.WaitValue.Params)]...)
}

func (g *gate) End(stream uintptr, serial uint64) error {
	return g.calls.WriteValue.Call(stream, uintptr(g.serial.Address), uintptr(serial), 0)
}

func (g *gate) Poll() (ticket, serial uint64) {
	return g.ticket.value().Load(), g.serial.value().Load()
}

func (g *gate) Open() { g.ticket.value().Store(0) }

func (g *gate) Close() {
	g.calls.hostFunctions.CompareAndSwap(g, nil)
	for _, stop := range g.stops {
		C.free(unsafe.Pointer(stop))
	}
	for _, w := range []Word{g.ticket, g.serial} {
		if w.Free != nil {
			_ = g.aside(func() error { w.Free(); return nil }) // as for undo
		}
	}
}
