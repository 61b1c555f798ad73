package conformance

import (
	"bytes"
	"encoding/binary"
	"slices"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/fault"
	"github.com/hetlink/hetlink/tests/reference"
)

// reduces wants the very bits of the reference, NaNs included, since several ranks may each compute one element.
func reduces(b *bench) {
	for _, e := range reference.Elements {
		more := 65_536 + 3
		if e.Size > 2 || b.Brief {
			more = 4099
		}
		check := b.reducer(e, more)
		for op := range wire.Ops {
			if !check(op, uint64((e.Code+int(op))%3*e.Size)) {
				break
			}
		}
	}
	b.reducer(reference.Elements[wire.Float32], 2*longPiece/4)(wire.Sum, 0)
}

// longPiece takes the kernel's loop for aligned copies and float32 sums, and leaves a rest for the other.
const longPiece = 80 << 10

// reducer returns a check of hard pairs and so many more. That reports false if the GPU lacks the type.
func (b *bench) reducer(e reference.Element, more int) func(op wire.Op, misalign uint64) bool {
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
	return func(op wire.Op, misalign uint64) bool {
		p := b.lastStep(wire.Type(e.Code), op, uint64(len(own)), misalign)
		if op == wire.PreMulSum && e.Code%2 == 0 {
			p.Scale = scalar
		} else if op == wire.PreMulSum {
			p.ScaleAt = b.scalar
		}
		b.put(p.Transfers[work.ToNext].Src, own)
		given := b.runOn(p, slices.Collect(slices.Chunk(taken, int(p.Ring.Piece)))...)
		if given == nil {
			return false
		}
		require.True(b, bytes.Equal(given, b.get(p.Transfers[work.FromPrev].Dst, len(own))), "%s %v: the next rank gets other bits", e.Name, op)
		for i := range xs {
			if got, want := e.At(given, i), e.LastStep(int(op), xs[i], ys[i], scalar); got != want {
				require.Failf(b, "wrong result", "%s %v of %#x and %#x is %#x, not %#x", e.Name, op, xs[i], ys[i], got, want)
			}
		}
		return true
	}
}

func refusesBadBuffers(b *bench) {
	for _, spoil := range []func(*work.Launch){
		func(p *work.Launch) { p.Transfers[work.ToNext].Src = 0x1000 },
		func(p *work.Launch) { p.Transfers[work.FromPrev].Dst = 0x1000 },
		func(p *work.Launch) { p.ScaleAt = 0x1000 },
		func(p *work.Launch) { p.SpansAt = 0x1000 },
		func(p *work.Launch) { p.Transfers[work.FromPrev].Size = 1<<39 + 1<<30 },
	} {
		p := b.lastStep(wire.Int32, wire.PreMulSum, 1024, 0)
		spoil(&p)
		require.ErrorIs(b, b.queue.Run(&p, gpu.Stream{Own: true}), fault.Argument)
	}
	require.Zero(b, b.Status.Done.Load())
}

// stuck starts a launch that cannot end, and checks that only an abort releases it.
func (b *bench) stuck(p work.Launch, why func() bool) {
	returned := make(chan error, 1)
	go func() { returned <- b.queue.Run(&p, gpu.Stream{Own: true}) }()
	b.eventually(why, "the host does not hear from a running kernel why it waits")
	require.Zero(b, b.Status.Done.Load())
	if b.GPUs != nil { // a queue counts a launch only once Run has returned, and the kernel may be quicker
		b.eventually(func() bool { return len(returned) > 0 }, "a launch waits for its kernel")
		require.False(b, b.queue.Idle())
	}
	b.Status.Control.Or(gpu.Abort)
	require.NoError(b, <-returned)
	b.eventually(b.queue.Idle, "a running kernel does not see the host's abort")
	require.False(b, b.Out.Filled(0))
}

func aborts(b *bench) {
	b.In.Cut(false)
	b.stuck(b.lastStep(wire.Int32, wire.Sum, 1024, 0), func() bool { return b.Status.Starved.Load() == uint64(b.InWay)+1 })
}

func noticesAnotherCall(b *bench) {
	b.In.Publish(0, 512, 43)
	b.stuck(b.lastStep(wire.Int32, wire.Sum, 1024, 0), func() bool { return b.Status.Mismatched.Load() == uint64(b.InWay)+1 })
	require.Equal(b, [2]uint64{42, 43}, [2]uint64{b.Status.Ours.Load(), b.Status.Theirs.Load()})
}

