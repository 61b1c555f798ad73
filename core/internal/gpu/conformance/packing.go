package conformance

import (
	"bytes"
	"math/rand/v2"
	"slices"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/core/internal/codec"
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/host"
	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/tests/reference"
)

// chunkOf returns data as a slot has it.
func chunkOf(c codec.Codec, data []byte, most codec.Share) []byte {
	if packed := c.Pack(make([]byte, len(data)+codec.Slack), data, most); packed != nil {
		return packed
	}
	return data
}

// onePiece is a ring's step that takes a chunk, which may be packed, and gives one.
func (b *bench) onePiece(t wire.Type, does uint32, size int, misalign uint64, most codec.Share) work.Launch {
	p := b.lastStep(t, wire.Sum, uint64(size), misalign)
	p.Ring.Piece, p.Ring.Items, p.Ring.Width, p.Ring.Does[0] = uint32(size), 1, 1, work.Take|work.Store|work.Give|does
	p.Transfers[work.FromPrev].Packing, p.Transfers[work.ToNext].Packing = codec.Worthwhile, most
	return p
}

// isHost says that the device leaves packing to its link.
func (b *bench) isHost() bool { return b.Device == gpu.Device(host.Device{}) }

// given is what a launch should give.
func (b *bench) given(data []byte, most codec.Share) []byte {
	if b.isHost() {
		return data
	}
	return chunkOf(codec.Portable, data, most)
}

// packs has the device read what the CPU's codecs write, and write the very same.
func packs(b *bench) {
	const tile = codec.TileSize
	floats, noise := reference.Autocast(tile, 1), reference.Noise(tile, 1)
	inputs := [][]byte{
		reference.EveryShort(), reference.HardBlocks(8*tile, 1), reference.HardBlocks(2*tile+5*128+7, 2), reference.HardBlocks(900, 3), floats[:100],
		slices.Concat(floats, noise, floats, floats[:3]), slices.Concat(make([]byte, tile), floats, floats, floats), noise,
	}
	var saved [2]int
	for i, data := range inputs {
		// One way stops packing before the other, or never starts.
		for j, most := range [][2]codec.Share{{255, codec.Worthwhile}, {64, codec.Worthwhile}, {255, 64}, {255, 0}} {
			if j > 0 && len(data) > 4*tile {
				break
			}
			taken := chunkOf([]codec.Codec{codec.Portable, codec.Fastest}[(i+j)%2], data, most[0])
			p := b.onePiece(wire.Uint8, 0, len(data), uint64(j%2*(i%2)), most[1])
			given := b.runOn(p, taken)
			require.True(b, bytes.Equal(data, b.get(p.Transfers[work.FromPrev].Dst, len(data))), "packed chunk %d arrived damaged", i)
			require.True(b, bytes.Equal(b.given(data, most[1]), given), "chunk %d is packed otherwise than by the CPU", i)
			saved[0], saved[1] = saved[0]+len(data)-len(given), saved[1]+len(data)-len(taken)
		}
	}
	require.Equal(b, saved, [2]int{int(b.Out.Saved(true).Load()), int(b.In.Saved(false).Load())})
}

// sumsPacked wants the bits that it gets without packing.
func sumsPacked(b *bench) {
	const size = 2*codec.TileSize + 1000
	for i, t := range []wire.Type{wire.Float32, wire.BFloat16, wire.Float16, wire.Float32} {
		e := reference.Elements[t]
		theirs, misalign := e.Normal(size, 7, i), uint64(i/2*e.Size)
		b.put(b.src+misalign, e.Normal(size, 7, 9+i))
		plain := b.runOn(b.onePiece(t, work.Load, size, misalign, 0), theirs)
		b.put(b.dst+misalign, theirs)
		given := b.runOn(b.onePiece(t, work.Load, size, misalign, codec.Worthwhile), chunkOf(codec.Fastest, theirs, 255))
		require.True(b, bytes.Equal(plain, b.get(b.dst+misalign, size)), "packing changes a sum of %s", e.Name)
		require.True(b, bytes.Equal(b.given(plain, codec.Worthwhile), given), "a sum of %s is packed otherwise than by the CPU", e.Name)
		require.True(b, b.isHost() || len(given) < size, "a sum of %s is not packed", e.Name)
	}
}

// refusesDamage wants the CPU's verdict on each spoilt chunk, and no write beyond the buffer.
func refusesDamage(b *bench) {
	rng, refused, rounds := rand.New(rand.NewPCG(3, 3)), 0, 64
	if b.Brief || b.Unfamiliar {
		rounds = 12
	}
	for round := range rounds {
		size := codec.TileSize + rng.IntN(codec.TileSize)
		chunk := chunkOf(codec.Fastest, reference.HardBlocks(size, round), 255)
		switch round % 4 {
		case 0:
			chunk[rng.IntN(256)] ^= 1 << rng.IntN(8)
		case 1:
			chunk = chunk[:rng.IntN(len(chunk))>>(round%12-1)]
		case 2:
			copy(chunk, bytes.Repeat([]byte{0xff}, rng.IntN(512)))
		default:
			chunk = append(chunk, reference.Noise(1+rng.IntN(size-len(chunk)-1), round)...)
		}
		want, one := make([]byte, size+4096), newBench(b.T, b.Backend) // an abort is for good
		one.put(one.dst, want)
		one.put(one.src, want)
		p := one.onePiece(wire.Uint8, uint32(round/4%2*work.Load), size, 0, codec.Worthwhile) // which adds zeros
		if codec.Portable.Unpack(want[:size], chunk) == nil {
			one.runOn(p, chunk)
			require.True(b, bytes.Equal(want, one.get(one.dst, len(want))), "a changed chunk is read otherwise than by the CPU")
			continue
		}
		one.In.Publish(0, copy(one.In.Slot(0), chunk), uint64(p.Signature))
		one.stuck(p, func() bool { return one.Status.Damaged.Load() == uint64(one.InWay)+1 })
		require.True(b, bytes.Equal(want[size:], one.get(one.dst+uint64(size), 4096)), "a damaged chunk is written beyond its buffer")
		refused++
	}
	require.GreaterOrEqual(b, refused, rounds*2/3)
}

// sendsPacked has a send and its receive in one launch.
func sendsPacked(b *bench) {
	const size, piece = 150_000, 32 << 10
	data := reference.Autocast(size, 1)
	b.put(b.src, data)
	x := work.Launch{Serial: 1, Count: 2, Slots: b.In.Slots, SlotSize: b.In.SlotSize}
	x.Transfers[0] = work.Transfer{Size: size, FIFO: b.In.Address, Data: b.In.Data, Piece: piece, Via: work.Shared, Packing: codec.Worthwhile}
	x.Transfers[1] = x.Transfers[0]
	x.Transfers[0].Dst, x.Transfers[0].Way, x.Transfers[1].Src, x.Transfers[1].Way = b.dst, work.WayOf(1, false), b.src, work.WayOf(1, true)
	require.NoError(b, b.queue.Run(&x, gpu.Stream{Own: true}))
	b.awaitEnd(&x)
	require.True(b, bytes.Equal(data, b.get(b.dst, size)), "a packed send arrived damaged")
	var sent uint64
	for part := range slices.Chunk(data, piece) {
		sent += uint64(len(b.given(part, codec.Worthwhile)))
	}
	moved := &b.Status.Moved[work.Shared]
	require.Equal(b, [4]uint64{sent, sent, size - sent, size - sent}, [4]uint64{moved[0].Load(), moved[1].Load(), b.In.Saved(true).Load(), b.In.Saved(false).Load()})
}
