package e2e

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

// These run on Soft-RoCE under `make test-rdma`, and on a simulated NIC under `make test`.

const directToHost, directToGPU = `hetlink_rdma_direct_bytes_total{memory="host"}`, `hetlink_rdma_direct_bytes_total{memory="gpu"}`

// withNICs returns a job whose processes load the simulated libibverbs. Its NICs give up after 130 ms.
func withNICs(t testing.TB, env ...string) *job {
	j := newJob(t, append([]string{harness.Lanes("rdma"), "NCCL_IB_TIMEOUT=12"}, env...)...)
	j.options.Wrapper = []string{"sh", "-c", fmt.Sprintf(`LD_LIBRARY_PATH=$LD_LIBRARY_PATH:%s exec "$0" "$@"`, filepath.Dir(harness.SimVerbs(t)))}
	return j
}

func on(machine harness.Sysfs) string { return "SIM_SYSFS=" + machine.Root }

// withRDMA returns a job on one machine with one NIC.
func withRDMA(t testing.TB, env ...string) *job {
	if harness.InGuest() {
		return newJob(t, append([]string{harness.Lanes("rdma")}, env...)...)
	}
	machine := harness.NewSysfs(t)
	machine.NIC("sim0", "10.0.0.1", "")
	return withNICs(t, append(env, on(machine))...)
}

func TestRDMACarriesTheNetPlugin(t *testing.T) {
	j := withRDMA(t)
	ends := j.net("registered", newestNet)
	j.netCarried(ends, "rdma")
	require.Regexp(t, `^(rxe0 speed 2500|sim0 speed 400000) pointers 1$`, ends[0].lines("device ")[0])
	require.Greater(t, ends[1].total(directToHost), 5<<20, "single receives are written in place")
	j.netCarried(j.net("hasty", 6), "rdma")
	j.failedOnce(j.net("oversize", newestNet)[0], invalidUsage, "1048576 bytes was sent to a receive of 1000")
}

func TestRDMANamesThePluginsDeadPeer(t *testing.T) {
	j := withRDMA(t)
	for victim, scenario := range []string{"killed_sender", "killed_receiver"} {
		j.failedOnce(j.startNet(scenario, newestNet)[1-victim], remoteError, `127.0.0.1:\d+: lost on lane rdma: connection closed`)
	}
}

// reducedOverRDMA allows TCP the few messages of joining.
func (j *job) reducedOverRDMA() {
	j.Helper()
	const count = 600_011
	j.allReduce(float32s, count, sum, layout{})
	j.allReduce(bfloats, 3, sum, layout{true, 0})
	for _, r := range j.ranks {
		require.Greater(j, j.metric(r, harness.SentOn("rdma")), uint64(4*count))
		require.Greater(j, j.metric(r, directToHost), uint64(3*count)) // but for short last chunks
		require.Less(j, j.metric(r, harness.SentOn("tcp")), uint64(10_000))
	}
}

func TestRDMAReducesAmongMixedVendors(t *testing.T) {
	j := withRDMA(t).join(gpus...)
	j.reducedOverRDMA()
	j.finish()
}

func TestRDMANamesADeadRank(t *testing.T) {
	withRDMA(t).join(harness.SimCUDA, harness.Host).killedDuringACollective(1)
}

// Soft-RoCE has no dma-buf, and its kernel no peer-memory module.
func TestRDMAStagesAGPUThatItCannotReach(t *testing.T) {
	j := withRDMA(t, "HETLINK_LOG=info", "SIM_FAULT=no-dmabuf,no-peermem")
	a, b := j.connect(j.add(harness.SimCUDA), j.add(harness.SimXPU))
	for _, size := range []int{0, 9, 70_000, 4<<20 + 3} {
		j.message(a, b, size)
	}
	j.carriedOnly(a.Rank, "rdma")
	require.Zero(t, j.metric(b.Rank, directToGPU))
	require.EqualValues(t, 70_000+4<<20, j.metric(b.Rank, directToHost), "into the stage")
	require.Regexp(t, `GPUDirect RDMA is off; staging through pinned memory.*by dma-buf: .*peer-memory module: ibv_reg_mr_iova2: bad address`, b.Log())
}

func (j *job) carriedOnly(r *harness.Rank, lane string) {
	j.Helper()
	require.Positive(j, j.metric(r, harness.SentOn(lane)))
	j.usedOnly(r, lane)
}

// takes sends a message and reports whether all of it went over a lane.
func (j *job) takes(lane string, from, to end, size int) bool {
	before := j.metric(from.Rank, harness.SentOn(lane))
	j.message(from, to, size)
	return j.metric(from.Rank, harness.SentOn(lane))-before >= uint64(size)
}

// survives breaks RDMA in mid-transfer, and repairs it.
func (j *job) survives(from, to end, count int, outage func(), repair func()) {
	j.Helper()
	const size = 1 << 20
	j.eventually(func() bool { return j.takes("rdma", from, to, size) }, "RDMA is not used")
	j.flow(from, to, count, mixedSizes, outage)
	require.True(j, j.takes("tcp", from, to, size))
	repair()
	j.eventually(func() bool { return j.takes("rdma", from, to, size) }, "RDMA is not used again")
	require.True(j, slices.ContainsFunc(j.ranks, func(r *harness.Rank) bool { return strings.Contains(r.Log(), "a rail does not work") }))
}
