package codec_test

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/core/internal/codec"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/tests/reference"
)

var codecs = map[string]codec.Codec{"portable": codec.Portable, "fastest": codec.Fastest}

// fenced returns room that ends at a page which cannot be touched, since assembly has no bounds checks.
func fenced(t testing.TB, most int) func(size int) []byte {
	page := os.Getpagesize()
	end := (most/page + 1) * page
	all, err := unix.Mmap(-1, 0, end+page, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, unix.Munmap(all)) })
	require.NoError(t, unix.Mprotect(all[end:], unix.PROT_NONE))
	return func(size int) []byte {
		b := all[end-size : end : end]
		copy(b, bytes.Repeat([]byte{0xa5}, size))
		return b
	}
}

// roundTrip wants the same packing from each codec, and the data back from each.
func roundTrip(t *testing.T, data []byte, most codec.Share) (packed []byte) {
	t.Helper()
	packed = codec.Portable.Pack(make([]byte, len(data)+codec.Slack), data, most)
	in, out := fenced(t, len(data)+32), fenced(t, len(data)+codec.Slack)
	for name, c := range codecs {
		require.True(t, bytes.Equal(packed, c.Pack(out(len(data)+codec.Slack), append(in(len(data))[:0], data...), most)), "%s packs otherwise", name)
		for _, spare := range []int{0, 31, 32} {
			if got := out(len(data)); packed != nil {
				require.NoError(t, c.Unpack(got, append(in(len(packed) + spare)[:0], packed...)))
				require.True(t, bytes.Equal(data, got), "%s unpacks otherwise", name)
			}
		}
	}
	return packed
}

func TestEveryBitSurvives(t *testing.T) {
	data := reference.EveryShort()
	require.Less(t, len(roundTrip(t, data, codec.Worthwhile)), len(data)*2/3)
	rng, shapes := rand.New(rand.NewPCG(1, 1)), map[byte]bool{}
	for seed := range 200 {
		packed := roundTrip(t, reference.HardBlocks(codec.TileSize+rng.IntN(3*codec.TileSize), seed), codec.Worthwhile)
		require.NotNil(t, packed)
		for i := 1; i < 256; i += 2 {
			shapes[packed[i]] = true
		}
	}
	require.Greater(t, len(shapes), 240, "the inputs leave too many shapes untried")
	for size := range 700 {
		roundTrip(t, reference.HardBlocks(size, size), 255)
	}
}

func TestPackedSizes(t *testing.T) {
	const size = 512 << 10
	sparse := reference.Autocast(size, 1)
	for i := 0; i < size; i += 8 {
		clear(sparse[i : i+4])
	}
	for name, c := range map[string]struct {
		data  []byte
		share float64
	}{
		"zeros":            {make([]byte, size), 1. / 64},
		"autocast":         {reference.Autocast(size, 1), 0.369},
		"half of it zeros": {sparse, 0.391},
		"float32":          {reference.Elements[wire.Float32].Normal(size, 23, 1), 0.869},
		"bfloat16":         {reference.Elements[wire.BFloat16].Normal(size, 23, 1), 0.724},
		"float16":          {reference.Elements[wire.Float16].Normal(size, 23, 1), 0.906},
	} {
		require.InDelta(t, c.share, float64(len(roundTrip(t, c.data, codec.Worthwhile)))/size, 0.004, name)
	}
	require.Nil(t, roundTrip(t, reference.Noise(size, 1), 255))
}

func TestPackingStopsAtTheFirstTileThatDoesNotPay(t *testing.T) {
	zeros, noise, floats := make([]byte, codec.TileSize), reference.Noise(codec.TileSize, 1), reference.Autocast(codec.TileSize, 1)
	require.Len(t, roundTrip(t, slices.Concat(zeros, noise, zeros), 255), 256+2*codec.TileSize)
	require.Nil(t, roundTrip(t, slices.Concat(floats, zeros), 64))
	// A tile may exceed the share while the chunk does not.
	require.Len(t, roundTrip(t, slices.Concat(zeros, floats, floats), 64), 256+len(roundTrip(t, floats, 255))+codec.TileSize)
}

