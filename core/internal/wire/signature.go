package wire

import (
	"fmt"
	"iter"
)

// Collective is a kind of call.
type Collective uint8

// The kinds. Those before Broadcast are made of sends and receives. A reduction's operation is added to its kind.
const (
	Transfer      Collective = 0 // a send and its receive
	Gather        Collective = 1
	Scatter       Collective = 2
	AllToAll      Collective = 3
	Broadcast     Collective = 4
	AllGather     Collective = 5
	Dispatch      Collective = 6 // see ExpertSignature
	Combine       Collective = 7
	AllReduce     Collective = 8
	ReduceScatter Collective = 16
	Reduce        Collective = 24
)

var collectiveNames = map[Collective]string{
	Transfer: "transfer", Gather: "gather", Scatter: "scatter", AllToAll: "all-to-all", Broadcast: "broadcast",
	AllGather: "all-gather", AllReduce: "all-reduce", ReduceScatter: "reduce-scatter", Reduce: "reduce", Dispatch: "dispatch", Combine: "combine",
}

// MaxBytes bounds the buffer of one collective.
const MaxBytes = 1<<40 - 1

// Signature tags every chunk of a call, so that ranks which made different
// calls find out before they use each other's bytes. The kernel mirrors its layout.
type Signature uint64

// Where its fields start. The count, which is in bytes unless the call reduces, starts at 0.
const (
	rootAt    = 34
	lapAt     = 44 // see At
	emptiesAt = 47 // see AfterEmpties
	typeAt    = 50 // 1 + the type, or 0 for any
	kindAt    = 54
	numberAt  = 59 // 0 for any; see At

	countMask   Signature = 1<<rootAt - 1
	rootMask    Signature = 1<<typeAt - 1<<rootAt
	epochMask   Signature = 1<<lapAt - 1<<rootAt
	lapMask     Signature = 1<<emptiesAt - 1<<lapAt
	emptiesMask Signature = 1<<typeAt - 1<<emptiesAt
	typeMask    Signature = 1<<kindAt - 1<<typeAt
	numberMask  Signature = 1<<64 - 1<<numberAt

	exactCounts  = 1 << (rootAt - 1) // larger ones are hashed
	numbers      = 31
	epochs       = 1023
	emptiesCycle = 7
)

// TransferSignature returns the signature of a send or a receive.
func TransferSignature(bytes uint64) Signature {
	if bytes < exactCounts {
		return Signature(bytes)
	}
	return Signature(exactCounts | (bytes+bytes/exactCounts*0x9e3779b1)%exactCounts)
}

// ReduceSignature returns the signature of a reduction of count elements.
func ReduceSignature(c Collective, count uint64, t Type, op Op, root int) Signature {
	return TransferSignature(count) | Signature(root)<<rootAt | Signature(t+1)<<typeAt | (Signature(c)+Signature(op))<<kindAt
}

// CopySignature returns the signature of a collective that only moves elements.
// Bytes stand for any type, and each FP8 type for its like in the other family.
func CopySignature(c Collective, count uint64, t Type, root int) Signature {
	if t >= Float8E4M3FNUZ {
		t -= Float8E4M3FNUZ - Float8E4M3
	}
	s := ReduceSignature(c, count*t.Size(), t, 0, root)
	if t <= Uint8 {
		return s &^ typeMask
	}
	return s
}

// Uneven is the signature of an all-to-all in which each transfer has its own number of bytes.
const Uneven = Signature(AllToAll)<<kindAt | countMask

// IsEmpty reports whether the call has a count of 0.
func (s Signature) IsEmpty() bool { return s&countMask == 0 }

// Kind leaves out a reduction's operation.
func (s Signature) Kind() Collective {
	c := Collective(s >> kindAt & 31)
	if c >= AllReduce {
		return c &^ 7
	}
	return c
}

// Position is where a call stands among a rank's: after so many collectives that start with a chunk on
// the ring, in the upper half, and after so many made of transfers since, in the lower.
type Position uint64

// At numbers a signature. A call that is made of transfers has the room of its root for that too, since its peers imply the root.
func (s Signature) At(p Position) Signature {
	index := Signature(uint32(p))
	if s = s.After(p) | (1+index%numbers)<<numberAt; s.Kind() < Broadcast {
		s |= index / numbers << lapAt & lapMask
	}
	return s
}

// After is At for a rank that knows only the upper half of its position.
func (s Signature) After(p Position) Signature {
	if s.Kind() >= Broadcast {
		return s
	}
	return s.Unnumbered() | (1+Signature(p>>32)%epochs)<<rootAt
}

