package e2e

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

// program returns a command that needs a fetched package, if one is named. Its traffic stays on loopback.
func program(t testing.TB, needs, path string, env []string, args ...string) *exec.Cmd {
	needDep(t, needs)
	ctx, cancel := context.WithTimeout(t.Context(), 2*harness.Patience)
	t.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, path, args...)
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) } // a launcher then ends its ranks
	cmd.Env = slices.Concat(os.Environ(), []string{"HETLINK_IFNAME=lo", "HETLINK_DIR=" + harness.SocketDir(t), "CUDA_VISIBLE_DEVICES="}, env)
	return cmd
}

func needDep(t testing.TB, folder string) {
	if _, err := os.Stat(harness.Dep(folder)); err != nil && folder != "" {
		t.Skip("needs", harness.Dep(folder))
	}
}

func output(t testing.TB, cmd *exec.Cmd) string {
	t.Helper()
	var errors strings.Builder
	cmd.Stderr = &errors
	out, err := cmd.Output()
	require.NoError(t, err, "%s\n%s", out, errors.String())
	return string(out)
}

var portsTried atomic.Int32

// freePort stays below those that the kernel deals out, so that nothing takes it before the program that gets it.
// It leaves gaps, since each rank under HETLINK_METRICS takes the next port that is free.
func freePort(t testing.TB) string {
	const first, count, gap = 10_000, 22_000, 17
	for range count {
		port := fmt.Sprint(first + (os.Getpid()*997+gap*int(portsTried.Add(1)))%count)
		if listener, err := net.Listen("tcp", "127.0.0.1:"+port); err == nil {
			require.NoError(t, listener.Close())
			return port
		}
	}
	require.FailNow(t, "no port is free")
	return ""
}

var built = harness.Built

// raceOptions says where a library under the race detector leaves its reports.
var raceOptions = "GORACE=" + os.Getenv("GORACE")

// withServer returns the client's output.
func withServer(t testing.TB, port string, server, client *exec.Cmd) string {
	t.Helper()
	require.NoError(t, server.Start())
	number, _ := strconv.Atoi(port)
	require.Eventually(t, func() bool {
		sockets, _ := os.ReadFile("/proc/net/tcp")
		return strings.Contains(string(sockets), fmt.Sprintf(":%04X 00000000:0000 0A", number))
	}, harness.Patience, 10*time.Millisecond, "the server does not listen")
	table := output(t, client)
	require.NoError(t, server.Wait())
	return table
}

// sentIn adds up the bytes on a lane over every process that printed its metrics.
func sentIn(t testing.TB, metrics, lane string) (total int) {
	all := regexp.MustCompile(regexp.QuoteMeta(harness.SentOn(lane))+` (\d+)`).FindAllStringSubmatch(metrics, -1)
	require.NotEmpty(t, all, metrics)
	for _, found := range all {
		sent, err := strconv.Atoi(found[1])
		require.NoError(t, err)
		total += sent
	}
	return total
}

// nanosecondsIn reads the microseconds that row captures in a program's table.
func nanosecondsIn(t testing.TB, table string, row *regexp.Regexp) uint64 {
	found := row.FindStringSubmatch(table)
	require.NotNil(t, found, table)
	microseconds, err := strconv.ParseFloat(found[1], 64)
	require.NoError(t, err)
	return uint64(1000 * microseconds)
}
