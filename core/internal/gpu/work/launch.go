// Package work owns the arguments of one launch, which mirror the kernel's structs. It is plain data, and calls only wire.
package work

import (
	"math"

	"github.com/hetlink/hetlink/core/internal/wire"
)

// MaxTransfers keeps a Launch within the 2 KiB of arguments that every GPU takes.
const MaxTransfers = 32

// Launch is what the kernel does at once: an exchange, whose sends and receives progress together in one phase or several. Or,
// with a Ring, a rank's whole part in a ring algorithm, between the FIFOs of its first two transfers. It is struct launch in the kernel.
type Launch struct {
	Serial                 uint64         // goes to the status at the end, unless it is 0
	Signature              wire.Signature // 0 in a Ring that only orders streams
	SpansAt                uint64         // the address of two for each of the Ranks: the Span to it, and the one from it
	Count, Slots, SlotSize uint32
	Sized                  uint16 // each transfer adds its size to the signature
	Brief                  uint8  // for the kernel's queue to set; see brief.h
	Leaves                 uint8  // the mark in the status at its end
	Reduction                     // but without a Ring each transfer has its own Op
	Ring                   Ring
	Transfers              [MaxTransfers]Transfer
}

// A Ring's transfers. They hold its buffers too.
const (
	ToNext = iota
	FromPrev
)

// How a transfer's FIFO reaches its peer.
const (
	Proxied = iota // a send ends only once its last chunk has left
	Shared
	OnGPU
	Vias // their number
)

// The flags of a transfer.
const (
	Finishes = 1 << iota // as a step of a Ring with Finish
	Follows              // it receives each chunk into bytes that the transfer before it must first send
	// Variable has a transfer move only the part of its buffers that its Span names when it runs. A send ends with a
	// short chunk, and a receive goes by the lengths in the slots. A copy has both spans. It must be alone on its way.
	Variable
	// Waits starts a phase: this transfer and those after it begin once all earlier ones have read and written their buffers.
	Waits
	// OnRing marks a Ring's two transfers at the start of an exchange. They are notices on the ring's FIFOs, and belong to no
	// phase. Their buffers hold those of the other transfers, apart from scratch memory. Notices that are owed come before anything.
	OnRing
	// Short says that the transfer's slots have only ShortSlot bytes.
	Short
	// Direct lets the chunks lie in the GPU's own memory, where the slots' headers say. Such a launch is never Hasty,
	// so that it is still there to recall a chunk that has not left.
	Direct
)

// Span is in the device's memory, and struct span in the kernel. One that does not fit its buffer, or what comes, stops the launch.
type Span struct {
	Start      uint64
	Size       uint64 // for a receive, at most. It may be a Complaint
	Least, Got uint64 // of a receive
}

// SpanSize is that of a Span.
const SpanSize = 32

// SpansSize returns the bytes at SpansAt.
func (l *Launch) SpansSize() uint64 { return 2 * SpanSize * uint64(l.Ranks) }

// ShortSlot is the size of the slots between two ranks whose library carries all but their short sends.
const ShortSlot = 16 << 10

// Transfer is a send, which has no Dst; a receive, which reduces what comes with its
// Src if it has one; or a copy, which is a send to a Dst and has no FIFO. With
// neither buffer it is a notice: one empty chunk, whatever its Size.
type Transfer struct {
	Src, Dst, Size uint64
	FIFO, Data     uint64 // the addresses of its headers and of its slots
	Piece          uint32 // bytes in each chunk but the last
	First          uint32 // chunks that earlier transfers have on the FIFO
	Way            Way
	Via            uint8
	Op             wire.Op // Sum leaves a Src alone if nothing comes
	Flags          uint8
	// A GPU's send packs each chunk to at most this many 256ths, or leaves it raw. Unless it is 0, a receive takes a short
	// chunk for a packed one, so a Variable transfer has none. The host only unpacks, and leaves packing to its link.
	Packing uint8
}

// Chunks returns how many a transfer of fixed size has.
func (t *Transfer) Chunks() uint64 { return max((t.Bytes()+uint64(t.Piece)-1)/uint64(t.Piece), 1) }

// Bytes returns how many the transfer moves at most.
func (t *Transfer) Bytes() uint64 {
	if t.Src|t.Dst == 0 || t.Flags&OnRing != 0 {
		return 0
	}
	return t.Size
}

// Way numbers the FIFOs between a rank and its peers.
type Way uint32

// WayOf returns the way to or from a peer.
func WayOf(peer int, sending bool) Way {
	if sending {
		return Way(2 * peer)
	}
	return Way(2*peer + 1)
}

// Peer returns the rank at the other end.
func (w Way) Peer() int { return int(w / 2) }

// Sends reports whether this rank writes the FIFO.
func (w Way) Sends() bool { return w%2 == 0 }

// Fork lets an exchange run beside what the caller puts on the stream next. It
// starts after what is there, which must end in another launch of the queue's, and
// the next launch without a fork waits for it.
type Fork uint8

// The forks.
const (
	NoFork Fork = iota
	// ForkForSpeed is none in a graph, whose branches each rank's driver may run in an order of its own.
	ForkForSpeed
	ForkForProgress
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