// exchanges sends to itself through one FIFO, more than that holds, and copies beside it.
func exchanges(b *bench) {
	const size = 300_007
	for turn, piece := range []uint32{16 << 10, longPiece, 16 << 10} {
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
		b.awaitEnd(&x)
		require.True(b, bytes.Equal(data, b.get(b.dst, len(data))), "what a kernel sent through a FIFO arrived damaged")
		require.EqualValues(b, 2*size*(turn+1), b.Status.Moved[work.Shared][1].Load())
	}
}

// tradeLaunch sends to itself through a FIFO, as the second of two ranks, and copies as the first. It leaves the spans to its caller.
func (b *bench) tradeLaunch() work.Launch {
	b.launches++
	x := work.Launch{Serial: b.launches, SpansAt: b.scalar, Count: 3, Slots: b.In.Slots, SlotSize: b.In.SlotSize, Reduction: work.Reduction{Ranks: 2}}
	own := work.Transfer{Src: b.src, Dst: b.dst, Size: tradeRoom, Piece: 16 << 10, Way: work.WayOf(0, true), Flags: work.Variable}
	send := own
	send.Dst, send.FIFO, send.Data, send.Way, send.Via = 0, b.In.Address, b.In.Data, work.WayOf(1, true), work.Shared
	receive := send
	receive.Src, receive.Dst, receive.Way = 0, b.dst, work.WayOf(1, false)
	copy(x.Transfers[:], []work.Transfer{receive, own, send})
	return x
}

const tradeRoom = 320 << 10

func (b *bench) putSpans(spans [4]work.Span) {
	b.put(b.scalar, must(binary.Append(nil, binary.LittleEndian, spans))(b))
}

// The same launch moves what the device's memory says each time.
func takesSizesFromMemory(b *bench) {
	const half = tradeRoom / 2
	total := uint64(0)
	for turn, size := range []uint64{100_003, 0, 1, 16 << 10, 80 << 10, half} {
		x, data, want := b.tradeLaunch(), reference.Noise(tradeRoom, turn), make([]byte, tradeRoom)
		spans := [4]work.Span{{Start: 48, Size: size / 2}, {Start: half + 16, Size: half - 16}, {Start: half, Size: size}, {Size: half, Least: size}}
		b.put(b.src, data)
		b.put(b.dst, want)
		b.putSpans(spans)
		require.NoError(b, b.queue.Run(&x, gpu.Stream{Own: true}))
		b.awaitEnd(&x)
		b.eventually(b.queue.Idle, "the driver does not report the end of a kernel")
		copy(want, data[half:][:size])
		copy(want[half+16:], data[48:][:size/2])
		require.True(b, bytes.Equal(want, b.get(b.dst, len(want))), "a transfer of %d bytes arrived damaged", size)
		must(binary.Decode(b.get(b.scalar, 4*work.SpanSize), binary.LittleEndian, &spans))(b)
		total += size
		require.Equal(b, [3]uint64{size / 2, size, total}, [3]uint64{spans[1].Got, spans[3].Got, b.Status.Moved[work.Shared][1].Load()})
	}
}

// misfits returns a check that a launch stops, says why, and writes nothing.
func misfits(want uint64, spans [4]work.Span) func(*bench) {
	return func(b *bench) {
		b.put(b.src, reference.Noise(tradeRoom, 0))
		b.put(b.dst, make([]byte, 2*tradeRoom))
		b.putSpans(spans)
		b.stuck(b.tradeLaunch(), func() bool { return b.Status.Misfit.Load() == want })
		require.True(b, bytes.Equal(make([]byte, 2*tradeRoom), b.get(b.dst, 2*tradeRoom)), "what does not fit its span is written")
	}
}

// worksInPhases adds a buffer to itself again and again, by way of a FIFO. That is one launch, whose notice comes after one that is owed.
func worksInPhases(b *bench) { b.addInPhases(200_000) }

// worksInBriefPhases has one chunk in each transfer, for which a kernel has a way of its own.
func worksInBriefPhases(b *bench) { b.addInPhases(8_008) }

