package amdgpu

import (
	"cmp"
	"math"
	"math/bits"
	"regexp"
	"strings"
)

// operation gets its operands zero-extended. Its result is cut to the destination's width, so bit 32 can be a carry.
type operation func(a, b, c uint64) uint64

func f32(x uint64) float32    { return math.Float32frombits(uint32(x)) }
func f64(x uint64) float64    { return math.Float64frombits(x) }
func single(f float32) uint64 { return uint64(math.Float32bits(f)) }
func signed(x uint64) int64   { return int64(int32(x)) }

func bit(set bool) uint64 {
	if set {
		return 1
	}
	return 0
}

// operations are named without s_ or v_. A name with several spellings lists them all.
var operations = spelledOut(map[string]operation{
	"mov_b32 mov_b64":         func(a, _, _ uint64) uint64 { return a },
	"movk_i32 sext_i32_i16":   func(a, _, _ uint64) uint64 { return uint64(int16(a)) },
	"cndmask_b32":             func(a, b, c uint64) uint64 { return a&(c-1) | b&-c },
	"cselect_b32 cselect_b64": func(a, b, c uint64) uint64 { return a&-c | b&(c-1) },
	"add_u16 add_u32 add_i32 add_u64 add_co_u32 add3_u32": func(a, b, c uint64) uint64 { return a + b + c },
	"addc_u32 addc_co_u32":                                func(a, b, c uint64) uint64 { return a + b + c },
	"sub_u32 sub_i32 sub_u64 sub_co_u32":                  func(a, b, _ uint64) uint64 { return a - b },
	"subb_u32 subb_co_u32":                                func(a, b, c uint64) uint64 { return a - b - c },
	"subrev_u32 subrev_co_u32 subbrev_co_u32":             func(a, b, c uint64) uint64 { return b - a - c },
	"mul_i32 mul_lo_u32 mul_u64 mad_u64_u32":              func(a, b, c uint64) uint64 { return a*b + c },
	"mul_u32_u24 mad_u32_u24":                             func(a, b, c uint64) uint64 { return (a&0xffffff)*(b&0xffffff) + c },
	"mul_hi_u32":                                          func(a, b, _ uint64) uint64 { return a * b >> 32 },
	"addk_i32":                                            func(a, b, _ uint64) uint64 { return a + uint64(int16(b)) },
	"mulk_i32":                                            func(a, b, _ uint64) uint64 { return a * uint64(int16(b)) },
	"min_u32":                                             func(a, b, _ uint64) uint64 { return min(a, b) },
	"max_u32":                                             func(a, b, _ uint64) uint64 { return max(a, b) },
	"min3_u32":                                            func(a, b, c uint64) uint64 { return min(a, b, c) },
	"max3_u32":                                            func(a, b, c uint64) uint64 { return max(a, b, c) },

	"not_b32 not_b64":                  func(a, _, _ uint64) uint64 { return ^a },
	"and_b32 and_b64":                  func(a, b, _ uint64) uint64 { return a & b },
	"andn2_b32 andn2_b64":              func(a, b, _ uint64) uint64 { return a &^ b },
	"or_b32 or_b64 or3_b32":            func(a, b, c uint64) uint64 { return a | b | c },
	"orn2_b32 orn2_b64":                func(a, b, _ uint64) uint64 { return a | ^b },
	"nor_b32 nor_b64":                  func(a, b, _ uint64) uint64 { return ^(a | b) },
	"xor_b32 xor_b64 xor3_b32":         func(a, b, c uint64) uint64 { return a ^ b ^ c },
	"and_or_b32":                       func(a, b, c uint64) uint64 { return a&b | c },
	"brev_b32 bfrev_b32":               func(a, _, _ uint64) uint64 { return bits.Reverse64(a) >> 32 },
	"bfm_b32":                          func(a, b, _ uint64) uint64 { return (1<<(a&31) - 1) << (b & 31) },
	"bfi_b32":                          func(a, b, c uint64) uint64 { return a&b | ^a&c },
	"bfe_u32":                          func(a, b, c uint64) uint64 { return a >> (b & 31) & (1<<(c&31) - 1) },
	"bfe_i32":                          func(a, b, c uint64) uint64 { return uint64(signed(a) >> (b & 31) << (64 - c&31) >> (64 - c&31)) },
	"ffbh_u32 clz_i32_u32":             func(a, _, _ uint64) uint64 { return uint64(bits.LeadingZeros32(uint32(a))) | -bit(a == 0) },
	"ffbl_b32 ff1_i32_b32 ctz_i32_b32": func(a, _, _ uint64) uint64 { return uint64(bits.TrailingZeros32(uint32(a))) | -bit(a == 0) },
	"bcnt1_i32_b32":                    func(a, _, _ uint64) uint64 { return uint64(bits.OnesCount32(uint32(a))) },
	"xad_u32":                          func(a, b, c uint64) uint64 { return (a ^ b) + c },
	"perm_b32":                         permute,

	"lshl_b32 lshl_or_b32": func(a, b, c uint64) uint64 { return a<<(b&31) | c },
	"lshl_b64":             func(a, b, _ uint64) uint64 { return a << (b & 63) },
	"lshr_b32":             func(a, b, _ uint64) uint64 { return a >> (b & 31) },
	"lshr_b64":             func(a, b, _ uint64) uint64 { return a >> (b & 63) },
	"ashr_i32":             func(a, b, _ uint64) uint64 { return uint64(signed(a) >> (b & 31)) },
	"lshlrev_b16":          func(a, b, _ uint64) uint64 { return b << (a & 15) & 0xffff },
	"lshlrev_b32":          func(a, b, _ uint64) uint64 { return b << (a & 31) },
	"lshlrev_b64":          func(a, b, _ uint64) uint64 { return b << (a & 63) },
	"lshrrev_b16":          func(a, b, _ uint64) uint64 { return b & 0xffff >> (a & 15) },
	"lshrrev_b32":          func(a, b, _ uint64) uint64 { return b >> (a & 31) },
	"lshrrev_b64":          func(a, b, _ uint64) uint64 { return b >> (a & 63) },
	"ashrrev_i32":          func(a, b, _ uint64) uint64 { return uint64(signed(b) >> (a & 31)) },
	"ashrrev_i64":          func(a, b, _ uint64) uint64 { return uint64(int64(b) >> (a & 63)) },
	"alignbit_b32":         func(a, b, c uint64) uint64 { return (a<<32 | b) >> (c & 31) },
	"add_lshl_u32":         func(a, b, c uint64) uint64 { return (a + b) << (c & 31) },
	"lshl_add_u32":         func(a, b, c uint64) uint64 { return a<<(b&31) + c },
	"lshl1_add_u32":        func(a, b, _ uint64) uint64 { return withCarry(a<<1 + b) },
	"lshl2_add_u32":        func(a, b, _ uint64) uint64 { return withCarry(a<<2 + b) },
	"lshl_add_u64":         func(a, b, c uint64) uint64 { return a<<(b&7) + c },

	"add_f32":               func(a, b, _ uint64) uint64 { return single(f32(a) + f32(b)) },
	"mul_f32":               func(a, b, _ uint64) uint64 { return single(f32(a) * f32(b)) },
	"add_f64":               func(a, b, _ uint64) uint64 { return math.Float64bits(f64(a) + f64(b)) },
	"mul_f64":               func(a, b, _ uint64) uint64 { return math.Float64bits(f64(a) * f64(b)) },
	"trunc_f32":             func(a, _, _ uint64) uint64 { return single(float32(math.Trunc(float64(f32(a))))) },
	"cvt_f32_u32":           func(a, _, _ uint64) uint64 { return single(float32(a)) },
	"cvt_f32_ubyte0":        func(a, _, _ uint64) uint64 { return single(float32(a & 0xff)) },
	"cvt_u32_f32":           saturate,
	"rcp_f32 rcp_iflag_f32": func(a, _, _ uint64) uint64 { return single(1 / f32(a)) },
	// The compiler uses these only to divide integers, which corrects their last place.
	"mad_f32 mac_f32 madmk_f32":  func(a, b, c uint64) uint64 { return single(float32(f32(a)*f32(b)) + f32(c)) },
	"fma_f32 fmac_f32 fmamk_f32": func(a, b, c uint64) uint64 { return single(float32(float64(f32(a))*float64(f32(b)) + float64(f32(c)))) },
})

