package kernel_test

import (
	"cmp"
	"regexp"
	"strconv"
	"strings"

	"github.com/hetlink/hetlink/core/internal/gpu/kernel"
)

// place is an offset into one of the structs of layout.h.
type place struct {
	in     string
	offset int
}

// words are those that the rules name.
var words = map[place]string{
	{"slot_header", 0}: "filled", {"slot_header", 8}: "tag", {"slot_header", 16}: "length", {"slot_header", 64}: "freed",
	{"status", 64}: "done", {"status", 80}: "mismatched", {"status", 96}: "theirs", {"status", 104}: "awaited", {"status", 120}: "moved",
	{"status", 168}: "owed chunk", {"status", 176}: "owed signature", {"status", 448}: "recall size", {"status", 456}: "recalled",
	{"state", 8}: "blocks_done", {"state", 16}: "ended", {"state", 24}: "aborted", {"state", 96}: "claimed",
}

func number(text string) int {
	n, _ := strconv.Atoi(text) // 0 for a register, or for nothing
	return n
}

var (
	ptxFunction = regexp.MustCompile(`^\.(?:func|visible \.entry) +(?:\(.*\) )?(\w+)\(`)
	ptxBranch   = regexp.MustCompile(`^(@\S+ )?bra\S*\s+(\S+);`)
	ptxCallee   = regexp.MustCompile(`^(_Z\w+), *$`)
	ptxSum      = regexp.MustCompile(`^add\.s64\s+(%\w+), (%\w+), (\S+);`)
	ptxParam    = regexp.MustCompile(`^ld\.param\.u64\s+(%\w+), \[(\S+)\]`)
	ptxAccess   = regexp.MustCompile(`^(ld\.volatile|st\.volatile|atom)(\S*)\s.*\[(%\w+)\+?(\d*)\]`)
	ptxStatus   = regexp.MustCompile(`^(` + kernel.Name + `_param_1|\w+P6status\w+_param_0)$`)
	ptxVerbs    = map[string]string{"ld.volatile": "load", "st.volatile": "store", "atom": "atomic"}
)

// readPTX sees only the accesses that pass the caches. It takes an address that comes from neither the state nor the status for a header's.
func readPTX(text string) program {
	p, function, registers := program{}, "", map[string]place{}
	placeOf := func(register, offset string) place {
		at := registers[register]
		return place{cmp.Or(at.in, "slot_header"), at.offset + number(offset)}
	}
	for line := range strings.Lines(text) {
		var s step
		line = strings.TrimSpace(line)
		if m := ptxFunction.FindStringSubmatch(line); m != nil {
			function, registers = m[1], map[string]place{}
		} else if m := ptxParam.FindStringSubmatch(line); m != nil && m[2] == kernel.Name+"_param_1+8" {
			registers[m[1]] = place{in: "state"}
		} else if m != nil && ptxStatus.MatchString(m[2]) {
			registers[m[1]] = place{in: "status"}
		} else if m := ptxSum.FindStringSubmatch(line); m != nil {
			registers[m[1]] = placeOf(m[2], m[3])
		} else if m := ptxBranch.FindStringSubmatch(line); m != nil {
			s.jumps, s.stops = m[2:], m[1] == ""
		} else if m := ptxCallee.FindStringSubmatch(line); m != nil {
			s.call = m[1]
		} else if m := ptxAccess.FindStringSubmatch(line); m != nil && !strings.Contains(m[2], ".cta") {
			if s.verb, s.word = ptxVerbs[m[1]], words[placeOf(m[3], m[4])]; strings.Contains(m[2], ".v2") {
				s.word = "slot"
			}
		} else if scope, found := strings.CutPrefix(line, "membar."); found {
			s.fence = strings.TrimSuffix(scope, ";")
		} else if strings.HasPrefix(line, "bar.sync") {
			s.verb = map[bool]string{true: "barrier", false: localBarrier}[strings.HasSuffix(line, "0;")]
		} else if s.leaves = line == "ret;"; strings.HasSuffix(line, ":") {
			s.label = strings.TrimSuffix(line, ":")
		}
		p[function] = append(p[function], s)
	}
	return p
}

