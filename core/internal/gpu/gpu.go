// Package gpu owns the contract between the core and the processors that run
// its work and hold its buffers. The backends live below it and may call work, mem and wire.
package gpu

import (
	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/mem"
	"github.com/hetlink/hetlink/core/internal/spin"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// Device is one GPU, or the host's CPU.
type Device interface {
	// Info describes the device.
	Info() Info
	// Open returns a queue that works on the wiring's memory. It loads all
	// code too, so that Run never has to.
	Open(Wiring) (Queue, error)
	// Use runs f with this device as the calling thread's current one.
	Use(f func()) error
}

// Info describes a device.
type Info struct {
	Vendor  wire.Vendor
	Ordinal int // -1 for the host
	UUID    [16]byte
	FNUZ    bool // its FP8 types are the FNUZ ones
	// SeesPeers says that a running kernel sees what another GPU writes to its
	// memory. Some of AMD's need a flush that only the writer can make.
	SeesPeers bool
}

// Wiring is the memory through which a queue meets its neighbours and the proxy.
type Wiring struct {
	Status Status
	Ways   int // that launches may use
	// A sized receive on the way FromPrev watches In, the ring's FIFO on InWay, for a collective in place of its send.
	In              FIFO // without a segment when there is only one rank
	InWay, FromPrev work.Way
	// Wary is for ranks that a vendor's library may hand half a result, as it does once
	// any has aborted. Work then looks for Abort and Hold before it starts, so such a rank vouches for nothing.
	Wary bool
	// Pause lets the proxy work on the thread of a queue that runs there. It
	// then backs off, unless it is given nil.
	Pause func(*spin.Backoff)
}

// FIFO is a mem.FIFO, and where a device sees it.
type FIFO struct {
	mem.FIFO
	Address, Data uint64 // of the headers and of the slots
	OnGPU         bool   // the slots are in a GPU's memory, and the segment has only headers
}

// Queue runs launches one after another. Run and Close are called by one thread at a time.
type Queue interface {
	// Run orders a launch with a stream and returns at once; the host's queue ignores the stream and
	// returns when done. Status tells how it fared. If the stream is being captured, Run clears its Serial.
	Run(l *work.Launch, stream Stream) error
	// Check refuses a transfer's buffers as Run would, and launches nothing.
	Check(t work.Transfer, stream Stream) (capturing bool, err error)
	// Replayable reports whether a captured graph may run a launch at any time.
	Replayable() bool
	// Idle reports whether every launch that was started has ended.
	Idle() bool
	// Close waits until the queue is idle and calls unused, which may free the
	// wiring's memory. That is put off while a graph refers to it.
	Close(unused func())
}

// Forker is a Queue that can share its streams with a vendor's library. Others ignore a Fork.
type Forker interface {
	// Private returns the stream that Own stands for.
	Private() uintptr
}

// Stream is a vendor's stream.
type Stream struct {
	Handle uintptr
	Own    bool // use the queue's private stream instead
	Fork   work.Fork
}
