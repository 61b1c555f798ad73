package amdgpu

import (
	"math"
	"math/bits"
	"strings"
)

type vectorInstruction struct {
	operation
	from [3]operand
	to   operand // absent in a comparison
	// Unless flag is nil, it makes each lane's bit of flags from the result and the third operand.
	flag  func(result, c uint64) uint64
	flags operand
}

func decodeVector(s *statement) action {
	name, is := strings.CutPrefix(s.name, "v_")
	if !is || len(s.operands) < 2 {
		return nil
	}
	if do := decodeAcrossLanes(s); do != nil {
		return do
	}
	in, from := &vectorInstruction{operation: operations[name], to: s.operands[0]}, s.operands[1:]
	switch compare, relation := comparisonNamed(name); {
	case compare != nil:
		in.operation, in.flag, in.flags, in.to = compare, func(r, _ uint64) uint64 { return r }, in.to, operand{}
		if strings.HasPrefix(name, "cmpx") && s.target.generation >= 10 {
			in.flags, from = s.mask(execMask), s.operands
		} else if strings.HasPrefix(name, "cmpx") {
			return nil
		}
		from = append(from, relation)
	case name == "mad_u64_u32":
		in.flag, in.flags, from = func(r, c uint64) uint64 { return bit(r < c) }, from[0], from[1:]
	case strings.Contains(name, "_co_"):
		in.flag, in.flags, from = func(r, _ uint64) uint64 { return r >> 32 & 1 }, from[0], from[1:]
		from[len(from)-1].perLane = len(from) == 3
	case name == "cndmask_b32":
		from = append(from, s.mask(vcc))[:3]
		from[2].perLane = true
	case name == "mac_f32", name == "fmac_f32":
		from = append(from, in.to)
	case name == "bitop3_b32", name == "bitop3_b16":
		in.operation = truthTable(s.number("bitop3"))
	case name == "sub_u32":
		if _, clamps := s.take("clamp"); clamps {
			in.operation = func(a, b, _ uint64) uint64 { return a - min(a, b) }
		}
	case strings.HasPrefix(name, "pk_"):
		in.operation = s.packed(name)
	}
	if in.operation == nil {
		return nil
	}
	in.from = s.sources(from)
	s.selectParts(in)
	return in.run
}

//go:norace
func (in *vectorInstruction) run(w *wave) {
	for i := range in.from {
		w.gather(&in.from[i], &w.inputs[i])
	}
	flags := uint64(0)
	for left := w.active(); left != 0; left &= left - 1 {
		lane := bits.TrailingZeros64(left) & 63
		r := in.operation(w.inputs[0][lane], w.inputs[1][lane], w.inputs[2][lane])
		if in.flag != nil {
			flags |= in.flag(r, w.inputs[2][lane]) << lane
		}
		if in.to.dwords > 0 {
			w.v[in.to.register][lane] = uint32(r &^ in.to.cleared << in.to.shift)
		}
		if in.to.dwords > 1 {
			w.v[in.to.register+1][lane] = uint32(r >> 32)
		}
	}
	if in.flag != nil {
		w.set(in.flags, flags)
	}
}

var parts = map[string]struct{ shift, bits uint8 }{
	"BYTE_0": {0, 8}, "BYTE_1": {8, 8}, "BYTE_2": {16, 8}, "BYTE_3": {24, 8}, "WORD_0": {0, 16}, "WORD_1": {16, 16}, "DWORD": {0, 32},
}

// selectParts applies the modifiers of sub-dword addressing.
func (s *statement) selectParts(in *vectorInstruction) {
	for name, o := range map[string]*operand{"dst_sel": &in.to, "src0_sel": &in.from[0], "src1_sel": &in.from[1]} {
		if part, present := s.take(name); present {
			o.shift, o.cleared = parts[part].shift, o.cleared|math.MaxUint64<<parts[part].bits
		}
	}
	if s.modifiers["dst_unused"] == "UNUSED_PAD" {
		s.take("dst_unused")
	}
}

// packed returns an operation on two pairs of dwords, or nil.
func (s *statement) packed(name string) operation {
	shifts := func(modifier, usual string) (a, b uint8) {
		if halves, present := s.take(modifier); present {
			usual = halves
		}
		return 32 * (usual[1] - '0'), 32 * (usual[3] - '0')
	}
	lowA, lowB := shifts("op_sel", "[0,0]")
	if name == "pk_mov_b32" {
		return func(a, b, _ uint64) uint64 { return a>>lowA&math.MaxUint32 | b>>lowB<<32 }
	}
	if name != "pk_add_f32" && name != "pk_mul_f32" {
		return nil
	}
	highA, highB := shifts("op_sel_hi", "[1,1]")
	each := operations[strings.TrimPrefix(name, "pk_")]
	return func(a, b, _ uint64) uint64 { return each(a>>lowA, b>>lowB, 0) | each(a>>highA, b>>highB, 0)<<32 }
}

func decodeAcrossLanes(s *statement) action {
	o := s.operands
	lane := func(w *wave) int { return int(w.get(&o[2])) % w.lanes }
	switch s.name {
	case "v_readlane_b32":
		return func(w *wave) { w.set(o[0], uint64(w.v[o[1].register][lane(w)])) }
	case "v_writelane_b32":
		return func(w *wave) { w.v[o[0].register][lane(w)] = uint32(w.get(&o[1])) }
	case "v_readfirstlane_b32":
		return func(w *wave) { w.set(o[0], uint64(w.v[o[1].register][bits.TrailingZeros64(w.active())%64])) }
	}
	return nil
}

// both runs two instructions that were issued as one, so the second must not see what the first wrote to its destination.
func both(destination operand, first, second action) action {
	return func(w *wave) {
		to := &w.v[destination.register]
		before := *to
		first(w)
		after := *to
		*to = before
		second(w)
		*to = after
	}
}
