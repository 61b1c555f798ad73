// Package experts turns a call of expert parallelism into the steps that one rank takes. It is pure, as sched is:
// it does no I/O and touches no buffer. It calls sched, work, wire and fault. Package comm runs the steps.
//
// The experts' kernel reads the routing, and writes a record for each token and each rank or host that needs it. An
// exchange carries the records, and the kernel unpacks or sums what has come. All memory is the caller's.
package experts

import (
	"math/bits"

	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/fault"
)

// Call is a hetlink_experts_call, word for word. hetlink_experts.h explains it.
type Call struct {
	Kind, Flags uint64

	// The route, which a dispatch makes and later calls follow.
	Mode, Experts, Tokens, Most uint64
	Counts, Route, RouteSize    uint64

	Type, Width, Scales, Choices uint64
	Send, Receive                Fields
	ScaleStrides                 [2]uint64
	Bias                         [2]uint64
	Mask, PerRank, PerExpert     uint64
	Arrived, Tally               uint64
	Origins, Ranges              uint64
	Room, RoomSize               uint64
}

// Fields are the arrays that hold tokens.
type Fields struct{ Values, Scales, Experts, Weights uint64 }

// Sizes are what a call needs of its caller.
type Sizes struct {
	Received, Route, Room uint64
	FP8                   uint64 // the E4M3 type that its device computes in
}

// The kinds of call.
const (
	Layout = iota
	Count
	Dispatch
	Combine
)

// The modes.
const (
	Counted = iota
	Bounded
	LowLatency
)

// The flags.
const (
	WithExperts = 1 << iota
	WithWeights
	Again
	ToFP8
	RoundScales
	Exponents
	allFlags = 1<<iota - 1
)

// These keep every place within 32 bits, and a token's number within a work.Complaint.
const (
	mostRows    = 1 << 28
	mostWidth   = 1 << 20
	mostExperts = 1 << 20
)

const vector = 16 // bytes

func (c *Call) has(flag uint64) bool { return c.Flags&flag != 0 }

// when returns a value if the call has a flag, and otherwise 0.
func (c *Call) when(flag, value uint64) uint64 {
	if c.has(flag) {
		return value
	}
	return 0
}

func (c *Call) isFP8() bool {
	return wire.Type(c.Type) == wire.Float8E4M3 || wire.Type(c.Type) == wire.Float8E4M3FNUZ
}

func (c *Call) check(ranks uint64) error {
	refuse, fast := fault.Argument.Errorf, c.Mode == LowLatency
	switch {
	case c.Kind > Combine || c.Mode > LowLatency || c.Flags > allFlags || c.Type >= uint64(wire.Types):
		return refuse("one of the kind %d, the mode %d, the flags %#x and the type %d does not exist", c.Kind, c.Mode, c.Flags, c.Type)
	case c.Experts == 0 || c.Experts > mostExperts || c.Experts%ranks != 0:
		return refuse("%d experts cannot be shared out among %d ranks: it takes a multiple, up to %d", c.Experts, ranks, mostExperts)
	case c.Choices > work.MaxChoices || (c.Choices == 0 && (fast || c.Kind == Layout || c.has(WithExperts|WithWeights))):
		return refuse("a token chooses 1 to %d experts, not %d", work.MaxChoices, c.Choices)
	case c.Tokens > mostRows/ranks || c.Most > mostRows || (fast && c.Most > mostRows/c.Experts/c.Choices):
		return refuse("%d tokens, with room for %d, are too many for %d ranks and %d experts", c.Tokens, c.Most, ranks, c.Experts)
	case c.Kind == Layout:
		return nil
	case c.Kind == Count && c.Mode != Counted, c.Mode != Counted && c.Most == 0, fast && c.has(Again):
		return refuse("only a counted route has counts, any other needs its most tokens, and a low-latency one serves one dispatch")
	case fast && c.Tokens > c.Most:
		return refuse("%d tokens are more than the %d that a rank may dispatch", c.Tokens, c.Most)
	}
	return c.checkFormat()
}

func (c *Call) checkFormat() error {
	refuse, t, fast := fault.Argument.Errorf, wire.Type(c.Type), c.Mode == LowLatency
	switch {
	case c.Width == 0 || c.Width > mostWidth || c.Width*t.Size()%vector != 0 || c.Scales > c.Width:
		return refuse("a token of %d %v values and %d scales will not do: its values take a multiple of %d bytes", c.Width, t, c.Scales, vector)
	case c.Kind == Combine && (t != wire.BFloat16 || c.Scales > 0):
		return refuse("a combine takes bfloat16 without scales, not %v", t)
	case c.Kind == Combine:
	case !fast && c.has(ToFP8|RoundScales):
		return refuse("only a low-latency dispatch makes FP8")
	case !fast && (c.Scales == 0) && c.isFP8():
		return refuse("tokens of %v need scales", t)
	case !fast && (t == wire.Float8E5M2 || t == wire.Float8E5M2FNUZ):
		return refuse("FP8 tokens are E4M3, not %v", t)
	case !fast:
	case c.Scales > 0 || (c.has(ToFP8) && !c.isFP8()) || (!c.has(ToFP8) && t != wire.BFloat16):
		return refuse("a low-latency dispatch takes bfloat16 without scales, and gives that or E4M3, not %v", t)
	case c.has(Exponents) && !c.has(RoundScales):
		return refuse("scales can be given as exponents only if they are rounded")
	case c.has(ToFP8) && c.Width%(work.Scaled*max(c.when(Exponents, 4), 1)) != 0:
		return refuse("to make FP8, a token needs a multiple of %d values, or of %d for scales as exponents, not %d", work.Scaled, 4*work.Scaled, c.Width)
	}
	return nil
}

// extent returns the bytes up to the end of the last of so many words that lie a stride apart, or more than any buffer has.
func extent(count, stride uint64) uint64 {
	if over, size := bits.Mul64(count-1, stride); over == 0 && size < wire.MaxBytes {
		return size
	}
	return wire.MaxBytes
}

// Explain says what a complaint of the kernel's means.
func Explain(c work.Complaint) error {
	switch kind, token, value := c.Parts(); kind {
	case work.BadExpert:
		return fault.Argument.Errorf("token %d chooses expert %d, which is out of range: -1 stands for none", token, value)
	case work.BadLayout:
		return fault.Argument.Errorf("token %d chooses an expert that is out of range, as its layout has found", token)
	default:
		return fault.Argument.Errorf("%d tokens would arrive, which is more than the dispatch has room for", value)
	}
}
