package work

import (
	"math"

	"github.com/hetlink/hetlink/core/internal/wire"
)

// Classes of element.
const (
	Signed = iota
	Unsigned
	Single
	Double
	Narrow // a float of 8 or 16 bits, which is computed on as a Single
)

// Element describes an element type to the code that reduces it. It is struct
// element in the kernel. The codes of a Narrow type are without the sign.
type Element struct {
	Class, Bits    uint32
	Mantissa, Bias uint32
	Largest        uint32 // finite code
	Infinity       uint32 // its code, or 0 if the type has none
	Overflow       uint32 // the code for anything above Largest
	NaN            uint32 // its code; the sign bit alone means a type without -0
}

// FP8 saturates, as it does in NCCL and RCCL.
var elements = [wire.Types]Element{
	wire.Int8:           {Class: Signed, Bits: 8},
	wire.Uint8:          {Class: Unsigned, Bits: 8},
	wire.Int32:          {Class: Signed, Bits: 32},
	wire.Uint32:         {Class: Unsigned, Bits: 32},
	wire.Int64:          {Class: Signed, Bits: 64},
	wire.Uint64:         {Class: Unsigned, Bits: 64},
	wire.Float32:        {Class: Single, Bits: 32},
	wire.Float64:        {Class: Double, Bits: 64},
	wire.Float16:        {Narrow, 16, 10, 15, 0x7bff, 0x7c00, 0x7c00, 0x7fff},
	wire.BFloat16:       {Narrow, 16, 7, 127, 0x7f7f, 0x7f80, 0x7f80, 0x7fff},
	wire.Float8E4M3:     {Narrow, 8, 3, 7, 0x7e, 0, 0x7e, 0x7f},
	wire.Float8E5M2:     {Narrow, 8, 2, 15, 0x7b, 0x7c, 0x7b, 0x7f},
	wire.Float8E4M3FNUZ: {Narrow, 8, 3, 8, 0x7f, 0, 0x7f, 0x80},
	wire.Float8E5M2FNUZ: {Narrow, 8, 2, 16, 0x7f, 0, 0x7f, 0x80},
}

// ElementOf describes a type.
func ElementOf(t wire.Type) Element { return elements[t] }

// Reduction is what work does to elements. It is struct reduction in the kernel. The zero value copies.
type Reduction struct {
	// What each input is multiplied by. For a pre-multiplied sum that is one
	// element, which is read from ScaleAt unless that is 0. For an average it is a
	// float64 if the elements are, and otherwise a float32.
	Scale, ScaleAt uint64
	Op, Ranks      uint32
	Element        Element
}

// SetReduction fills in all but a pre-multiplied sum's scalar.
func (r *Reduction) SetReduction(t wire.Type, op wire.Op, ranks int) {
	r.Op, r.Ranks, r.Element = uint32(op), uint32(ranks), ElementOf(t)
	if op == wire.Avg && t == wire.Float64 {
		r.Scale = math.Float64bits(1 / float64(ranks))
	} else if op == wire.Avg {
		r.Scale = uint64(math.Float32bits(1 / float32(ranks)))
	}
}

// Scales reports whether each input is multiplied before it is added.
func (r *Reduction) Scales() bool {
	return wire.Op(r.Op) == wire.PreMulSum || (wire.Op(r.Op) == wire.Avg && r.Element.Class > Unsigned)
}