// AfterEmpties adds to a numbered signature how many calls of the lower half had a count of 0.
// Those send nothing, so only this keeps the calls after them apart where the lower half is not known.
func (s Signature) AfterEmpties(count uint) Signature {
	if s.Kind() >= Broadcast {
		return s
	}
	return s | Signature(1+count%emptiesCycle)<<emptiesAt
}

// Unnumbered returns a signature that agrees with the same call at any position.
func (s Signature) Unnumbered() Signature { return s &^ s.positionMask() }

// Uncounted leaves the count to each transfer.
func (s Signature) Uncounted() Signature { return s &^ countMask }

func (s Signature) positionMask() Signature {
	if s.Kind() < Broadcast {
		return numberMask | rootMask
	}
	return numberMask
}

// stated returns the bits of a position that both signatures have.
func (s Signature) stated(other Signature) Signature {
	mask := s.positionMask()
	if s&numberMask == 0 || other&numberMask == 0 {
		mask &= epochMask | emptiesMask
	}
	for _, part := range [...]Signature{epochMask, emptiesMask} {
		if s&part == 0 || other&part == 0 {
			mask &^= part
		}
	}
	return mask
}

// Agrees compares what the signatures of two chunks both state.
func (s Signature) Agrees(other Signature) bool {
	return s.tolerates(other, (s^other)&^s.positionMask()) && !s.IsOutOfStep(other)
}

// IsSameCall is Agrees for two that have never been numbered, and so have their roots.
func (s Signature) IsSameCall(other Signature) bool {
	if s == Uneven || other == Uneven {
		return s.tolerates(other, (s ^ other).Uncounted())
	}
	return s.tolerates(other, s^other)
}

func (s Signature) tolerates(other, differ Signature) bool {
	if s&typeMask == 0 || other&typeMask == 0 {
		differ &^= typeMask
	}
	if s.IsTransfer() || other.IsTransfer() {
		differ &= countMask
	}
	return differ == 0
}

// IsTransfer reports whether the call is a plain send or receive.
func (s Signature) IsTransfer() bool { return s.Kind() == Transfer }

// IsOutOfStep reports whether two calls have different positions.
func (s Signature) IsOutOfStep(other Signature) bool {
	return (s.Kind() < Broadcast) == (other.Kind() < Broadcast) && (s^other)&s.stated(other) != 0
}

// Needs reports whether a rank cannot finish a call on the ring before the next rank has made it.
func (s Signature) Needs(rank, next int) bool {
	c, root := s.Kind(), int(uint16(s>>rootAt))
	return s&countMask != 0 && c >= Broadcast && (c != Broadcast || root == next) && (c != Reduce || root == rank)
}

// OfChunk is String for a chunk's signature, in which a call that is made of transfers has no root.
func (s Signature) OfChunk() string { return s.describe(s.Kind() >= Broadcast) }

func (s Signature) String() string { return s.describe(true) }

func (s Signature) describe(rooted bool) string {
	c, count, unit := s.Kind(), uint64(s&countMask), "bytes"
	if c == Dispatch || c == Combine {
		return s.describeExperts()
	}
	text, size := collectiveNames[c], uint64(1)
	if c >= AllReduce {
		text += fmt.Sprintf(" (%v)", Op(s>>kindAt&7))
	}
	if t := Type(s&typeMask>>typeAt) - 1; t < Types {
		if unit = t.String(); c < AllReduce {
			size = t.Size()
		}
	}
	switch {
	case s == Uneven:
		text += " with a size for each rank"
	case count < exactCounts:
		text += fmt.Sprintf(" of %d %s", count/size, unit)
	default:
		text += fmt.Sprintf(" of %d or more %s", exactCounts/size, unit)
	}
	switch root := uint16(s >> rootAt); {
	case !rooted:
	case c == Broadcast, c == Scatter:
		text += fmt.Sprint(" from rank ", root)
	case c == Reduce, c == Gather:
		text += fmt.Sprint(" to rank ", root)
	}
	return text
}

// Made is a call that a rank has made, as TagCalls carries it.
type Made struct {
	Position  Position
	Signature Signature
}

// Limits of a TagCalls message.
const (
	MadeSize = 16
	MaxCalls = 1024 * MadeSize
)

// Append encodes the call.
func (m Made) Append(b []byte) []byte {
	return le.AppendUint64(le.AppendUint64(b, uint64(m.Position)), uint64(m.Signature))
}

// ParseCalls yields the whole ones in a message.
func ParseCalls(b []byte) iter.Seq[Made] {
	return func(yield func(Made) bool) {
		for len(b) >= MadeSize && yield(Made{Position(le.Uint64(b)), Signature(le.Uint64(b[8:]))}) {
			b = b[MadeSize:]
		}
	}
}
