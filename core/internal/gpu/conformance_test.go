package gpu_test

import (
	"bytes"
	"encoding/binary"
	"os"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/mem"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/spin"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/fault"
	"github.com/hetlink/hetlink/tests/reference"
)

const (
	patience = time.Minute
	room     = 1 << 20 // in each buffer
)

// suite runs on other threads than the one that chose the device.
func suite(t *testing.T, b backend) {
	tests := map[string]func(*bench){"reductions": reduces, "bad buffers": refusesBadBuffers, "abort": aborts, "mismatch": noticesAnotherCall, "exchanges": exchanges, "sizes in memory": takesSizesFromMemory}
	if b.gpus != nil {
		tests["identity"], tests["allocations"], tests["host memory"] = identifies, tellsAllocationsApart, seesHostMemory
		tests["garbage"] = asksWithoutGarbage
	}
	if b.Info().Vendor == wire.ROCm {
		tests["last error"] = leavesNoLastError
	}
	for name, test := range tests {
		t.Run(name, func(t *testing.T) { test(newBench(t, b)) })
		require.Zero(t, metrics.Pinned.Load())
	}
}

// bench is a queue whose neighbours the test plays.
type bench struct {
	*testing.T
	backend
	gpu.Wiring
	Out   gpu.FIFO
	queue gpu.Queue
	space *gpu.Workspace // nil if the device has no memory of its own
	stage gpu.Pinned

	src, dst, scalar uint64
	chunks, launches uint64
}

func must[T any](value T, err error) func(testing.TB) T {
	return func(t testing.TB) T {
		t.Helper()
		require.NoError(t, err)
		return value
	}
}

