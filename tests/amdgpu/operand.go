package amdgpu

import (
	"math"
	"math/bits"
	"regexp"
	"strconv"
	"strings"
)

type operandKind uint8

const (
	absent operandKind = iota // written as "off"
	constant
	scalar
	vector
)

type operand struct {
	kind             operandKind
	register, dwords int
	value            uint64 // of a constant

	// A vector instruction gets value>>shift&^cleared^flipped, or with perLane its lane's bit.
	shift            uint8
	cleared, flipped uint64
	perLane          bool
}

func sgpr(register, dwords int) operand {
	return operand{kind: scalar, register: register, dwords: dwords}
}

var (
	named = map[string]operand{
		"vcc": sgpr(vcc, 2), "vcc_lo": sgpr(vcc, 1), "vcc_hi": sgpr(vcc+1, 1), "exec": sgpr(execMask, 2), "exec_lo": sgpr(execMask, 1), "exec_hi": sgpr(execMask+1, 1),
		"flat_scratch_lo": sgpr(102, 1), "flat_scratch_hi": sgpr(103, 1), "m0": sgpr(m0, 1), "off": {},
		"null": {kind: constant, register: null}, "src_shared_base": {kind: constant, value: ldsWindow},
	}
	registers = regexp.MustCompile(`^(s|v|ttmp)\[?(\d+)(?::(\d+)\])?$`)
)

// parseOperand is told whether a float has 64 bits. Integers come with their sign extended to that many.
func parseOperand(word string, wide bool) (o operand, ok bool) {
	sign := uint64(1) << 31
	if wide {
		sign = 1 << 63
	}
	if o, ok = named[word]; ok {
		return o, true
	}
	if m := registers.FindStringSubmatch(word); m != nil {
		first, _ := strconv.Atoi(m[2])
		last, _ := strconv.Atoi(m[3])
		if o = sgpr(first, max(last-first+1, 1)); m[1] == "v" {
			o.kind = vector
		} else if m[1] == "ttmp" {
			o.register += ttmp0
		}
		return o, true
	}
	if n, err := strconv.ParseInt(word, 0, 64); err == nil {
		return operand{kind: constant, value: uint64(n)}, true
	}
	if n, err := strconv.ParseUint(word, 0, 64); err == nil {
		return operand{kind: constant, value: n}, true
	}
	if f, err := strconv.ParseFloat(word, 64); err == nil && wide {
		return operand{kind: constant, value: math.Float64bits(f)}, true
	} else if err == nil {
		return operand{kind: constant, value: single(float32(f))}, true
	}
	if rest, negated := strings.CutPrefix(word, "-"); negated {
		o, ok = parseOperand(rest, wide)
		o.flipped = sign
	} else if strings.HasPrefix(word, "|") {
		o, ok = parseOperand(strings.Trim(word, "|"), wide)
		o.cleared = sign
	}
	return o, ok
}

// sources returns three operands, of which some may be absent. Constants are cut to the instruction's width.
func (s *statement) sources(operands []operand) (three [3]operand) {
	copy(three[:], operands)
	for i := range three {
		if !strings.HasSuffix(s.name, "64") && (s.name != "v_mad_u64_u32" || i != 2) && !three[i].perLane {
			three[i].value &= math.MaxUint32
		}
	}
	return three
}

// get returns an operand that is the same in every lane.
//
//go:norace
func (w *wave) get(o *operand) uint64 {
	switch {
	case o.kind != scalar:
		return o.value
	case o.dwords == 1:
		return uint64(w.s[o.register])
	}
	return uint64(w.s[o.register+1])<<32 | uint64(w.s[o.register])
}

//go:norace
func (w *wave) set(o operand, value uint64) {
	if w.s[o.register] = uint32(value); o.dwords == 2 {
		w.s[o.register+1] = uint32(value >> 32)
	}
}

// gather reads an operand for the lanes up to the last active one.
//
//go:norace
func (w *wave) gather(o *operand, into *[64]uint64) {
	values := into[:bits.Len64(w.active())]
	switch value := w.get(o); {
	case o.perLane:
		for lane := range values {
			values[lane] = value >> lane & 1
		}
	case o.kind != vector:
		for lane := range values {
			values[lane] = value
		}
	case o.dwords == 1:
		for lane, low := range w.v[o.register][:len(values)] {
			values[lane] = uint64(low)
		}
	default:
		for lane, low := range w.v[o.register][:len(values)] {
			values[lane] = uint64(w.v[o.register+1][lane])<<32 | uint64(low)
		}
	}
	if uint64(o.shift)|o.cleared|o.flipped != 0 {
		for lane := range values {
			values[lane] = values[lane]>>o.shift&^o.cleared ^ o.flipped
		}
	}
}
