package driver

import (
	"cmp"
	"runtime"

	"github.com/hetlink/hetlink/core/internal/wire"
)

// What a program does around its calls to hetlink. Only `hetlink verify`, which plays one, uses this.

// CaptureModeGlobal is the strictest, and PyTorch's.
const CaptureModeGlobal = 0

// captureCalls have a Library of their own, so that a job never looks for them.
type captureCalls struct {
	library                                                    Library
	begin, end, instantiate, launch, destroyExec, destroyGraph *Func
}

func newCaptureCalls(vendor wire.Vendor) *captureCalls {
	c, prefix, version := new(captureCalls), "hip", ""
	if vendor == wire.CUDA {
		prefix, version = "cu", "_v2"
	}
	declare := func(name, params string) *Func { return c.library.Optional(prefix+name, params) }
	c.begin, c.end = declare("StreamBeginCapture"+version, "pi"), declare("StreamEndCapture", "pp")
	c.instantiate, c.launch = declare("GraphInstantiateWithFlags", "ppl"), declare("GraphLaunch", "pp")
	c.destroyExec, c.destroyGraph = declare("GraphExecDestroy", "p"), declare("GraphDestroy", "p")
	return c
}

// CaptureFuncs returns their declarations, for a test against the vendor's header.
func CaptureFuncs(vendor wire.Vendor) []*Func { return newCaptureCalls(vendor).library.Funcs }

// Malloc returns ordinary memory, for good. That of Alloc is cached differently on AMD's GPUs.
func (d *Device) Malloc(size uint64) (address uint64, err error) {
	err = d.call(d.calls.Malloc, Ptr(&address), uintptr(size))
	return address, err
}

// Stream is a program's. It lasts as long as the process.
type Stream struct {
	device *Device
	graphs *captureCalls
	handle uintptr
}

// NewStream returns one that does not wait for the default stream.
func (d *Device) NewStream() (*Stream, error) {
	s, known := &Stream{device: d, graphs: newCaptureCalls(d.info.Vendor)}, d.calls.StreamCreate
	s.graphs.library.Explain, s.graphs.library.Forget = known.library.Explain, known.library.Forget
	if err := s.graphs.library.Bind(Load(known.File())); err != nil {
		return nil, err
	}
	return s, d.call(known, Ptr(&s.handle), StreamNonBlocking)
}

// Handle returns the vendor's.
func (s *Stream) Handle() uintptr { return s.handle }

// Idle reports whether all its work has ended.
func (s *Stream) Idle() (bool, error) { return (&copier{Device: s.device, stream: s.handle}).Done() }

// Capture makes a graph of what enqueue puts on the stream. Each replay enqueues that again.
func (s *Stream) Capture(enqueue func() error) (replay, destroy func() error, err error) {
	var graph, executable uintptr
	defer runtime.KeepAlive(&graph)
	c, with := s.graphs, s.device.With
	err = with(func() error { // which keeps the capture on one thread
		if err := c.begin.Call(s.handle, CaptureModeGlobal); err != nil {
			return err
		}
		if err := cmp.Or(enqueue(), c.end.Call(s.handle, Ptr(&graph))); err != nil {
			return err
		}
		if err := c.instantiate.Call(Ptr(&executable), graph, 0); err != nil {
			return err
		}
		return c.destroyGraph.Call(graph) // at once, as PyTorch does
	})
	replay = func() error { return with(func() error { return c.launch.Call(executable, s.handle) }) }
	destroy = func() error { return with(func() error { return c.destroyExec.Call(executable) }) }
	return replay, destroy, err
}
