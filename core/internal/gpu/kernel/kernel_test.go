package kernel_test

import (
	"crypto/sha256"
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/driver/drivertest"
	"github.com/hetlink/hetlink/core/internal/gpu/kernel"
)

func TestPTXIsFresh(t *testing.T) {
	first, _, _ := strings.Cut(kernel.PTX, "\n")
	require.Contains(t, first, fmt.Sprintf("%x", sha256.Sum256([]byte(kernel.Source))), "run make kernels")
}

func TestArgumentsHaveGosSizes(t *testing.T) {
	for i, size := range []uintptr{unsafe.Sizeof(gpu.Plan{}), unsafe.Sizeof(kernel.Wiring{})} {
		require.Contains(t, kernel.PTX, fmt.Sprintf("%s_param_%d[%d]", kernel.Name, i, size))
	}
}

func TestPTXAssembles(t *testing.T) {
	ptxas := drivertest.Dep(t, "ptxas/bin/ptxas")
	for _, arch := range []string{"sm_75", "sm_90", "sm_120"} {
		out, err := exec.Command(ptxas, "-arch", arch, "-o", filepath.Join(t.TempDir(), "cubin"), "ring.ptx").CombinedOutput()
		require.NoError(t, err, string(out))
	}
}
