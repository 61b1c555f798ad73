package amdgpu

import "strings"

// What a scalar instruction leaves in SCC.
type condition uint8

const (
	unchanged condition = iota
	nonzero
	carry
	sumOverflows
	differenceOverflows
	tookFirst
	result
)

// conditions has those of the operations that are scalar instructions too.
var conditions = spelledOut(map[string]condition{
	"mov_b32 mov_b64 movk_i32 sext_i32_i16 cselect_b32 cselect_b64 brev_b32 bfm_b32":      unchanged,
	"add_u64 sub_u64 mul_i32 mulk_i32 mul_hi_u32 mul_u64":                                 unchanged,
	"add_f32 mul_f32 fmamk_f32 fmac_f32 trunc_f32 cvt_f32_u32 cvt_u32_f32 rcp_f32":        unchanged,
	"and_b32 and_b64 andn2_b32 andn2_b64 or_b32 or_b64 orn2_b32 orn2_b64 nor_b32 nor_b64": nonzero,
	"not_b32 not_b64 xor_b32 xor_b64 lshl_b32 lshl_b64 lshr_b32 lshr_b64 ashr_i32":        nonzero,
	"add_u32 addc_u32 sub_u32 subb_u32 lshl1_add_u32 lshl2_add_u32":                       carry,
	"ff1_i32_b32 ctz_i32_b32": unchanged,
	"bcnt1_i32_b32":           nonzero,
	"add_i32 addk_i32":        sumOverflows,
	"sub_i32":                 differenceOverflows,
	"min_u32 max_u32":         tookFirst,
})

// These have no vector form that works alike. A bit field's offset and width share an operand.
var (
	bitTests = map[string]operation{
		"bitcmp0_b32": func(a, b, _ uint64) uint64 { return ^a >> (b & 31) & 1 },
		"bitcmp1_b32": func(a, b, _ uint64) uint64 { return a >> (b & 31) & 1 },
	}
	bitFields = map[string]operation{
		"bfe_u32": func(a, b, _ uint64) uint64 { return a >> (b & 31) & (1<<(b>>16&127) - 1) },
		"bfe_i32": func(a, b, _ uint64) uint64 {
			spare := 64 - b>>16&127
			return uint64(signed(a) >> (b & 31) << spare >> spare)
		},
	}
)

type scalarInstruction struct {
	operation
	condition
	to       operand
	from     [3]operand
	readsSCC bool // as its third operand
}

func decodeScalar(s *statement) action {
	name, is := strings.CutPrefix(s.name, "s_")
	if !is || len(s.operands) < 2 {
		return nil
	}
	plain := strings.Replace(name, "_saveexec", "", 1)
	in := &scalarInstruction{operation: operations[plain], to: s.operands[0], from: s.sources(s.operands[1:])}
	in.condition, is = conditions[plain]
	switch compare, relation := comparisonNamed(name); {
	case strings.HasPrefix(name, "cmpk") && !strings.HasSuffix(name, "u32"): // whose constant would need its sign
		return nil
	case compare != nil:
		in.operation, in.condition, in.to, in.from = compare, result, named["null"], s.sources(append(s.operands, relation))
	case bitTests[name] != nil:
		in.operation, in.condition, in.to, in.from = bitTests[name], result, named["null"], s.sources(s.operands)
	case bitFields[name] != nil:
		in.operation, in.condition = bitFields[name], nonzero
	case !is:
		return nil
	case name != plain:
		return savingExec(in, s.mask(execMask))
	case name == "addk_i32", name == "mulk_i32":
		in.from = s.sources(s.operands)
	case name == "fmac_f32":
		in.from[2] = in.to
	}
	in.readsSCC = name == "addc_u32" || name == "subb_u32" || strings.HasPrefix(name, "cselect")
	return in.run
}

func savingExec(in *scalarInstruction, mask operand) action {
	saved := in.to
	in.to, in.from[1] = mask, mask
	return func(w *wave) {
		old := w.get(&mask)
		in.run(w)
		w.set(saved, old)
	}
}

//go:norace
func (in *scalarInstruction) run(w *wave) {
	a, b, c := w.get(&in.from[0]), w.get(&in.from[1]), w.get(&in.from[2])
	if in.readsSCC {
		c = bit(w.scc)
	}
	r := in.operation(a, b, c)
	w.set(in.to, r)
	switch in.condition {
	case nonzero:
		w.scc = w.get(&in.to) != 0
	case carry:
		w.scc = r>>32&1 != 0
	case sumOverflows:
		w.scc = int32((a^r)&((r-a)^r)) < 0
	case differenceOverflows:
		w.scc = int32((a^b)&(a^r)) < 0
	case tookFirst:
		w.scc = r != b
	case result:
		w.scc = r != 0
	}
}
