package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

const newestNet = 12

func netPlugin(host string) string {
	return filepath.Join(filepath.Dir(harness.Preload()), "lib"+host+"-net-hetlink.so")
}

// netEnd is what one process of tests/nethost printed.
type netEnd struct {
	out string
	err error
}

// netHosts returns a scenario's sender and receiver. Odd versions use RCCL's name for the library.
func (j *job) netHosts(scenario string, version int) (hosts [2]*exec.Cmd) {
	folder, host := j.TempDir(), "nccl"
	if version%2 == 1 && scenario != "tuner" { // RCCL keeps its own
		host = "rccl"
	}
	for i, role := range []string{"send", "receive"} {
		argv := slices.Concat(j.options.Wrapper, []string{
			filepath.Join(harness.Root(), "out/nethost"), netPlugin(host), strconv.Itoa(version), scenario, role, folder,
		})
		hosts[i] = exec.Command(argv[0], argv[1:]...)
		hosts[i].Env = slices.Concat([]string{"NCCL_SOCKET_IFNAME==lo", "NCCL_DEBUG=WARN", "HETLINK_DIR=" + j.options.Dir, raceOptions}, j.options.Env)
	}
	return hosts
}

func (j *job) startNet(scenario string, version int) (ends [2]netEnd) {
	var running sync.WaitGroup
	for i, cmd := range j.netHosts(scenario, version) {
		running.Go(func() {
			out, err := cmd.CombinedOutput()
			ends[i] = netEnd{string(out), err}
		})
	}
	running.Wait()
	return ends
}

func (j *job) net(scenario string, version int) (ends [2]netEnd) {
	j.Helper()
	ends = j.startNet(scenario, version)
	for _, end := range ends {
		require.NoError(j, end.err, "sender:\n%s\nreceiver:\n%s", ends[0].out, ends[1].out)
	}
	return ends
}

// lines returns what follows the prefix on each line that has it.
func (e netEnd) lines(prefix string) (found []string) {
	for line := range strings.Lines(e.out) {
		if rest, ok := strings.CutPrefix(strings.TrimSpace(line), prefix); ok {
			found = append(found, strings.TrimSpace(rest))
		}
	}
	return found
}

func (e netEnd) total(prefix string) (total int) {
	for _, number := range e.lines(prefix) {
		n, _ := strconv.Atoi(number)
		total += n
	}
	return total
}

// netCarried checks that hetlink counted exactly the bytes that the host moved, and logged no error.
func (j *job) netCarried(ends [2]netEnd, lane string) {
	j.Helper()
	for i, metric := range []string{"sent", "received"} {
		require.Positive(j, ends[i].total("moved"))
		require.Equal(j, ends[i].total("moved"), ends[i].total(fmt.Sprintf("hetlink_%s_bytes_total{lane=%q}", metric, lane)))
		require.Contains(j, ends[i].out, "on lane "+lane)
		require.Empty(j, ends[i].lines("WARN"))
	}
}

// failedOnce expects one error code and one log line.
func (j *job) failedOnce(end netEnd, code int, message string) {
	j.Helper()
	require.NoError(j, end.err, end.out)
	require.Equal(j, []string{strconv.Itoa(code)}, end.lines("code"), end.out)
	require.Len(j, end.lines("WARN"), 1, end.out)
	require.Regexp(j, message, end.lines("WARN")[0])
	require.Len(j, regexp.MustCompile(message).FindAllString(end.out, -1), 1, end.out)
}

func eachNet(t *testing.T, oldest int, test func(j *job, lane string, version int)) {
	for version := oldest; version <= newestNet; version++ {
		t.Run(fmt.Sprint("v", version), func(t *testing.T) {
			eachLane(t, func(j *job, lane string) { test(j, lane, version) })
		})
	}
}

func TestNetLayoutsArePinned(t *testing.T) {
	table, err := os.ReadFile("testdata/net_layout.txt")
	require.NoError(t, err)
	source := `#include "../../nccl-net/shim/abi.h"` + "\n"
	structs := netEnd{out: string(table)}.lines("net_")
	require.Len(t, structs, 2*(newestNet-5)+2)
	for _, line := range structs {
		fields := strings.Fields(line)
		source += fmt.Sprintf("_Static_assert(sizeof(struct net_%s) == %s, \"size\");\n", fields[0], fields[1])
		for _, field := range fields[2:] {
			name, offset, _ := strings.Cut(field, "=")
			source += fmt.Sprintf("_Static_assert(offsetof(struct net_%s, %s) == %s, \"%[1]s %[2]s\");\n", fields[0], name, offset)
		}
	}
	cc := exec.Command("cc", "-fsyntax-only", "-xc", "-")
	cc.Stdin = strings.NewReader(source)
	out, err := cc.CombinedOutput()
	require.NoError(t, err, string(out))
}

func TestNetCarriesRandomTrafficBeforeAndAfterAReload(t *testing.T) {
	t.Parallel()
	eachNet(t, 6, func(j *job, lane string, version int) { j.netCarried(j.net("reload", version), lane) })
}

func TestNetPrefersSharedMemoryAndFallsBack(t *testing.T) {
	j := newJob(t)
	j.netCarried(j.net("hasty", newestNet), "shm")
	j.options.Wrapper = []string{"sh", "-c", `HETLINK_DIR=$HETLINK_DIR/$4 exec "$0" "$@"`}
	j.netCarried(j.net("hasty", newestNet), "tcp")
}

func TestNetFlagsNeverOvertakeTheirData(t *testing.T) {
	for _, version := range []int{8, newestNet} { // without NCCL's hint, and with it
		eachLane(t, func(j *job, lane string) { j.netCarried(j.net("lines", version), lane) })
	}
}

