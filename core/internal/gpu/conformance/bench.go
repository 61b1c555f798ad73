package conformance

import (
	"bytes"
	"errors"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/mem"
	"github.com/hetlink/hetlink/core/internal/spin"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/fault"
)

const room = 1 << 20 // in each buffer

// bench is a queue whose neighbours the test plays.
type bench struct {
	T
	Backend
	gpu.Wiring
	Out   gpu.FIFO
	queue gpu.Queue
	space *gpu.Workspace // nil if the device has no memory of its own
	stage gpu.Pinned

	src, dst, scalar uint64
	chunks, launches uint64
}

func must[V any](value V, err error) func(T) V {
	return func(t T) V {
		t.Helper()
		require.NoError(t, err)
		return value
	}
}

func newBench(t T, back Backend) *bench {
	b, ring := &bench{T: t, Backend: back}, wire.Geometry{Slots: 4, SlotSize: room / 2}
	b.In, b.Out, b.stage = b.fifo(ring), b.fifo(ring), b.pinned(room)
	b.Status = must(gpu.NewStatus(b.Device, 0))(t)
	b.Ways, b.InWay, b.FromPrev = 8, work.WayOf(2, false), work.WayOf(0, false)
	b.Pause = func(backoff *spin.Backoff) {
		if backoff != nil {
			backoff.Pause()
		}
	}
	if g, ok := b.Device.(gpu.GPU); ok {
		b.space = &gpu.Workspace{GPU: g}
		t.Cleanup(func() { gpu.Vacate(b.space) })
	}
	b.src, b.dst, b.scalar = b.alloc(), b.alloc(), b.alloc()
	b.queue = must(b.Open(b.Wiring))(t)
	t.Cleanup(func() {
		b.Status.Control.Or(gpu.Abort)
		b.queue.Close(b.Status.Close)
	})
	return b
}

func (b *bench) pinned(size int) gpu.Pinned {
	p := must(gpu.NewPinned(b.Device, size))(b)
	b.Cleanup(p.Close)
	return p
}

func (b *bench) fifo(geometry wire.Geometry) gpu.FIFO {
	p := b.pinned(geometry.FIFOSize())
	return gpu.FIFO{FIFO: mem.FIFO{Segment: p.Segment, Geometry: geometry}, Address: p.Address, Data: p.Address + uint64(geometry.DataOffset())}
}

func (b *bench) alloc() uint64 {
	g, ok := b.Device.(gpu.GPU)
	if !ok {
		return b.pinned(room).Address
	}
	address, free, err := g.Alloc(room)
	require.NoError(b, err)
	b.Cleanup(free)
	return address
}

func (b *bench) copy(dst, src uint64, size int) {
	if b.space == nil {
		copy(gpu.BytesAt(dst, uint64(size)), gpu.BytesAt(src, uint64(size)))
	} else {
		require.NoError(b, b.space.Probe(dst, src, uint64(size), b.Patience))
	}
}

func (b *bench) put(address uint64, data []byte) {
	b.copy(address, b.stage.Address, copy(b.stage.Bytes, data))
}

func (b *bench) get(address uint64, size int) []byte {
	b.copy(b.stage.Address, address, size)
	return bytes.Clone(b.stage.Bytes[:size])
}

// lastStep is the launch of the rank that finishes a reduction among four, in two pieces.
func (b *bench) lastStep(t wire.Type, op wire.Op, size, misalign uint64) work.Launch {
	b.launches++
	p := work.Launch{Signature: 42, Serial: b.launches, Count: 2, Slots: b.In.Slots, SlotSize: b.In.SlotSize, Ring: work.Ring{
		Total: size, Segment: size, Piece: uint32(size/2+127) / 128 * 128, Items: 2, Rounds: 1, Width: 2, Steps: 1, Segments: 1, Takes: 1, Gives: 1,
		Until: [work.Phases]uint32{1}, Does: [work.Phases]uint32{work.Take | work.Load | work.Finish | work.Store | work.Give},
	}}
	p.Transfers[work.ToNext] = work.Transfer{Src: b.src + misalign, Size: size, FIFO: b.Out.Address, Data: b.Out.Data, Way: work.WayOf(2, true), Via: work.Shared}
	p.Transfers[work.FromPrev] = work.Transfer{Dst: b.dst + misalign, Size: size, FIFO: b.In.Address, Data: b.In.Data, Way: b.InWay, Via: work.Shared}
	p.SetReduction(t, op, 4)
	return p
}

func (b *bench) eventually(condition func() bool, otherwise string) {
	require.Eventually(b, condition, b.Patience, 100*time.Microsecond, otherwise)
}

func (b *bench) awaitEnd(l *work.Launch) {
	b.eventually(func() bool { return b.Status.Done.Load() == l.Serial }, "a kernel that has all its input does not end")
}

// runOn gives a launch its chunks, and returns those that it gave, or nil for float64 on a GPU that has none.
func (b *bench) runOn(p work.Launch, taken ...[]byte) (given []byte) {
	for i, chunk := range taken {
		n := b.chunks + uint64(i)
		b.In.Publish(n, copy(b.In.Slot(n), chunk), uint64(p.Signature))
	}
	err := b.queue.Run(&p, gpu.Stream{Own: true})
	if errors.Is(err, fault.Unsupported) && p.Element.Class == work.Double && b.Unfamiliar {
		return nil
	}
	require.NoError(b, err)
	b.awaitEnd(&p)
	for end := b.chunks + uint64(len(taken)); b.chunks < end; b.chunks++ {
		require.True(b, b.In.Freed(b.chunks) && b.Out.Filled(b.chunks), "the host does not see the flags that a kernel has raised")
		given = append(given, b.Out.Chunk(b.chunks)...)
		b.Out.Free(b.chunks)
	}
	return given
}
