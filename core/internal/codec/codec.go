// Package codec owns lossless packing on the CPU. The format is in docs/wire-format.md, and the
// kernel has it in gpu/kernel/block.h and tile.h. It does no I/O, and calls only fault.
//
// Neighbouring floats in a gradient have like exponents, and under autocast their mantissas end in zeros. So each block
// of 32 words is cut into bit planes, and those that say nothing are left out. Each block says whether its words are
// one value or two, so nobody needs to know the element type.
package codec

import "github.com/hetlink/hetlink/internal/fault"

const (
	blockSize  = 128
	tileBlocks = 128
	headsSize  = 2 * tileBlocks
	// TileSize bytes are the sample by which a chunk is judged.
	TileSize = tileBlocks * blockSize

	// overrun is how far the vector code may touch beyond a tile's planes.
	overrun = 32
	// Slack is how much longer than its source the destination of Pack must be.
	Slack = headsSize + overrun
)

// ErrDamaged is for bytes that are no packing of a chunk of the expected size.
var ErrDamaged = fault.Remote.Errorf("a packed chunk is damaged")

// Share is a size in 256ths of another.
type Share = uint8

// Worthwhile is the largest share for which packing ever pays.
const Worthwhile Share = 240

// Codec is one implementation of the format. Those differ only in what they do to the blocks of a tile.
type Codec struct {
	pack   func(heads, planes, src []byte) (written int)
	unpack func(dst []byte, heads [headsSize]byte, planes []byte)
}

var (
	// Portable is the reference.
	Portable = Codec{packPortably, unpackPortably}
	// Fastest uses the CPU's vector instructions, if it has any that this package knows.
	Fastest = fastest()
)

func padded(n int) int { return (n + 15) &^ 15 }

// Pack packs tiles for as long as the result stays within a share of their size, and copies the rest.
// It returns the start of dst, or nil if not even the first tile did.
func (c Codec) Pack(dst, src []byte, most Share) []byte {
	dst = dst[:len(src)+Slack]
	read, written := 0, 0
	for len(src)-read >= blockSize {
		raw := min(len(src)-read, TileSize) &^ (blockSize - 1)
		heads := dst[written:][:padded(2*raw/blockSize)]
		planes := dst[written+len(heads):]
		clear(heads[len(heads)-16:])
		n := c.pack(heads, planes, src[read:][:raw])
		clear(planes[n:padded(n)])
		tile := len(heads) + padded(n)
		if tile >= raw || 256*(written+tile) > int(most)*(read+raw) {
			break
		}
		read, written = read+raw, written+tile
	}
	if read == 0 {
		return nil
	}
	return dst[:written+copy(dst[written:], src[read:])]
}

// Unpack fills dst from a packed chunk, which is shorter. Another process may be writing to that.
func (c Codec) Unpack(dst, src []byte) error {
	for len(src) < len(dst) {
		raw := min(len(dst), TileSize) &^ (blockSize - 1)
		count := raw / blockSize
		start := padded(2 * count)
		if count == 0 || start > len(src) {
			return ErrDamaged
		}
		var heads [headsSize]byte
		copy(heads[:], src[:2*count])
		words := 0
		for i := range count {
			words += int(planeCounts[heads[2*i+1]])
			if heads[2*i]|heads[2*i+1] == 0 {
				words--
			}
		}
		tile := start + padded(4*words)
		if tile >= raw || tile > len(src) {
			return ErrDamaged
		}
		c.unpack(dst[:raw], heads, src[start:tile])
		dst, src = dst[raw:], src[tile:]
	}
	if len(src) > len(dst) {
		return ErrDamaged
	}
	copy(dst, src)
	return nil
}
