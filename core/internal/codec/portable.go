package codec

import (
	"encoding/binary"
	"math/bits"
)

var le = binary.LittleEndian

// A block's head is the top exponent and a shape. A shape is a grade for the exponents of the words' upper halves, and
// above it either how many bits of mantissa are kept, or pairs plus the grade of the lower halves.
const (
	gradeBits = 3
	pairs     = 24

	upper, lower = 23, 7 // where the halves' exponents start
)

type block [32]uint32

// widthOf returns the bits in the codes of a grade.
func widthOf(grade uint8) int { return int(grade + min(grade, 1)) }

// escapeOf returns the code for an exponent of 0, or else one that the grade does not have.
func escapeOf(grade uint8) uint32 {
	if width := widthOf(grade); width >= 4 {
		return 1<<width - 1
	}
	return 255
}

// planesOf returns which bits of the coded words a shape keeps, in their order.
func planesOf(shape uint8) (order []uint8) {
	add := func(from, count int) {
		for i := range count {
			order = append(order, uint8(from-i))
		}
	}
	half := func(at int, grade uint8, mantissa int) {
		add(at+widthOf(grade)-1, widthOf(grade))
		add(at+8, 1)
		add(at-1, mantissa)
	}
	if grade, rest := shape%8, shape>>gradeBits; rest < pairs {
		half(upper, grade, int(rest))
	} else {
		half(upper, grade, 7)
		half(lower, rest-pairs, 7)
	}
	return order
}

var planeOrders, planeCounts = func() (orders [256][]uint8, counts [256]uint8) {
	for shape := range orders {
		orders[shape] = planesOf(uint8(shape))
		counts[shape] = uint8(len(orders[shape]))
	}
	return orders, counts
}()

// exponents are those of one half of a block's words.
type exponents struct{ top, least, belowNonzero uint8 }

func (b *block) exponents(at uint) exponents {
	var top, least, below uint32 = 0, 255, 255
	for _, word := range b {
		x := word >> (at % 32) & 255
		top, least, below = max(top, x), min(least, x), min(below, x-1)
	}
	return exponents{uint8(top), uint8(least), uint8(below)}
}

// grade returns the narrowest whose codes reach from top down to every exponent.
func (e exponents) grade(top uint8) uint8 {
	span := int(top - e.least)
	if span >= 8 {
		span = max(int(top)-int(e.belowNonzero), 8)
	}
	return uint8(max(bits.Len(uint(span))-1, min(span, 1)))
}

// head returns the one that keeps the fewest planes.
func (b *block) head() (top, shape uint8) {
	var all uint32
	for _, word := range b {
		all |= word
	}
	hi, mantissa := b.exponents(upper), uint8(upper-bits.TrailingZeros32(all|1<<upper))
	if all == 1<<31 { // or -0 would get the head of a block of zeros
		mantissa = 1
	}
	if top, shape = hi.top, hi.grade(hi.top)|mantissa<<gradeBits; mantissa > 15 {
		lo := b.exponents(lower)
		both := max(hi.top, lo.top)
		if paired := hi.grade(both) | (pairs+lo.grade(both))<<gradeBits; planeCounts[paired] < planeCounts[shape] {
			return both, paired
		}
	}
	return top, shape
}

// recode turns the exponents that a shape codes into their codes, or back.
func (b *block) recode(top, shape uint8, half func(b *block, at uint, top, escape uint32)) {
	if half(b, upper, uint32(top), escapeOf(shape%8)); shape>>gradeBits >= pairs {
		half(b, lower, uint32(top), escapeOf(shape>>gradeBits-pairs))
	}
}

func toCodes(b *block, at uint, top, escape uint32) {
	at %= 32
	for i, word := range b {
		b[i] = word&^(255<<at) | min(top-word>>at&255, escape)<<at
	}
}

func toExponents(b *block, at uint, top, escape uint32) {
	at %= 32
	for i, word := range b {
		exponent := (top - word>>at) & 255
		if word>>at&255 == escape {
			exponent = 0
		}
		b[i] = word&^(255<<at) | exponent<<at
	}
}

// transpose exchanges bit i of word k and bit k of word i.
func (b *block) transpose() {
	b.swap(16, 0x0000ffff)
	b.swap(8, 0x00ff00ff)
	b.swap(4, 0x0f0f0f0f)
	b.swap(2, 0x33333333)
	b.swap(1, 0x55555555)
}

func (b *block) swap(step uint, mask uint32) {
	for k := uint(0); k < 32; k = (k + step + 1) &^ step {
		x, y := &b[k], &b[(k+step)%32]
		swapped := (*x>>step ^ *y) & mask
		*x, *y = *x^swapped<<step, *y^swapped
	}
}

func packPortably(heads, planes, src []byte) (written int) {
	for ; len(src) > 0; heads, src = heads[2:], src[blockSize:] {
		var b block
		for i := range b {
			b[i] = le.Uint32(src[4*i:])
		}
		top, shape := b.head()
		if heads[0], heads[1] = top, shape; top|shape == 0 {
			continue
		}
		b.recode(top, shape, toCodes)
		b.transpose()
		for _, bit := range planeOrders[shape] {
			le.PutUint32(planes[written:], b[bit])
			written += 4
		}
	}
	return written
}

func unpackPortably(dst []byte, heads [headsSize]byte, planes []byte) {
	for at := 0; len(dst) > 0; at, dst = at+2, dst[blockSize:] {
		var b block
		if top, shape := heads[at], heads[at+1]; top|shape != 0 {
			for _, bit := range planeOrders[shape] {
				b[bit], planes = le.Uint32(planes), planes[4:]
			}
			b.transpose()
			b.recode(top, shape, toExponents)
		}
		for i, word := range b {
			le.PutUint32(dst[4*i:], word)
		}
	}
}
