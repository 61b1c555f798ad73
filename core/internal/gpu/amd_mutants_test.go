package gpu_test

import (
	"cmp"
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/core/internal/gpu/kernel"
	"github.com/hetlink/hetlink/tests/amdgpu"
)

// mustFail looks for a run of keepsTheProtocol in which a mutant does wrong, while the kernel that it was made from does right.
func mustFail(t *testing.T, mutant, original *amdgpu.Kernel, among []scenario) {
	for _, s := range among {
		for seed := range s.seeds {
			if err := s.try(mutant, seed); err != nil {
				require.NoError(t, s.try(original, seed))
				t.Logf("seed %d, %v", seed, err)
				return
			}
		}
	}
	t.Error("nothing went wrong: either this is not needed, or the scenarios need more seeds")
}

var forScopes = []scenario{otherCall, shortRings, allReduces}

// weakenings take a scope bit or a cache instruction from all of the machine code: what matches becomes the replacement.
var weakenings = map[processor][][2]string{
	"gfx90a": {
		{`(flat_load_dwordx2.*) glc`, "$1"}, {`buffer_wbl2`, "s_nop 0"}, {`buffer_invl2`, "s_nop 0"}, {`buffer_wbinvl1_vol`, "s_nop 0"},
	},
	"gfx942": weakenings940, "gfx950": weakenings940,
	"gfx1011": {
		{`(flat_load.*) glc`, "$1"}, {`(flat_load.*) dlc`, "$1"},
		{`buffer_gl0_inv`, "s_nop 0"}, {`buffer_gl1_inv`, "s_nop 0"}, {`s_waitcnt_vscnt.*`, "s_nop 0"},
	},
	"gfx1100": {
		{`(flat_load.*) glc`, "$1"}, {`buffer_gl0_inv`, "s_nop 0"}, {`buffer_gl1_inv`, "s_nop 0"}, {`s_waitcnt_vscnt.*`, "s_nop 0"},
	},
	"gfx1201": {
		{`(flat_load.*)SYS`, "${1}DEV"}, {`(flat_store.*)SYS`, "${1}DEV"}, {`(flat_atomic.*)DEV`, "${1}SE"},
		{`(global_wb.*)SYS`, "${1}DEV"}, {`(global_inv.*)SYS`, "${1}DEV"}, {`(global_inv.*)DEV`, "${1}SE"}, {`s_wait_storecnt.*`, "s_nop 0"},
	},
}

var weakenings940 = [][2]string{
	{`(flat_load.*) sc0`, "$1"}, {`(flat_load.*) sc1`, "$1"}, {`(flat_store.*) sc0`, "$1"}, {`(flat_store.*) sc1`, "$1"},
	{`(buffer_wbl2) sc0`, "$1"}, {`(buffer_inv) sc0`, "$1"}, {`buffer_wbl2 sc1`, "buffer_wbl2 sc0"}, {`buffer_inv sc1`, "buffer_inv sc0"},
}

func needsEveryScope(t *testing.T, p processor, k *amdgpu.Kernel) {
	require.NoError(t, oneBlock.try(withoutDeviceScope(k), 0))
	for _, w := range weakenings[p] {
		t.Run(w[0], func(t *testing.T) {
			pattern := regexp.MustCompile(w[0])
			mutant, changed := k.Rewrite(func(text string) string { return pattern.ReplaceAllString(text, w[1]) })
			require.Positive(t, changed)
			mustFail(t, mutant, k, forScopes)
		})
	}
}

// What becomes of a fence.
const (
	kept = iota
	removed
	narrowed
)

// fence is one use of a macro in the kernel's source.
type fence struct {
	function, macro string
	nth             int // in its function
}

func (f fence) String() string { return fmt.Sprintf("%s %d in %s", f.macro, f.nth, f.function) }

var (
	fenceOrFunction = regexp.MustCompile(`(?m)\b(\w+_FENCE|BARRIER)\(\);|^(?:INLINE|OUTLINE|KERNEL) [^(]*?(\w+)\(`)

	// narrower has each fence with the next smaller scope.
	narrower = map[string]string{
		"SYSTEM_FENCE": "DEVICE_FENCE()", "EVERY_THREAD_FENCE": "DEVICE_FENCE()", "DEVICE_FENCE": `__builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "workgroup")`,
		"ACQUIRE_FENCE": `__builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "agent")`,
	}

	// guards has the scenarios in which a function's fences matter. For any other function all are tried.
	guards = map[string][]scenario{
		"is_cut": {lastWords}, "recall": {recalled}, "is_same_call": {otherCall}, "release": {shortRings}, "await_chunk": {shortRings}, "open_ring": {owedNotices},
		"report_instead": {noDeadlock, deadlock}, "claim": {sendsAndRecvs}, "is_last_block": {shortRings}, "conclude": {shortRings},
		"run_tasks": {allReduces}, "look_for_slot": {briefs}, "run_errands": {briefs}, "hetlink_kernel": {briefs},
	}
)

