package e2e

import (
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

// These run only under `make test-rdma`, in the first of its two guests.

func needGuests(t testing.TB) {
	if !harness.InGuest() {
		t.Skip("needs make test-rdma")
	}
}

// sharedDir returns a folder that both guests see.
func sharedDir(t testing.TB) string {
	needGuests(t)
	dir, err := os.MkdirTemp("/shared", "")
	require.NoError(t, err)
	t.Cleanup(func() {
		if log, _ := os.ReadFile("/shared/log"); t.Failed() {
			t.Logf("the second guest:\n%s", log)
		}
	})
	return dir
}

var remote = built("tests/rdma/remote.sh")

// betweenGuests starts a rank in each.
func betweenGuests(t testing.TB, here, there harness.Kind, env ...string) *job {
	j := newJob(t, append(env, harness.Lanes("rdma"), "HETLINK_IFNAME=eth0")...)
	j.options.Dir = sharedDir(t)
	j.add(here)
	j.options.Wrapper = []string{remote}
	j.add(there)
	return j
}

func setPort(t testing.TB, state string) {
	output(t, exec.Command("ip", "link", "set", "roce", state))
}

func TestSoftRoCEReducesBetweenTwoGuests(t *testing.T) {
	j := betweenGuests(t, harness.SimCUDA, harness.SimROCm6).join()
	j.reducedOverRDMA()
	j.finish()
}

func TestSoftRoCEPortThatGoesDownFailsOverToTCPAndBack(t *testing.T) {
	j := betweenGuests(t, harness.Host, harness.Host)
	t.Cleanup(func() { setPort(t, "up") })
	a, b := j.connect(j.ranks[0], j.ranks[1])
	down, up := func() { setPort(t, "down") }, func() { setPort(t, "up") }
	j.survives(a, b, 24, down, up)
	j.survives(b, a, 24, down, up)
}

// The simulated GPUs' memory is the host's here, so that Soft-RoCE registers it.
func TestSoftRoCEWritesFromGPUToGPUThroughAPauseAndAnOutage(t *testing.T) {
	j := betweenGuests(t, harness.SimCUDA, harness.SimROCm6, "SIM_STAND_IN=1", "NCCL_NET_GDR_LEVEL=SYS", "HETLINK_PACK=off").join()
	t.Cleanup(func() { setPort(t, "up") })
	require.True(t, j.isDirect())
	require.Positive(t, j.total(flushes))

	neighbour := func(args ...string) func() {
		return func() { output(t, exec.Command("arp", args...)) }
	}
	j.waitsOut(neighbour("-s", "10.0.1.2", "02:00:00:00:00:99"), neighbour("-d", "10.0.1.2"))

	require.Positive(t, j.growth(func() { j.sumThrough(func() { setPort(t, "down") }) }, harness.SentOn("tcp"))[0])
	setPort(t, "up")
	j.eventually(j.isDirect, "GPUDirect does not return")
}

func TestSoftRoCEDeviceIsNotKeptByAForkedChild(t *testing.T) {
	needGuests(t)
	j := withRDMA(t)
	a, b := j.connect(j.add(harness.Host), j.add(harness.Host))
	ofTheNIC := func(pid int) bool { return strings.Contains(strings.Join(descriptors(pid), " "), "infiniband") }
	child := j.forkChild(a.Rank)
	require.True(t, ofTheNIC(a.PID()))
	j.eventually(func() bool { return !ofTheNIC(child) }, "the child has the NIC")
	require.True(t, j.takes("rdma", b, a, 100_000))
}

func TestSoftRoCECarriesLibfabricAndUCX(t *testing.T) {
	needGuests(t)
	env := []string{harness.Lanes("rdma"), "CUDA_VISIBLE_DEVICES=0,1"}
	metrics := output(t, onLibfabric(t, built("out/fabric"), env, "matching"))
	require.Greater(t, sentIn(t, metrics, "rdma"), 800_000)
	require.Zero(t, sentIn(t, metrics, "tcp"))

	require.Regexp(t, `Transport: hetlink\n# +Device: eth0`, output(t, ucx13.command(t, ucx13.tool("ucx_info"), append(env, "HETLINK_IFNAME="), "-d")),
		"UCX finds the device for a socket address by its interface")
	args, _ := batch(t, "tag_bw,ucp_put_bw", "-s 8", "-s 100000")
	metrics = ucx13.perftest(t, env, args...)
	require.Greater(t, sentIn(t, metrics, "rdma"), 4_000_000)
	require.Zero(t, sentIn(t, metrics, "tcp"))
}

// BenchmarkSoftRoCE runs ib_write_bw and the net plugin in turns, with messages of 1 MiB from one guest to the other.
func BenchmarkSoftRoCE(b *testing.B) {
	needGuests(b)
	var ours, theirs []uint64
	both := func(env []string, there, here []string) (printed [2]string) {
		server, client := exec.Command(remote, there...), exec.Command(here[0], here[1:]...)
		var out strings.Builder
		server.Env, client.Env, server.Stdout = env, env, &out
		input, err := server.StdinPipe() // its end would end the connection
		require.NoError(b, err)
		require.NoError(b, server.Start())
		time.Sleep(3 * time.Second) // ib_write_bw's client does not wait for its server
		printed[0] = output(b, client)
		require.NoError(b, input.Close())
		require.NoError(b, server.Wait())
		return [2]string{printed[0], out.String()}
	}
	for range 11 {
		perftest := strings.Fields("ib_write_bw -F -s 1048576 -n 64")
		printed := both(os.Environ(), perftest, append(perftest, "10.0.0.2"))
		row := regexp.MustCompile(`1048576 +64 +\S+ +(\S+)`).FindStringSubmatch(printed[0])
		require.NotNil(b, row, printed[0])
		mebibytes, err := strconv.ParseFloat(row[1], 64)
		require.NoError(b, err)
		theirs = append(theirs, uint64(mebibytes*1024))

		dir := sharedDir(b)
		host := func(role string) []string {
			return []string{built("out/nethost"), netPlugin("nccl"), strconv.Itoa(newestNet), "bandwidth", role, dir}
		}
		receiver := netEnd{out: both(append(os.Environ(), harness.Lanes("rdma"), "HETLINK_IFNAME=eth0"), host("receive"), host("send"))[1]}
		require.Len(b, receiver.lines("rate"), 1, receiver.out)
		require.Equal(b, receiver.total("moved"), receiver.total(directToHost))
		rate, err := strconv.ParseUint(strings.Fields(receiver.lines("rate")[0])[0], 10, 64)
		require.NoError(b, err)
		ours = append(ours, rate)
	}
	b.Logf("emulated, KiB/s: hetlink %v, ib_write_bw %v: %.2f of its rate", ours, theirs, median(ours)/median(theirs))
}