func (b *bench) addInPhases(size uint64) {
	const phases = 6
	owing := b.lastStep(wire.Uint64, wire.Sum, 8, 0)
	owing.Ring = work.Ring{Rounds: 1, Width: 1, Notices: work.OweNotice}
	require.NoError(b, b.queue.Run(&owing, gpu.Stream{Own: true}))
	b.awaitEnd(&owing)

	x, loop, data := b.lastStep(wire.Uint64, wire.Sum, size, 0), b.fifo(wire.Geometry{Slots: 3, SlotSize: 64 << 10}), reference.Noise(int(size), 0)
	x.Signature, x.Ring, x.Slots, x.SlotSize = 44, work.Ring{}, loop.Slots, loop.SlotSize
	for i := range x.Count {
		x.Transfers[i].Piece, x.Transfers[i].Flags = wire.ChunkAlign, work.OnRing
	}
	for phase, from, first := uint32(0), b.src, uint32(0); phase < phases; phase, from = phase+1, b.dst {
		send := work.Transfer{Src: from, Size: size, FIFO: loop.Address, Data: loop.Data, Piece: 8 << 10 << (phase % 3), First: first, Way: work.WayOf(1, true), Via: work.Shared, Flags: work.Waits}
		receive := send
		receive.Dst, receive.Way, receive.Flags = b.dst, work.WayOf(1, false), work.Follows
		x.Transfers[x.Count], x.Transfers[x.Count+1], x.Count, first = send, receive, x.Count+2, first+uint32(send.Chunks())
	}
	b.put(b.src, data)
	returned := make(chan error, 1)
	go func() { returned <- b.queue.Run(&x, gpu.Stream{Own: true}) }()
	require.Never(b, func() bool { return loop.Filled(0) }, 20*time.Millisecond, time.Millisecond, "a kernel sends before it has compared its earlier calls")
	b.In.Publish(0, 0, uint64(owing.Signature))
	last := &x.Transfers[x.Count-1]
	b.eventually(func() bool { return loop.Freed(uint64(last.First)+last.Chunks()-1) && b.Out.Filled(0) }, "a kernel's phases wait for its notice")
	require.Equal(b, owing.Serial, b.Status.Done.Load(), "a kernel ends without its notice")
	b.In.Publish(1, 0, uint64(x.Signature))
	require.NoError(b, <-returned)
	b.awaitEnd(&x)
	require.True(b, b.In.Freed(0) && b.In.Freed(1), "a kernel does not free its notices")
	for at := 0; at < len(data); at += 8 {
		binary.LittleEndian.PutUint64(data[at:], binary.LittleEndian.Uint64(data[at:])<<phases)
	}
	require.True(b, bytes.Equal(data, b.get(b.dst, len(data))), "a phase does not see what earlier ones have written")
}

// The test plays a NIC that writes one of two chunks into the GPU's memory, and then cannot read the results from there.
func usesOwnSlots(b *bench) {
	const size = 100_000
	l := b.lastStep(wire.Uint8, wire.Max, size, 0)
	out, in, piece := &l.Transfers[work.ToNext], &l.Transfers[work.FromPrev], int(l.Ring.Piece)
	out.Flags, out.Via, in.Flags = work.Direct, work.Proxied, work.Direct
	came, theirs, ours := reference.Noise(size, 1), b.alloc(), b.alloc()
	b.put(b.src, make([]byte, size))
	b.put(theirs, came[:piece])
	b.In.Away(0).Store(theirs - b.In.Data)
	b.In.Publish(0, piece, uint64(l.Signature))
	b.In.Publish(1, copy(b.In.Slot(1), came[piece:]), uint64(l.Signature))
	b.Out.Offer(ours - b.Out.Data)
	ended := make(chan error, 1)
	go func() { ended <- b.queue.Run(&l, gpu.Stream{Own: true}) }()
	for n, want := range [][]byte{came[:piece], came[piece:]} {
		n := uint64(n)
		b.eventually(func() bool { return b.Out.Filled(n) }, "a kernel that has all its input gives nothing")
		require.Equal(b, make([]byte, len(want)), b.Out.Chunk(n), "the chunk has passed through the host")
		slot := b.Out.Data + n*uint64(b.Out.SlotSize)
		b.Status.Recall(slot, slot+b.Out.Away(n).Load(), uint64(len(want)))
		b.eventually(func() bool { return !b.Status.IsRecalling() }, "a kernel that waits does not bring its chunk back")
		require.True(b, bytes.Equal(want, b.Out.Chunk(n)), "a chunk that has passed through the GPU's own slots is damaged")
		b.Out.Free(n)
	}
	require.NoError(b, <-ended)
	b.awaitEnd(&l)
}