func spelledOut[T any](table map[string]T) map[string]T {
	each := map[string]T{}
	for names, value := range table {
		for name := range strings.FieldsSeq(names) {
			each[name] = value
		}
	}
	return each
}

func withCarry(sum uint64) uint64 { return sum | bit(sum > math.MaxUint32)<<32 }

func saturate(a, _, _ uint64) uint64 {
	if f := float64(f32(a)); f > 0 {
		return uint64(min(f, math.MaxUint32))
	}
	return 0
}

// permute picks each byte of the result from those of a and b, from their signs, or as all zeros or all ones.
func permute(a, b, selectors uint64) (result uint64) {
	both := a<<32 | b
	for at := 0; at < 32; at += 8 {
		switch selector := selectors >> at & 0xff; {
		case selector < 8:
			result |= both >> (8 * selector) & 0xff << at
		case selector < 12:
			result |= both >> (16*(selector-8) + 15) & 1 * 0xff << at
		case selector > 12:
			result |= 0xff << at
		}
	}
	return result
}

// truthTable returns the bitwise function of three operands that has this table.
func truthTable(table uint64) operation {
	return func(a, b, c uint64) (result uint64) {
		for row := range uint64(8) {
			result |= -(table >> row & 1) & (a ^ (row>>2 - 1)) & (b ^ (row>>1&1 - 1)) & (c ^ (row&1 - 1))
		}
		return result
	}
}