func newBench(t *testing.T, back backend) *bench {
	b := &bench{T: t, backend: back}
	b.In, b.Out, b.stage = b.fifo(), b.fifo(), b.pinned(room)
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

func (b *bench) fifo() gpu.FIFO {
	geometry := wire.Geometry{Slots: 4, SlotSize: room / 2}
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
		require.NoError(b, b.space.Probe(dst, src, uint64(size), patience))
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

func (b *bench) eventually(condition func() bool) {
	require.Eventually(b, condition, patience, 100*time.Microsecond)
}

// run gives a launch its chunks, and returns those that it gave.
func (b *bench) run(p work.Launch, taken []byte) (given []byte) {
	for i, chunk := range slices.Collect(slices.Chunk(taken, int(p.Ring.Piece))) {
		n := b.chunks + uint64(i)
		b.In.Publish(n, copy(b.In.Slot(n), chunk), uint64(p.Signature))
	}
	require.NoError(b, b.queue.Run(&p, gpu.Stream{Own: true}))
	b.eventually(func() bool { return b.Status.Done.Load() == p.Serial })
	for end := b.chunks + 2; b.chunks < end; b.chunks++ {
		require.True(b, b.In.Freed(b.chunks) && b.Out.Filled(b.chunks))
		given = append(given, b.Out.Chunk(b.chunks)...)
		b.Out.Free(b.chunks)
	}
	return given
}

func reduces(b *bench) {
	for _, e := range reference.Elements {
		more := 65_536 + 3
		if e.Size > 2 || testing.Short() {
			more = 4099
		}
		xs, ys := e.Pairs(more)
		var taken, own []byte
		for i := range xs {
			taken, own = e.Append(taken, xs[i]), e.Append(own, ys[i])
		}
		scalar := uint64(0xfd)
		if e.IsFloat() {
			scalar = e.Encode(-0.3)
		}
		b.put(b.scalar, e.Append(nil, scalar))
		for op := range wire.Ops {
			misalign := uint64((e.Code + int(op)) % 3 * e.Size)
			p := b.lastStep(wire.Type(e.Code), op, uint64(len(own)), misalign)
			if op == wire.PreMulSum && e.Code%2 == 0 {
				p.Scale = scalar
			} else if op == wire.PreMulSum {
				p.ScaleAt = b.scalar
			}
			b.put(p.Transfers[work.ToNext].Src, own)
			given := b.run(p, taken)
			require.True(b, bytes.Equal(given, b.get(p.Transfers[work.FromPrev].Dst, len(own))), "%s %v: the next rank gets other bits", e.Name, op)
			for i := range xs {
				if got, want := e.At(given, i), e.LastStep(int(op), xs[i], ys[i], scalar); !e.Same(got, want) {
					require.Failf(b, "wrong result", "%s %v of %#x and %#x is %#x, not %#x", e.Name, op, xs[i], ys[i], got, want)
				}
			}
		}
	}
}

func refusesBadBuffers(b *bench) {
	for _, spoil := range []func(*work.Launch){
		func(p *work.Launch) { p.Transfers[work.ToNext].Src = 0x1000 },
		func(p *work.Launch) { p.Transfers[work.FromPrev].Dst = 0x1000 },
		func(p *work.Launch) { p.ScaleAt = 0x1000 },
		func(p *work.Launch) { p.SizesAt = 0x1000 },
		func(p *work.Launch) { p.Transfers[work.FromPrev].Size = 1<<39 + 1<<30 },
	} {
		p := b.lastStep(wire.Int32, wire.PreMulSum, 1024, 0)
		spoil(&p)
		require.ErrorIs(b, b.queue.Run(&p, gpu.Stream{Own: true}), fault.Argument)
	}
	require.Zero(b, b.Status.Done.Load())
}

// stuck starts a launch that cannot end, and checks that only an abort releases it.
func (b *bench) stuck(why func() bool) {
	p := b.lastStep(wire.Int32, wire.Sum, 1024, 0)
	returned := make(chan error)
	go func() { returned <- b.queue.Run(&p, gpu.Stream{Own: true}) }()
	b.eventually(why)
	require.Zero(b, b.Status.Done.Load())
	require.True(b, b.gpus == nil || !b.queue.Idle())
	b.Status.Control.Or(gpu.Abort)
	require.NoError(b, <-returned)
	b.eventually(b.queue.Idle)
	require.False(b, b.Out.Filled(0))
}

func aborts(b *bench) {
	b.In.Cut(false)
	b.stuck(func() bool { return b.Status.Starved.Load() == uint64(b.InWay)+1 })
}

func noticesAnotherCall(b *bench) {
	b.In.Publish(0, 512, 43)
	b.stuck(func() bool { return b.Status.Mismatched.Load() == uint64(b.InWay)+1 })
	require.Equal(b, [2]uint64{42, 43}, [2]uint64{b.Status.Ours.Load(), b.Status.Theirs.Load()})
}

// exchanges sends to itself through one FIFO, more than that holds, and copies beside it.
func exchanges(b *bench) {
	const size, piece = 300_007, 16 << 10
	for turn := range 3 {
		data := reference.Noise(3*size, turn)
		b.put(b.src, data)
		b.launches++
		x := work.Launch{Serial: b.launches, Count: 5, Sized: 1, Slots: b.In.Slots, SlotSize: b.In.SlotSize}
		for i := range uint64(2) { // the receives first, which only works if no transfer waits for another
			transfer := work.Transfer{Size: size, FIFO: b.In.Address, Data: b.In.Data, Piece: piece, First: uint32(i) * (size/piece + 1), Via: work.Shared}
			x.Transfers[i], x.Transfers[2+i] = transfer, transfer
			x.Transfers[i].Dst, x.Transfers[i].Way = b.dst+i*size, work.WayOf(1, false)
			x.Transfers[2+i].Src, x.Transfers[2+i].Way = b.src+i*size, work.WayOf(1, true)
		}
		x.Transfers[4] = work.Transfer{Src: b.src + 2*size, Dst: b.dst + 2*size, Size: size, Piece: piece}
		require.NoError(b, b.queue.Run(&x, gpu.Stream{Own: true}))
		b.eventually(func() bool { return b.Status.Done.Load() == x.Serial })
		require.True(b, bytes.Equal(data, b.get(b.dst, len(data))))
		require.EqualValues(b, 2*size*(turn+1), b.Status.Moved[work.Shared][1].Load())
	}
}

// The same launch moves as much as the device's memory says each time, and never more than its limit.
func takesSizesFromMemory(b *bench) {
	const limit, piece = 160 << 10, 16 << 10
	x := work.Launch{SizesAt: b.scalar, Count: 2, Sized: 1, Slots: b.In.Slots, SlotSize: b.In.SlotSize}
	x.Transfers[0] = work.Transfer{Size: limit, FIFO: b.In.Address, Data: b.In.Data, Piece: piece, Via: work.Shared, Flags: work.Variable}
	x.Transfers[1] = x.Transfers[0]
	x.Transfers[0].Dst, x.Transfers[0].Way, x.Transfers[1].Src, x.Transfers[1].Way = b.dst, work.WayOf(1, false), b.src, work.WayOf(1, true)
	total := uint64(0)
	for turn, size := range []uint64{100_003, 0, 1, piece, 5 * piece, limit, limit + 1, 1 << 63} {
		data, moved := reference.Noise(2*limit, turn), min(size, limit)
		b.put(b.src, data)
		b.put(b.dst, make([]byte, 2*limit))
		b.put(b.scalar, binary.LittleEndian.AppendUint64(make([]byte, 8), size))
		x.Serial, total = uint64(turn+1), total+moved
		require.NoError(b, b.queue.Run(&x, gpu.Stream{Own: true}))
		b.eventually(func() bool { return b.Status.Done.Load() == x.Serial && b.queue.Idle() })
		clear(data[moved:])
		require.True(b, bytes.Equal(data, b.get(b.dst, len(data))), size)
		require.Equal(b, [2]uint64{moved, total}, [2]uint64{binary.LittleEndian.Uint64(b.get(b.scalar, 8)), b.Status.Moved[work.Shared][1].Load()})
	}
}

func identifies(b *bench) {
	seen := map[[16]byte]bool{{}: true}
	for _, g := range b.gpus {
		require.False(b, seen[g.Info().UUID])
		seen[g.Info().UUID] = true
		address, free, err := g.Alloc(room)
		require.NoError(b, err)
		require.Equal(b, g, must(b.find(address+room-1))(b))
		free()
		require.Nil(b, must(b.find(address))(b))
	}
	require.Nil(b, must(b.find(gpu.AddressOf(b.stage.Bytes)))(b))
	require.Nil(b, must(b.find(0x1000))(b))
}

// PyTorch asks for the thread's last error after each launch, and would take ours for its own.
func leavesNoLastError(b *bench) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	call := calls(b.T, os.Getenv("RANK_HIP"), map[string]string{"hipGetLastError": ""})
	for range 2 {
		_, err := b.Device.(gpu.GPU).Allocation(0x1000)
		require.Error(b, err)
		call("hipGetLastError")
	}
}

func tellsAllocationsApart(b *bench) {
	g, ids, addresses := b.Device.(gpu.GPU), map[uint64]bool{}, map[uint64]bool{}
	for i := range uint64(10) {
		size := (3 + i%2) * room // CUDA has a kind of memory for each
		address, free, err := g.Alloc(size)
		require.NoError(b, err)
		a := must(g.Allocation(address + room + 1))(b)
		require.Equal(b, gpu.Allocation{ID: a.ID, Base: address, Size: size}, a)
		h, done, err := g.Export(a)
		require.NoError(b, err)
		require.Equal(b, a.Size, h.Size)
		done()
		free()
		ids[a.ID], addresses[address] = true, true
	}
	require.Len(b, ids, 10)
	require.Less(b, len(addresses), 10, "no address came back, so this shows nothing")
}

// Both queries are made for every call that has no stream.
func asksWithoutGarbage(b *bench) {
	g := b.Device.(gpu.GPU)
	require.Zero(b, testing.AllocsPerRun(2000, func() {
		if _, err := g.Allocation(b.src); err != nil {
			b.Fatal(err)
		}
	}))
	require.Zero(b, testing.AllocsPerRun(2000, func() { b.queue.Idle() }))
}

func seesHostMemory(b *bench) {
	own, address, free, err := b.Device.(gpu.GPU).AllocHost(room)
	require.NoError(b, err)
	defer free()
	shared := must(gpu.Pin(b.Device, must(mem.NewShared(room))(b)))(b)
	defer shared.Close()
	for _, size := range []int{1, 4097, room - 3} {
		data := reference.Noise(size, 0)
		copy(own[1:], data)
		b.copy(b.src+2, address+1, size)
		b.copy(b.dst, b.src+2, size)
		b.copy(shared.Address+3, b.dst, size)
		require.True(b, bytes.Equal(data, shared.Bytes[3:][:size]))
	}
}
