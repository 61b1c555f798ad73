package kernel_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/core/internal/gpu/driver/drivertest"
	"github.com/hetlink/hetlink/core/internal/gpu/kernel"
)

// A rule says that one access comes right after another, with the fence in between if it names one.
type rule struct {
	from, fence, to string // from may be anything
	// The two also meet where they need no fence, or on a path that no launch takes.
	sometimes bool
}

// The flag protocol. NVIDIA's volatile loads keep their order, so ACQUIRE is nothing there.
var protocol = []rule{
	{from: "store tag", fence: "SYSTEM", to: "store filled"},
	{from: "store theirs", fence: "SYSTEM", to: "store mismatched"},
	{fence: "SYSTEM", to: "store owed signature"},
	{from: "store owed signature", fence: "SYSTEM", to: "store owed chunk"},
	{from: "load filled", fence: "SYSTEM", to: "load filled", sometimes: true},
	{from: "store awaited", fence: "SYSTEM", to: "load tag"},
	{from: "store moved", fence: "SYSTEM", to: "barrier"},
	{from: "barrier", to: "store done"},
	{from: "load claimed", to: "atomic claimed"},
	{from: "store aborted", fence: "EVERY_THREAD", to: "barrier", sometimes: true},
	{fence: "DEVICE", to: "atomic ended"},
	{from: "load ended", fence: "DEVICE", to: "load claimed", sometimes: true},
	{fence: "DEVICE", to: "atomic blocks_done"},
	{from: "atomic blocks_done", fence: "DEVICE", to: "load aborted", sometimes: true},
	{from: "barrier", fence: "EVERY_THREAD", to: "load slot", sometimes: true},
	{from: "load slot", fence: "EVERY_THREAD", to: "barrier"},
	{fence: "SYSTEM", to: "load recall size"},
	{fence: "SYSTEM", to: "store recalled"},
}

// barriers are two for each task, three in a brief launch, one at the end, and those that a packed tile passes.
const barriers = 2 + 3 + 1 + 10

// target is compiled code and what its GPUs need of it.
type target struct {
	fences   map[string][]string // the instructions for each of the kernel's fences
	barriers int
	rules    []rule // besides the protocol's
}

var nvidia = target{fences: map[string][]string{"SYSTEM": {"sys"}, "DEVICE": {"gl"}}, barriers: barriers}

func intel(f kernel.Family) target {
	t := target{barriers: barriers + 1, fences: map[string][]string{
		"DEVICE": {"evict.gpu"}, "EVERY_THREAD": {"evict.gpus"}, "SYSTEM": {"evict.gpus", "flushl3.gpu"}, "POLL": {"none.group"},
	}}
	if f == kernel.XeHPC {
		all := []string{"evict.gpus", "none.sysrel", "none.sysacq"}
		t.fences["SYSTEM"], t.fences["EVERY_THREAD"], t.fences["ACQUIRE"] = all, all, all[2:]
	}
	t.rules = []rule{
		{from: "barrier", fence: "EVERY_THREAD", to: "load slot"},
		{from: "load in wait_above", fence: "POLL", to: "load in wait_above"},
		{from: "load in wait_above", fence: "ACQUIRE", to: "load tag"},
		{from: "load in has_slot", fence: "ACQUIRE", to: "atomic claimed", sometimes: true},
		{from: "load in has_slot", fence: "ACQUIRE", to: "load tag", sometimes: true},
		{from: "barrier", fence: "ACQUIRE", to: "load aborted", sometimes: true},
		{from: "load in is_cut", fence: "ACQUIRE", to: "load in wait_above", sometimes: true},
	}
	return t
}

// check returns the rules that the code breaks.
func (t target) check(p program) (err error) {
	gaps, barriers := p.gaps(kernel.Name)
	if barriers != t.barriers {
		err = fmt.Errorf("%d barriers, and not %d", barriers, t.barriers)
	}
	for _, r := range slices.Concat(protocol, t.rules) {
		var fenced, open bool
		for _, g := range gaps {
			if g.to == r.to && (g.from == r.from || r.from == "") {
				has := g.has(t.fences[r.fence])
				fenced, open = fenced || has, open || !has
			}
		}
		if !fenced || open && !r.sometimes {
			err = errors.Join(err, fmt.Errorf("%q does not follow %q with fences %v in between", r.to, r.from, t.fences[r.fence]))
		}
	}
	return err
}

func fileWith(t *testing.T, content []byte) string {
	path := filepath.Join(t.TempDir(), "kernel")
	require.NoError(t, os.WriteFile(path, content, 0o600))
	return path
}

// checkSPIRV takes code for any family.
func checkSPIRV(t *testing.T, code []byte) (err error) {
	for _, f := range []kernel.Family{kernel.XeHPG, kernel.XeHPC} {
		text := run(t, drivertest.Dep(t, "llvm/bin/spirv-dis"), fileWith(t, f.Adapt(code)))
		err = errors.Join(err, intel(f).check(readSPIRV(text)))
	}
	return err
}

func contentOf(t *testing.T, path ...string) []byte {
	content, err := os.ReadFile(filepath.Join(path...))
	require.NoError(t, err)
	return content
}

func TestCompiledKernelsKeepTheFlagProtocol(t *testing.T) {
	require.NoError(t, nvidia.check(readPTX(kernel.Main.PTX())))
	for _, name := range spirvFiles {
		require.NoError(t, checkSPIRV(t, contentOf(t, name)), name)
	}
}

// countOf returns how many lines have all the parts.
func countOf(text string, parts ...string) (n int) {
	for line := range strings.Lines(text) {
		if !slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(line, part) }) {
			n++
		}
	}
	return n
}
