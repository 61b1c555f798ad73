package kernel_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/core/internal/gpu/driver/drivertest"
	"github.com/hetlink/hetlink/core/internal/gpu/kernel"
	"github.com/hetlink/hetlink/tests/harness"
)

// mutation replaces some text at one place in a source file.
type mutation struct {
	file     string
	at       int
	old, new string
}

// removals has one mutation for each barrier in what all vendors share, and for each fence of the kinds that a pattern matches.
func removals(t *testing.T, kinds string) (all []mutation) {
	for _, file := range []string{"move.h", "fifo.h", "ring.h", "exchange.h", "ending.h", "brief.h", "launch.h"} {
		text := string(contentOf(t, file))
		for _, at := range regexp.MustCompile(`\b((`+kinds+`)_FENCE|BARRIER)\(\);`).FindAllStringIndex(text, -1) {
			all = append(all, mutation{file, at[0], text[at[0]:at[1]], ";"})
		}
	}
	return all
}

func replacements(t *testing.T, file string, pairs ...string) (all []mutation) {
	text := string(contentOf(t, file))
	for ; len(pairs) > 0; pairs = pairs[2:] {
		require.Equal(t, 1, strings.Count(text, pairs[0]), "%q in %s", pairs[0], file)
		all = append(all, mutation{file, strings.Index(text, pairs[0]), pairs[0], pairs[1]})
	}
	return all
}

// eachMutant makes a file from each of a vendor's mutations, and wants an error from check.
func eachMutant(t *testing.T, file string, mutations []mutation, check func(*testing.T, []byte) error) {
	drivertest.Dep(t, "llvm/bin/clang-15")
	for _, m := range mutations {
		text, dir := string(contentOf(t, m.file)), t.TempDir()
		t.Run(fmt.Sprintf("%s:%d %s", m.file, 1+strings.Count(text[:m.at], "\n"), m.old), func(t *testing.T) {
			t.Parallel()
			require.NoError(t, os.CopyFS(dir, os.DirFS(".")))
			require.NoError(t, os.WriteFile(filepath.Join(dir, m.file), []byte(text[:m.at]+m.new+text[m.at+len(m.old):]), 0o600))
			run(t, "make", "-C", harness.Root(), "-f", "build/kernels.mk", file, "KERNELS_FROM="+dir, "KERNELS_TO="+dir)
			err := check(t, contentOf(t, dir, file))
			require.Error(t, err, "no rule needs this")
			t.Log(err)
		})
	}
}

func TestAnyWeakerKernelIsNoticedForNVIDIA(t *testing.T) {
	mutations := replacements(t, "cuda.h",
		"__nvvm_membar_gl()", "__nvvm_membar_cta()",
		"__nvvm_membar_sys()", "__nvvm_membar_gl()",
		"return *(volatile u64 *)p", "return *p",
		"*(volatile u64 *)p = v", "*p = v",
		"ld.volatile.global", "ld.global",
		"atom.global.add", "atom.cta.global.add",
		"atom.global.cas", "atom.cta.global.cas")
	mutations = append(mutations, removals(t, "SYSTEM|DEVICE")...) // the others are nothing here
	eachMutant(t, "kernel.ptx", mutations, func(_ *testing.T, code []byte) error { return nvidia.check(readPTX(string(code))) })
}

func TestAnyWeakerKernelIsNoticedForIntel(t *testing.T) {
	mutations := replacements(t, "opencl.h",
		"FENCE(IN_GPU, EVICT)", "FENCE(IN_GROUP, EVICT)",
		"FENCE(IN_GPUS, EVICT)", "FENCE(IN_GPU, EVICT)",
		"IN_GPUS, EVICT", "IN_GPUS, KEEP",
		"system_fence(SYSTEM_RELEASE,", "system_fence(IN_GPUS,",
		"system_fence(SYSTEM_ACQUIRE,", "system_fence(IN_GPUS,",
		", l3_fence(IN_GPU, FLUSH_L3)", "",
		"FENCE(IN_GROUP, KEEP);", "",
		"0, n, UNCACHED", "0, n, 0",
		"to, UNCACHED", "to, 0",
		"u64 *)p, 0, UNCACHED", "u64 *)p, 0, 0",
		"0, v, UNCACHED", "0, v, 0",
		"ulong2 *)p, 0, UNCACHED", "ulong2 *)p, 0, 0")
	mutations = append(mutations, replacements(t, "launch.h", "barrier(CLK_LOCAL_MEM_FENCE);", "")...)
	mutations = append(mutations, removals(t, `\w+`)...)
	eachMutant(t, "kernel.spv", mutations, func(t *testing.T, code []byte) error {
		if os.Getenv("HETLINK_TEST_LONG") != "" { // the machine code must show it too
			require.Error(t, errors.Join(checkXe(t, "pvc", kernel.XeHPC.Adapt(code)), checkXe(t, "dg2-g10", kernel.XeHPG.Adapt(code))))
		}
		return checkSPIRV(t, code)
	})
}
