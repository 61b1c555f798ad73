// Package drivertest checks our declarations of a driver against the vendor's header, and loads simulated NICs.
package drivertest

import (
	"debug/elf"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/core/internal/gpu/driver"
	"github.com/hetlink/hetlink/tests/harness"
)

// Dep returns the path of something that `make test` fetches, or skips the test.
func Dep(t *testing.T, path string) string {
	t.Helper()
	full := harness.Dep(path)
	if _, err := os.Stat(full); err != nil {
		t.Skipf("needs .deps/%s", path)
	}
	return full
}

// Check compiles a call to each function, with warnings for any argument of
// the wrong kind or width, and asserts the value of each C expression. The
// prelude declares h if a function takes a handle.
func Check(t *testing.T, prelude string, funcs []*driver.Func, values map[string]uintptr, flags ...string) {
	t.Helper()
	source := prelude + "\nvoid check(void *p, unsigned char i, unsigned long l) {\n"
	for _, f := range funcs {
		source += fmt.Sprintf("(void)%s(%s);\n", f.Name, strings.Join(strings.Split(f.Params, ""), ", "))
	}
	for expression, value := range values {
		source += fmt.Sprintf("_Static_assert(%s == %d, %[1]q);\n", expression, value)
	}
	cc := exec.Command("cc", append(flags, "-fsyntax-only", "-Wconversion", "-Werror", "-Wno-deprecated-declarations", "-xc", "-")...)
	cc.Stdin = strings.NewReader(source + "}\n")
	out, err := cc.CombinedOutput()
	require.NoError(t, err, string(out))
}

// Exports checks that a vendor's library has every function.
func Exports(t *testing.T, path string, funcs []*driver.Func) {
	t.Helper()
	library, err := elf.Open(path)
	require.NoError(t, err)
	defer func() { require.NoError(t, library.Close()) }()
	symbols, err := library.DynamicSymbols()
	require.NoError(t, err)
	for _, f := range funcs {
		require.True(t, slices.ContainsFunc(symbols, func(s elf.Symbol) bool { return s.Name == f.Name }), f.Name)
	}
}

// UseNICs gives what is opened next a simulated machine with a NIC for each address, unless the test runs on Soft-RoCE.
func UseNICs(t testing.TB, addresses ...string) {
	if harness.InGuest() {
		return
	}
	require.NotNil(t, driver.Load(harness.SimVerbs(t)))
	machine := harness.NewSysfs(t)
	for i, address := range addresses {
		machine.NIC(fmt.Sprint("sim", i), address, "")
	}
	t.Setenv("SIM_SYSFS", machine.Root)
}