func TestNetCarriesOver2GiB(t *testing.T) {
	t.Parallel()
	lanes := []string{"tcp"}
	if thorough {
		lanes = append(lanes, "shm")
	}
	onLanes(t, lanes, func(j *job, lane string) {
		j.netCarried(j.net("huge", map[string]int{"tcp": 9, "shm": newestNet}[lane]), lane)
	})
}

func TestNetSendThatDoesNotFitFailsBothEnds(t *testing.T) {
	for scenario, message := range map[string]string{
		"oversize":       "1048576 bytes was sent to a receive of 1000",
		"oversize_small": "9 bytes was sent to a receive of 8",
		"wrong_tag":      `tag 0 was sent to a receive that has no free buffer for it, of tags \[1 2\]`,
	} {
		eachNet(t, 11, func(j *job, _ string, version int) {
			for _, end := range j.net(scenario, version) {
				j.failedOnce(end, invalidUsage, message)
			}
		})
	}
}

func TestNetLostPeerIsNamed(t *testing.T) {
	for victim, scenario := range []string{"killed_sender", "killed_receiver"} {
		eachLane(t, func(j *job, lane string) {
			peer := map[string]string{"shm": `process \d+ on this host`, "tcp": `127.0.0.1:\d+`}[lane]
			j.failedOnce(j.startNet(scenario, newestNet)[1-victim], remoteError, peer+": lost on lane "+lane+": connection closed")
		})
	}
}

func TestNetErrorsShowWithoutNCCLDebug(t *testing.T) {
	for _, end := range newJob(t, "NCCL_DEBUG=").net("oversize", newestNet) {
		require.Len(t, end.lines("hetlink: "), 1)
	}
}

func TestNetClosesWithRequestsInFlight(t *testing.T) {
	eachLane(t, func(j *job, _ string) {
		for _, end := range j.net("close_in_flight", newestNet) {
			require.Len(j, end.lines("moved"), 3, "later connections work")
		}
	})
}

func TestNetRefusesBadInput(t *testing.T) {
	eachNet(t, 6, func(j *job, _ string, version int) {
		for i, end := range j.net("bad_input", version) {
			require.Equal(j, []string{"4", "4", "5", "4", "4", "4", "4"}, end.lines("code"))
			messages := []string{
				"handle was not made by hetlink", "handle is damaged", "nobody listens", "no device 99", "only host memory",
				[]string{"-1 bytes", "1 to 8 buffers, not 9"}[i], "8 bytes at 0x0",
			}
			require.Len(j, end.lines("WARN"), len(messages))
			for k, line := range end.lines("WARN") {
				require.Contains(j, line, messages[k])
			}
		}
	})
}

func TestNetMarksTheSendersSockets(t *testing.T) {
	for version := 10; version <= newestNet; version++ {
		require.Equal(t, []string{"some"}, newJob(t, "HETLINK_LANES=tcp").net("traffic_class", version)[0].lines("marked"))
	}
}

func TestNetDevicesAreTheChosenInterfaces(t *testing.T) {
	eachNet(t, 6, func(j *job, _ string, version int) {
		speed := map[bool]string{false: "4000", true: "8000"}[version >= 9 && version%2 == 0] // with the tuner
		lo := "lo speed " + speed + " path none members " + map[bool]string{false: "0", true: "1"}[version >= 9]
		want := []string{lo, lo}
		if version >= 9 {
			want = append(want, lo) // a virtual device, until the reload
		}
		require.Equal(j, want, j.net("devices", version)[0].lines("device "))
	})
}

func TestNetTunerGivesSmallCollectivesFewerChannels(t *testing.T) {
	for _, version := range []int{9, 10} { // with tuners 3 and 4
		require.Equal(t, []string{ // at 16, 32, 64, 2,048, 4,096, 8,191 and 8,192 KiB
			"two ranks: T0 T2 R2 R2 R4 R7 R0",
			"only a tree: T0 T2 T2 T2 T4 T7 T0",
			"more ranks: T0 T2 T2 T2 T4 T7 T0",
			"one host: T0 T0 T0 T0 T0 T0 T0",
			"NVLS: N0 N0 N0 N0 N0 N0 N0",
			"PAT: P0 P2 P2 P2 P4 P7 P0",
			"PAT for two: P0 P2 R2 R2 R4 R7 R0",
			"nothing allowed: -0 -0 -0 -0 -0 -0 -0",
		}, newJob(t).net("tuner", version)[0].lines("tuned"))
	}
}

// Both processes share a network namespace that has two interfaces besides loopback.
func TestNetUsesTheDeviceThatNCCLChooses(t *testing.T) {
	const setup = `ip link set lo up && ip link add a0 type veth peer name a1 && for i in 0 1; do
		ip address add 192.0.2.1$i/32 dev a$i && ip link set a$i up || exit; done`
	inNamespace := func(script string, args ...string) *exec.Cmd {
		return exec.Command("unshare", append([]string{"--map-root-user", "--net", "sh", "-c", setup + " && " + script}, args...)...)
	}
	if inNamespace("true").Run() != nil {
		t.Skip("needs iproute2 and the right to make network namespaces")
	}
	cmd := inNamespace(`{ "$0" "$1" 12 devices receive "$2" >/dev/null & "$0" "$1" 12 devices send "$2" && wait $!; }`,
		filepath.Join(harness.Root(), "out/nethost"), netPlugin("nccl"), t.TempDir())
	cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "HETLINK_LANES=tcp"}
	out, err := cmd.CombinedOutput()
	require.NoError(t, err, string(out))
	require.Regexp(t, `using a., a.\n`, string(out))
	require.NotContains(t, string(out), "WARN")
	require.Contains(t, string(out), "sending to 192.0.2.10:")
	require.Contains(t, string(out), "sending to 192.0.2.11:")
}