// As in the table of LSC_FENCE in the documentation of Intel's compiler.
var (
	xeScopes = []string{"group", "local", "tile", "gpu", "gpus", "sysrel", "sysacq"}
	xeOps    = []string{"none", "evict", "invalidate", "discard", "clean", "flushl3"}

	xeVerbs = map[string]step{
		"load_global_ulong": {verb: "load"}, "load_global_ulong2": {verb: "load", word: "slot"},
		"store_global_ulong": {verb: "store"}, "store_global_ulong2": {verb: "store", word: "slot"},
		"atomic_add_global_ulong": {verb: "atomic"}, "atomic_cmpxchg_global_ulong": {verb: "atomic"},
	}
)

// spirvReader follows what spirv-dis prints.
type spirvReader struct {
	sizes   map[string]int      // of types, where all is made of words
	members map[string][]string // of structs
	types   map[string]string   // what a pointer points to, or an array holds
	places  map[string]place
}

func constant(id string) int { return number(id[strings.LastIndex(id, "_")+1:]) }

// chain follows the indices after the first from a pointer.
func (r spirvReader) chain(base string, indices []string) place {
	of := r.types[r.types[base]]
	at := cmp.Or(r.places[base], place{in: strings.TrimPrefix(of, "%struct_")})
	for _, index := range indices {
		if members := r.members[of]; members != nil {
			for _, member := range members[:constant(index)] {
				at.offset += r.sizes[member]
			}
			of = members[constant(index)]
		} else {
			of = r.types[of] // an array's first element stands for all
		}
	}
	return at
}

// call names an access by its word, or else by the function that peeks.
func (r spirvReader) call(caller, callee string, args []string) (s step) {
	builtin, isBuiltin := strings.CutPrefix(callee, "__builtin_IB_lsc_")
	switch {
	case builtin == "fence_global_untyped":
		return step{fence: xeOps[constant(args[1])] + "." + xeScopes[constant(args[0])]}
	case isBuiltin && args[len(args)-1] != "%uint_1": // cached
		return s
	case isBuiltin:
		s = xeVerbs[builtin]
		s.word = cmp.Or(s.word, words[r.places[args[0]]])
		return s
	case strings.HasPrefix(callee, "peek") || callee == "poke":
		if s.word = words[r.places[args[0]]]; s.word == "" && caller != "peek_pair" {
			s.word = "in " + caller
		}
	}
	s.call = callee
	return s
}

func readSPIRV(text string) program {
	r := spirvReader{map[string]int{"%ulong": 8}, map[string][]string{}, map[string]string{}, map[string]place{}}
	p, function := program{}, ""
	for line := range strings.Lines(text) {
		var s step
		var id string
		f := strings.Fields(line)
		if len(f) > 2 && f[1] == "=" {
			id, f = f[0], f[2:]
			r.types[id] = f[min(1, len(f)-1)]
		}
		switch f[0] {
		case "OpTypeStruct":
			r.members[id] = f[1:]
			for _, member := range f[1:] {
				r.sizes[id] += r.sizes[member]
			}
		case "OpTypeArray":
			r.sizes[id] = r.sizes[f[1]] * constant(f[2])
		case "OpTypePointer":
			r.types[id] = f[2]
		case "OpInBoundsPtrAccessChain":
			r.places[id] = r.chain(f[2], f[4:])
		case "OpGenericCastToPtr":
			r.places[id] = r.places[f[2]]
		case "OpFunction":
			function = id[1:]
		case "OpFunctionCall":
			s = r.call(function, f[2][1:], f[3:])
		case "OpControlBarrier":
			const globalMemory = 0x200
			s.verb = map[bool]string{true: "barrier", false: localBarrier}[constant(f[3])&globalMemory != 0]
		case "OpLabel":
			s.label = id
		case "OpBranch":
			s.jumps, s.stops = f[1:], true
		case "OpBranchConditional":
			s.jumps, s.stops = f[2:4], true
		case "OpSwitch":
			for i := 2; i < len(f); i += 2 {
				s.jumps, s.stops = append(s.jumps, f[i]), true
			}
		case "OpReturn", "OpReturnValue":
			s.leaves = true
		case "OpUnreachable":
			s.stops = true
		default:
			continue
		}
		p[function] = append(p[function], s)
	}
	return p
}