func TestGoldenChunk(t *testing.T) {
	var data []byte
	for i := range 32 {
		data = binary.LittleEndian.AppendUint32(data, math.Float32bits([]float32{1, -1.5, 0.25, 2}[i%4]))
	}
	data = append(data, make([]byte, 128)...)
	data = append(data, bytes.Repeat([]byte{0x81, 0x3f, 0x02, 0xbf}, 32)...)
	const none, all = "00000000", "ffffffff"
	require.Equal(t, "8009"+"0000"+"7fc1"+"00000000000000000000"+
		"44444444"+"77777777"+"22222222"+"22222222"+ // two bits of code, the sign and one bit of mantissa
		none+all+all+none+none+none+none+none+all+none+ // upper halves: 0xbf02
		none+none+none+none+none+none+none+all+ // lower halves: 0x3f81
		none+none+"616263", hex.EncodeToString(roundTrip(t, append(data, "abc"...), 255)))
}

// FuzzUnpack wants every codec to refuse a chunk or to read it alike, within its buffers.
func FuzzUnpack(f *testing.F) {
	const most = 1 << 16
	rng := rand.New(rand.NewPCG(2, 2))
	for seed := range 300 {
		size := 1024 + rng.IntN(most-1024)
		packed := codec.Portable.Pack(make([]byte, size+codec.Slack), reference.HardBlocks(size, seed), 255)
		if len(packed) == 0 {
			continue
		}
		switch seed % 4 {
		case 0:
			packed[rng.IntN(min(len(packed), 256))] ^= 1 << rng.IntN(8)
		case 1:
			packed = packed[:rng.IntN(len(packed))]
		case 2:
			size += rng.IntN(512) - 256
		default:
			copy(packed, reference.Noise(rng.IntN(512), seed))
		}
		f.Add(packed, uint16(size))
	}
	in, out := fenced(f, most+32), fenced(f, most)
	f.Fuzz(func(t *testing.T, packed []byte, size uint16) {
		packed = packed[:min(len(packed), most)]
		want := make([]byte, size)
		verdict := codec.Portable.Unpack(want, packed)
		for _, spare := range []int{0, 32} {
			got := out(int(size))
			require.Equal(t, verdict, codec.Fastest.Unpack(got, append(in(len(packed) + spare)[:0], packed...)))
			require.True(t, verdict != nil || bytes.Equal(want, got))
		}
	})
}

func TestAChunkOfAnotherLengthIsRefused(t *testing.T) {
	data := reference.Autocast(2*codec.TileSize+300, 1)
	packed := roundTrip(t, data, 255)
	for length := range len(packed) {
		require.ErrorIs(t, codec.Fastest.Unpack(data, packed[:length]), codec.ErrDamaged, length)
	}
	require.ErrorIs(t, codec.Fastest.Unpack(data, append(packed, 0)), codec.ErrDamaged)
}

// BenchmarkCodec gives one core's rate of floats beside a copy's, on more data than its caches hold.
func BenchmarkCodec(b *testing.B) {
	const size, chunk = 128 << 20, 512 << 10
	for kind, sample := range map[string][]byte{"autocast": reference.Autocast(chunk, 1), "bfloat16": reference.Elements[wire.BFloat16].Normal(chunk, 23, 1)} {
		data, room := bytes.Repeat(sample, size/chunk), make([]byte, chunk+codec.Slack)
		each := func(name string, f func(chunk []byte)) {
			b.Run(kind+"/"+name, func(b *testing.B) {
				for b.SetBytes(size); b.Loop(); {
					for part := range slices.Chunk(data, chunk) {
						f(part)
					}
				}
				require.True(b, bytes.Equal(sample, data[size-chunk:]))
			})
		}
		each("copy", func(part []byte) { copy(room, part) })
		for name, c := range codecs {
			var packed []byte
			each(name+"/pack", func(part []byte) { packed = c.Pack(room, part, codec.Worthwhile) })
			each(name+"/unpack", func(part []byte) { require.NoError(b, c.Unpack(part, packed)) })
		}
	}
}
