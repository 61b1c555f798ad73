package reference

import (
	"encoding/binary"
	"math"
	"math/rand/v2"
)

// Inputs for packing, whose blocks have 32 words.

// Normal returns normally distributed floats of an element's type, with only so many bits of mantissa in use.
func (e Element) Normal(size, mantissa, seed int) (b []byte) {
	rng := rand.New(rand.NewPCG(uint64(seed), 1))
	for len(b) < size {
		b = e.Append(b, e.Encode(math.Float64frombits(math.Float64bits(rng.NormFloat64()/64)>>(52-mantissa)<<(52-mantissa))))
	}
	return b[:size]
}

// Autocast returns float32 gradients that were computed in bfloat16.
func Autocast(size, seed int) []byte {
	rng, b := rand.New(rand.NewPCG(uint64(seed), 1)), make([]byte, 0, size+4)
	for len(b) < size {
		b = binary.LittleEndian.AppendUint32(b, math.Float32bits(float32(rng.NormFloat64()/64))&0xffff0000)
	}
	return b[:size]
}

// EveryShort returns each 16-bit pattern as either half of a word beside a like one, and as the upper half alone.
func EveryShort() (b []byte) {
	for _, word := range []func(uint32) uint32{
		func(x uint32) uint32 { return x<<16 | x ^ 0x8155 },
		func(x uint32) uint32 { return x << 16 },
	} {
		for x := range uint32(1 << 16) {
			b = binary.LittleEndian.AppendUint32(b, word(x))
		}
	}
	return b
}

// HardBlocks returns blocks whose exponents span just what some number of bits holds, or just more, with every length
// of mantissa, and with zeros, subnormals, infinities and NaNs among them. Enough are empty that the whole packs.
func HardBlocks(size, seed int) []byte {
	rng, b := rand.New(rand.NewPCG(uint64(seed), 2)), make([]byte, 0, size+128)
	oneOf := func(choices ...uint32) uint32 { return choices[rng.IntN(len(choices))] }
	floats := func() func() uint32 {
		top, span := oneOf(0, 1, 8, 15, 127, 254, 255, rng.Uint32N(256)), uint32(1)<<rng.IntN(9)-rng.Uint32N(2)
		kept, odd := uint32(0xff800000)|0x7fffff<<oneOf(23, 16, 0, rng.Uint32N(24)), oneOf(0, 0, 2, 32)
		return func() uint32 {
			exponent := top - min(oneOf(0, span, span-min(span, 1), rng.Uint32N(span+1)), top)
			if rng.Uint32N(64) < odd {
				exponent = 0
			}
			return (rng.Uint32()&^(255<<23) | exponent<<23) & kept
		}
	}
	for len(b) < size {
		upper, lower := floats(), floats()
		word := []func() uint32{
			func() uint32 { return 0 }, func() uint32 { return 0 }, rng.Uint32, upper, upper, upper,
			func() uint32 { return upper()&0xffff0000 | upper()>>16 },
			func() uint32 { return upper()&0xffff0000 | lower()>>16 },
			func() uint32 { return oneOf(0, 1<<31) },
			func() uint32 { return oneOf(0, 1<<31, 1, 0x7fffff, 0x7f800000, 0xff800000, 0x7f800001, 0xffffffff) },
		}[rng.IntN(10)]
		for range 32 {
			b = binary.LittleEndian.AppendUint32(b, word())
		}
	}
	return b[:size]
}
