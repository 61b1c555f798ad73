package amdgpu

import (
	"regexp"
	"strconv"
	"strings"
)

type instruction struct {
	text   string // as LLVM prints it
	dwords int
	do     action // nil until it first runs
}

type action func(*wave)

// statement is an instruction's text, taken apart. A decoder must use up its modifiers, so none is ignored unawares.
type statement struct {
	*Kernel
	text, name string
	operands   []operand
	modifiers  map[string]string
}

var (
	// Each generation has renamed something.
	oneSpelling = strings.NewReplacer(
		"_e32", "", "_e64", "", "_sdwa", "", "v_dual_", "v_", "v_s_", "s_", "_nc_", "_", "_not1", "n2", "v_mad_co_", "v_mad_",
		"s_add_co_ci", "s_addc", "s_sub_co_ci", "s_subb", "s_add_co", "s_add", "s_sub_co", "s_sub",
		"v_add_co_ci", "v_addc_co", "v_sub_co_ci", "v_subb_co", "v_subrev_co_ci", "v_subbrev_co",
		"ds_read2", "ds_load_2addr", "ds_write2", "ds_store_2addr", "ds_read", "ds_load", "ds_write", "ds_store",
		"_dwordx16", "_b512", "_dwordx8", "_b256", "_dwordx4", "_b128", "_dwordx3", "_b96", "_dwordx2", "_b64", "_dword", "_b32",
		"_ushort", "_u16", "_ubyte0", "_ubyte0", "_ubyte", "_u8", "_short", "_b16", "_byte", "_b8", "add_x2", "add_u64", "swap_x2", "swap_b64")

	// These only pace the pipeline, wait for what is immediate here, or tell the hardware where scratch memory is.
	idle = regexp.MustCompile(`^s_(nop|clause|delay_alu|waitcnt_depctr|set_inst_prefetch_distance|inst_prefetch|barrier_signal|` +
		`wait_(alu|dscnt|kmcnt|expcnt|samplecnt|bvhcnt)|setreg_b32 hwreg\(HW_REG_FLAT_SCR_..|sendmsg sendmsg\(MSG_DEALLOC_VGPRS)\b`)

	modifier = regexp.MustCompile(`^(?:(glc|slc|dlc|sc0|sc1|nt|clamp)|([a-z]\w+)[:(](.*?)\)?)$`)
)

func (k *Kernel) actionFor(text string) action {
	if k.actions[text] == nil {
		k.actions[text] = k.decode(text)
	}
	return k.actions[text]
}

func (k *Kernel) decode(text string) action {
	if idle.MatchString(text) {
		return func(*wave) {}
	}
	if first, second, dual := strings.Cut(text, " :: "); dual {
		return both(k.parse(first).operands[0], k.decode(first), k.decode(second))
	}
	s := k.parse(text)
	for _, decoder := range []func(*statement) action{decodeControl, decodeOrdering, decodeAccess, decodeScalar, decodeVector} {
		if do := decoder(s); do != nil && len(s.modifiers) == 0 {
			return do
		} else if do != nil {
			fail("unknown modifiers %v in %q", s.modifiers, text)
		}
	}
	fail("unknown instruction %q", text)
	return nil
}

func (k *Kernel) parse(text string) *statement {
	name, rest, _ := strings.Cut(text, " ")
	s := &statement{Kernel: k, text: text, name: oneSpelling.Replace(name), modifiers: map[string]string{}}
	for word := range strings.FieldsSeq(strings.ReplaceAll(rest, ", ", " ")) {
		if literal, is := strings.CutPrefix(word, "lit("); is { // a constant that could have been written shorter
			word = strings.TrimSuffix(literal, ")")
		}
		if m := modifier.FindStringSubmatch(word); m != nil {
			s.modifiers[m[1]+m[2]] = m[3]
		} else if o, ok := parseOperand(word, strings.HasSuffix(s.name, "64")); ok {
			s.operands = append(s.operands, o)
		} else {
			fail("unknown operand %s in %q", word, text)
		}
	}
	return s
}

// take uses up a modifier.
func (s *statement) take(name string) (value string, present bool) {
	value, present = s.modifiers[name]
	delete(s.modifiers, name)
	return value, present
}

// number takes a modifier that is 0 if it is absent.
func (s *statement) number(name string) uint64 {
	value, present := s.take(name)
	n, err := strconv.ParseInt(value, 0, 64)
	if present && err != nil {
		fail("%s is no number in %q", name, s.text)
	}
	return uint64(n)
}

// mask returns a register that has a bit for each lane.
func (s *statement) mask(register int) operand { return sgpr(register, s.lanes/32) }