// withSwitches returns the kernel's source and its fences. In that source the ith fence has the fate that the C expression fate(i) has.
func withSwitches(t *testing.T, fate func(i int) string) (source string, fences []fence) {
	source = kernel.Main.Source()
	for _, name := range []string{"move.h", "fifo.h", "ring.h", "exchange.h", "ending.h", "brief.h", "launch.h"} {
		text, function, uses := string(must(os.ReadFile("kernel/"+name))(t)), "", map[fence]int{}
		require.Contains(t, source, text)
		source = strings.Replace(source, text, fenceOrFunction.ReplaceAllStringFunc(text, func(match string) string {
			m := fenceOrFunction.FindStringSubmatch(match)
			if function = cmp.Or(m[2], function); m[1] == "" {
				return match
			}
			f := fence{function: function, macro: m[1]}
			uses[f]++
			f.nth = uses[f]
			fences = append(fences, f)
			return fmt.Sprintf("switch (%s) { case %d: %s break; case %d: %s; }", fate(len(fences)-1), kept, match, narrowed, narrower[f.macro])
		}), 1)
	}
	return source, fences
}

// mutator returns a function that gives one fence a fate and keeps the others. A compilation for each would take a minute,
// so unless the test is a long one the fates are constants in one code object, which the compiler cannot see through.
func mutator(t *testing.T, p processor) (mutate func(t *testing.T, i, fate int) *amdgpu.Kernel, fences []fence) {
	const mark = "0x5eed"
	source, fences := withSwitches(t, func(i int) string {
		return fmt.Sprintf(`({ u32 fate; asm volatile("s_mov_b32 %%0, %s%04x" : "=s"(fate)); fate; })`, mark, i)
	})
	fateOf := func(i, chosen, fate int) string {
		if i != chosen {
			fate = kept
		}
		return fmt.Sprint(fate)
	}
	if isLong {
		return func(t *testing.T, chosen, fate int) *amdgpu.Kernel {
			source, _ := withSwitches(t, func(i int) string { return fateOf(i, chosen, fate) })
			return p.compile(t, source)
		}, fences
	}
	switched := p.compile(t, source)
	return func(t *testing.T, chosen, fate int) *amdgpu.Kernel {
		mutant, _ := switched.Rewrite(func(text string) string {
			if start, number, found := strings.Cut(text, mark); found {
				return start + fateOf(int(must(strconv.ParseUint(number, 16, 16))(t)), chosen, fate)
			}
			return text
		})
		return mutant
	}, fences
}

// isSpare says why a processor can do without a fence, or without its scope. Only the first three are left out on gfx942.
func (p processor) isSpare(f fence, fate int) (why string) {
	isRDNA := strings.HasPrefix(string(p), "gfx1")
	switch {
	case f.function == "advance" || f.function == "settle":
		return "on AMD's GPUs every thread has a wider fence on the other side of the barrier"
	case fate == removed && f == fence{"run_errands", "EVERY_THREAD_FENCE", 3}:
		return "a wave waits for its flat accesses before it uses the LDS again, and the first thread then writes the L2 back"
	case fate == narrowed && f == fence{"run_errands", "ACQUIRE_FENCE", 1}:
		return "the counts that it acquires are in the device's memory"
	case fate == narrowed && (p == "gfx1011" || p == "gfx1100") && f.macro != "DEVICE_FENCE":
		return "the device's scope and the system's have the same instructions"
	case fate == narrowed && p == "gfx90a" && f.macro == "EVERY_THREAD_FENCE":
		return "no result depends on it, and the device's scope has no instruction of its own for withoutDeviceScope"
	case isRDNA && f == fence{"is_last_block", "DEVICE_FENCE", 1}:
		return "it only releases, and the barrier before it has waited just as long"
	case (p == "gfx1011" || p == "gfx1100") && f.function == "conclude":
		return "nothing needs a write-back, and the barrier after it waits for the thread's stores"
	case fate == removed && isRDNA && f.macro == "EVERY_THREAD_FENCE" && f.nth == 2:
		return "the barrier after it waits for the wave's accesses too, and the first thread then writes the L2 back"
	}
	return ""
}

// withoutDeviceScope returns a kernel in which a fence of the device's scope is an unknown instruction. A launch of one block has none.
//
// This guards the scope of EVERY_THREAD_FENCE. No result depends on it, since the first thread's fences
// on the far side of each barrier reach the system, and act on the L2 that all of the block's waves use.
func withoutDeviceScope(k *amdgpu.Kernel) *amdgpu.Kernel {
	pattern := regexp.MustCompile(`^(buffer_(wbl2|inv) sc1|global_(wb|inv) scope:SCOPE_DEV)$`)
	k, _ = k.Rewrite(func(text string) string { return pattern.ReplaceAllString(text, "s_trap 2") })
	return k
}

var oneBlock = scenario{"one block", 4, 1, func(p *peers) {
	p.mostBlocks = 1
	p.allReduces()
	p.briefs()
}}

func needsEveryFence(t *testing.T, p processor) {
	mutate, fences := mutator(t, p)
	require.NotEmpty(t, fences)
	original := mutate(t, 0, kept)
	for i, f := range fences {
		among := guards[f.function]
		if among == nil {
			among = scenarios
		}
		for fate, verb := range []string{removed: "without", narrowed: "with a narrower"} {
			if fate == kept || (fate == narrowed && narrower[f.macro] == "") {
				continue
			}
			if why := p.isSpare(f, fate); why != "" {
				t.Logf("not tried %s %v: %s", verb, f, why)
				continue
			}
			t.Run(fmt.Sprint(verb, " ", f), func(t *testing.T) {
				if fate == narrowed && f.macro == "EVERY_THREAD_FENCE" {
					mustFail(t, withoutDeviceScope(mutate(t, i, fate)), withoutDeviceScope(original), []scenario{oneBlock})
				} else {
					mustFail(t, mutate(t, i, fate), original, among)
				}
			})
		}
	}
}
