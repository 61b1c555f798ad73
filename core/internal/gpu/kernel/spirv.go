package kernel

import (
	"bytes"
	"encoding/binary"
	"iter"
	"slices"
	"strings"
)

// SPIRVFlags keep the driver's compiler from taking addresses for 32-bit offsets.
const SPIRVFlags = "-ze-opt-greater-than-4GB-buffer-required"

// Family is the Intel GPUs that reach the host's memory in one way.
type Family int

const (
	// Portable is plain OpenCL. It is all that GPUs before Arc have, and they may cache a flag.
	Portable Family = iota
	// XeHPG is Arc A and Flex, and Meteor Lake's and Arrow Lake's. They have uncached accesses, but no system fence.
	XeHPG
	// XeHPC is Max, Arc B and everything later. They have both.
	XeHPC
)

// FamilyOf takes the first two numbers of a GPU's IP version.
func FamilyOf(architecture, release uint32) Family {
	switch version := 1000*architecture + release; {
	case version < 12_055:
		return Portable
	case version < 12_060, version >= 12_070 && version < 13_000:
		return XeHPG
	}
	return XeHPC
}

// callee returns the function that the family calls in place of one in opencl.h.
func (f Family) callee(name string) string {
	const builtin = "__builtin_IB_lsc_"
	switch {
	case f == Portable:
		return strings.Replace(name, builtin, "portable_", 1)
	case f == XeHPG && name == "l3_fence", f == XeHPC && name == "system_fence":
		return builtin + "fence_global_untyped"
	}
	return name
}

// Adapt returns a copy of the code with the family's calls. A branch would not do, since the
// compiler refuses what its GPU lacks before it optimises, and a file for each would make six.
func (f Family) Adapt(code []byte) []byte {
	const opName, opFunctionCall = 5, 57
	code = slices.Clone(code)
	names, ids := map[[4]byte]string{}, map[string][]byte{}
	for op, operands := range instructions(code) {
		switch op {
		case opName: // these come first
			name := string(bytes.TrimRight(operands[4:], "\x00"))
			names[[4]byte(operands)], ids[name] = name, operands[:4]
		case opFunctionCall:
			callee := operands[8:12]
			copy(callee, ids[f.callee(names[[4]byte(callee)])])
		}
	}
	return code
}

// instructions yields each one's opcode and operands.
func instructions(code []byte) iter.Seq2[uint16, []byte] {
	const header = 20
	return func(yield func(uint16, []byte) bool) {
		for rest := code[header:]; len(rest) > 0; {
			size := 4 * int(binary.LittleEndian.Uint16(rest[2:]))
			if !yield(binary.LittleEndian.Uint16(rest), rest[4:size]) {
				return
			}
			rest = rest[size:]
		}
	}
}
