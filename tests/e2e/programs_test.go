package e2e

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

// program returns a command that needs a fetched package. Its traffic stays on loopback.
func program(t testing.TB, needs, path string, env []string, args ...string) *exec.Cmd {
	if _, err := os.Stat(harness.Dep(needs)); err != nil {
		t.Skip("needs", harness.Dep(needs))
	}
	ctx, cancel := context.WithTimeout(t.Context(), 2*harness.Patience)
	t.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, path, args...)
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) } // a launcher then ends its ranks
	cmd.Env = slices.Concat(os.Environ(), []string{"HETLINK_IFNAME=lo", "HETLINK_DIR=" + harness.SocketDir(t), "CUDA_VISIBLE_DEVICES="}, env)
	return cmd
}

func output(t testing.TB, cmd *exec.Cmd) string {
	t.Helper()
	var errors strings.Builder
	cmd.Stderr = &errors
	out, err := cmd.Output()
	require.NoError(t, err, "%s\n%s", out, errors.String())
	return string(out)
}

func freePort(t testing.TB) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	require.NoError(t, listener.Close())
	return fmt.Sprint(listener.Addr().(*net.TCPAddr).Port)
}