// The outcomes of a comparison. A relation is the set of those for which it holds.
const (
	less = 1 << iota
	equal
	greater
	unordered
)

var (
	comparison = regexp.MustCompile(`^cmp[xk]?_([a-z]+)_([uif]\d\d)$`)
	relations  = map[string]uint64{
		"lt": less, "eq": equal, "le": less | equal, "gt": greater, "lg": less | greater, "ne": less | greater, "ge": greater | equal,
		"o": less | equal | greater, "u": unordered, "neq": unordered | less | greater, "nlt": unordered | greater | equal,
		"ngt": unordered | less | equal, "nle": unordered | greater, "nge": unordered | less,
	}
	outcomes = map[string]operation{
		"u16": func(a, b, holds uint64) uint64 { return relate(uint16(a), uint16(b), holds) },
		"u32": relate[uint64],
		"u64": relate[uint64],
		"i16": func(a, b, holds uint64) uint64 { return relate(int16(a), int16(b), holds) },
		"i32": func(a, b, holds uint64) uint64 { return relate(int32(a), int32(b), holds) },
		"i64": func(a, b, holds uint64) uint64 { return relate(int64(a), int64(b), holds) },
		"f32": func(a, b, holds uint64) uint64 { return relate(f32(a), f32(b), holds) },
		"f64": func(a, b, holds uint64) uint64 { return relate(f64(a), f64(b), holds) },
	}
)

func relate[T cmp.Ordered](a, b T, holds uint64) uint64 {
	switch {
	case a < b:
		return bit(holds&less != 0)
	case a == b:
		return bit(holds&equal != 0)
	case a > b:
		return bit(holds&greater != 0)
	}
	return bit(holds&unordered != 0)
}

// comparisonNamed returns nil, or an operation and the third operand that it needs.
func comparisonNamed(name string) (operation, operand) {
	m := comparison.FindStringSubmatch(name)
	if m == nil || relations[m[1]] == 0 {
		return nil, operand{}
	}
	return outcomes[m[2]], operand{kind: constant, value: relations[m[1]]}
}
