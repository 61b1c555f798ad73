package e2e

import (
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

// What Soft-RoCE cannot do, on simulated NICs: there are several, and of several kinds.

// machines returns two with a NIC for each address, in which %d is the machine's number.
func machines(t testing.TB, addresses ...string) (both [2]harness.Sysfs, nics [2][]harness.NIC) {
	for m := range both {
		both[m] = harness.NewSysfs(t)
		for i, address := range addresses {
			nics[m] = append(nics[m], both[m].NIC(fmt.Sprint("sim", i), strings.ReplaceAll(address, "%d", fmt.Sprint(m+1)), ""))
		}
	}
	return both, nics
}

func (j *job) across(both [2]harness.Sysfs, kind harness.Kind) (a, b end) {
	return j.connect(j.add(kind, on(both[0])), j.add(kind, on(both[1])))
}

// uses sends a message, and returns which NICs carried a fair part of it.
func (j *job) uses(from, to end, nics []harness.NIC) (names string) {
	var before []uint64
	for _, n := range nics {
		before = append(before, n.Carried())
	}
	j.message(from, to, 8<<20)
	for i, n := range nics {
		if n.Carried()-before[i] > 500_000 {
			names += n.Name + " "
		}
	}
	return strings.TrimSpace(names)
}

func (j *job) comesToUse(from, to end, nics []harness.NIC, want string) {
	j.Helper()
	j.eventually(func() bool { return j.uses(from, to, nics) == want }, "the traffic is not on "+want)
}

func TestSimulatedPortsAndGIDsAreChosenWithoutHelp(t *testing.T) {
	for name, c := range map[string]struct {
		ours, theirs []string
		want         string
	}{
		"InfiniBand":            {[]string{"lid 1"}, []string{"lid 2"}, "sim0"},
		"IPv6 in common":        {[]string{"10.0.0.1 fd00::1"}, []string{"fd00::2"}, "sim0"},
		"IPv4 leads nowhere":    {[]string{"10.1.0.1 fd00::1"}, []string{"10.2.0.1 fd00::2"}, "sim0"},
		"the same link layer":   {[]string{"lid 1"}, []string{"10.0.0.2", "lid 2"}, "sim1"},
		"networks, crosswise":   {[]string{"10.0.0.1", "10.1.0.1"}, []string{"10.1.0.2", "10.0.0.2"}, "sim0 sim1"},
		"one network, routed":   {[]string{"10.0.1.1"}, []string{"10.0.2.2", "10.0.3.2"}, "sim0 sim1"},
		"the spare finds a way": {[]string{"10.5.0.1", "10.0.1.1"}, []string{"10.0.2.2", "10.6.0.2"}, "sim0"},
	} {
		t.Run(name, func(t *testing.T) {
			both, nics := machines(t)
			for m, addresses := range [][]string{c.ours, c.theirs} {
				for i, address := range addresses {
					nics[m] = append(nics[m], both[m].NIC(fmt.Sprint("sim", i), address, ""))
				}
			}
			nics[1][0].Set("mtu", "3")
			j := withNICs(t)
			a, b := j.across(both, harness.Host)
			j.comesToUse(a, b, nics[1], c.want)
		})
	}
}

func TestSimulatedNICsFollowNCCLsSettings(t *testing.T) {
	both, nics := machines(t, "10.0.0.%d", "10.1.0.%d", "10.2.0.%d")
	for _, nic := range slices.Concat(nics[:]...) {
		nic.Set("lossless", "106 3")
	}
	j := withNICs(t, "NCCL_IB_HCA=^=sim1", "NCCL_IB_GID_INDEX=3", "NCCL_IB_TC=106", "NCCL_IB_SL=3")
	a, b := j.across(both, harness.Host)
	j.comesToUse(a, b, nics[1], "sim0 sim2")
	require.Zero(t, nics[1][1].Carried())

	j = withNICs(t, "NCCL_IB_GID_INDEX=2", "NCCL_IB_TC=106", "NCCL_IB_SL=3") // RoCE v1, which the simulated network drops
	a, b = j.across(both, harness.Host)
	require.True(t, j.takes("tcp", a, b, 100_000))
	j.logs(a.Rank, "the probe on sim0 failed")

	for setting, message := range map[string]string{
		"NCCL_IB_HCA=mlx5":    "NCCL_IB_HCA=mlx5 chooses no port of sim",
		"NCCL_IB_GID_INDEX=7": "sim0 has no GID at NCCL_IB_GID_INDEX=7",
		"HETLINK_ENCRYPT=on":  "it cannot encrypt",
		"NCCL_IB_DISABLE=1":   "NCCL_IB_DISABLE is 1",
		"SIM_SYSFS=/nowhere":  "there is no RDMA device",
	} {
		require.ErrorContains(t, j.add(harness.Host, on(both[0]), "NCCL_IB_GID_INDEX=", setting).Do("listen").Err(), message)
	}
}

func TestSimulatedPeerWithoutRDMAGetsTCP(t *testing.T) {
	both, _ := machines(t, "10.0.0.%d")
	j := withNICs(t, "HETLINK_LANES=rdma,tcp")
	j.add(harness.SimCUDA, on(both[0]))
	j.add(harness.Host, "SIM_SYSFS=/nowhere")
	j.add(harness.Host, on(both[1]), "HETLINK_LANES=tcp")
	j.join().allReduce(float32s, 100_000, sum, layout{})
	j.carried("tcp", 400_000)
	j.finish()
}

func TestSimulatedTrafficMovesToAnotherNICThenToTCPAndBack(t *testing.T) {
	for _, fault := range []string{"down", "deaf"} {
		for side, name := range []string{"dialer", "acceptor"} {
			t.Run(fault+" at the "+name, func(t *testing.T) {
				t.Parallel()
				both, nics := machines(t, "10.0.0.%d", "10.0.0.1%d")
				j := withNICs(t, "HETLINK_TIMEOUT=1h")
				a, b := j.across(both, harness.Host)
				from, to, own := [2]end{b, a}[side], [2]end{a, b}[side], nics[side]
				j.comesToUse(from, to, own, "sim0 sim1")
				overTCP := j.metric(from.Rank, harness.SentOn("tcp"))
				j.flow(from, to, 48, mixedSizes, func() { own[0].Set(fault, "") })
				require.Equal(t, "sim1", j.uses(from, to, own))
				require.Equal(t, overTCP, j.metric(from.Rank, harness.SentOn("tcp")))
				j.survives(from, to, 48, func() { own[1].Set(fault, "") }, func() { own[0].Clear(fault) })
				own[1].Clear(fault)
				j.comesToUse(from, to, own, "sim0 sim1")
			})
		}
	}
}

func TestSimulatedKilledRankIsAnErrorPromptlyAndAFrozenOneAtTheTimeout(t *testing.T) {
	for victim := range 2 {
		j := withRDMA(t).join(hosts(2)...)
		j.allReduce(float32s, 500_009, sum, layout{})
		j.ranks[victim].Kill()
		start := time.Now()
		j.asyncError(j.ranks[1-victim], remoteError, lostRank(victim))
		require.Less(t, time.Since(start), promptly)
	}
	j := withRDMA(t, "HETLINK_TIMEOUT=2")
	a, b := j.connect(j.add(harness.Host), j.add(harness.Host))
	b.Signal(syscall.SIGSTOP)
	j.refused(a.wait(j.post(a, "send", j.upload(a.Rank, noise(9, 0)), 9)), apiRemote, "lost on lane rdma: silent for 2s")
}

// server has a NIC under the switch of each of two GPUs, numbered against them, and a third on the other socket.
func server(t testing.TB, number int) (machine harness.Sysfs, nics []harness.NIC) {
	machine = harness.NewSysfs(t)
	under := func(gpu int) string { return fmt.Sprintf("pci0000:80/0000:80:0%d.0/0000:9%[1]d:00.0/", gpu) }
	for i, path := range []string{"pci0000:10/", under(1), under(0)} {
		nics = append(nics, machine.NIC(fmt.Sprint("sim", i), fmt.Sprintf("10.0.0.%d%d", number, i), fmt.Sprintf("%s0000:b%d:00.0", path, i)))
	}
	for gpu := range 2 {
		machine.GPU(fmt.Sprintf("%s0000:a%d:00.0", under(gpu), gpu), 0)
	}
	return machine, nics
}

func TestSimulatedGPUsUseTheirNearestNIC(t *testing.T) {
	eachOf(t, gpus, func(j *job, kind harness.Kind) {
		ours, own := server(j, 1)
		theirs, others := server(j, 2)
		j = withNICs(j.TB)
		first := kind
		first.Ordinal = 0
		a, b := j.connect(j.add(kind, on(ours)), j.add(first, on(theirs)))
		require.Equal(j, "sim2", j.uses(a, b, others))
		require.Equal(j, "sim1", j.uses(b, a, own))

		own[1].Set("down", "")
		j.comesToUse(b, a, own, "sim2")
		own[1].Clear("down")
		j.comesToUse(b, a, own, "sim1")

		before := own[2].Carried() + others[1].Carried()
		j.join().allReduce(float32s, 1<<20, sum, layout{})
		require.Less(j, own[2].Carried()+others[1].Carried()-before, uint64(100_000), "a communicator takes the same")
		require.Zero(j, own[0].Carried()+others[0].Carried())
	})
}

func TestSimulatedNICThatFailsAtTheStartIsNotUsed(t *testing.T) {
	both, _ := machines(t, "10.0.0.%d")
	for fault, cause := range map[string]string{"mangle": "the probe on sim0 failed: a write did not arrive", "no-init": "ibv_modify_qp: invalid argument"} {
		j := withNICs(t)
		a, b := j.connect(j.add(harness.Host, on(both[0])), j.add(harness.Host, on(both[1]), "SIM_FAULT="+fault))
		require.True(t, j.takes("tcp", a, b, 5<<20))
		j.logs(a.Rank, "in the peer: "+cause)
	}
}

func TestSimulatedVirtualFunctionGetsItsGIDs(t *testing.T) {
	for side := range 2 {
		both, nics := machines(t, "lid %d")
		nics[side][0].Set("grh", "")
		j := withNICs(t)
		a, b := j.across(both, harness.SimCUDA)
		require.True(t, j.takes("rdma", a, b, directSize))
		require.EqualValues(t, directSize, j.metric(b.Rank, directToGPU))
	}
}

func TestSimulatedOldKernelHasNoBufferOfTheHostsRegistered(t *testing.T) {
	j := withRDMA(t, "SIM_FAULT=old-kernel")
	a, b := j.connect(j.add(harness.Host), j.add(harness.Host))
	require.True(t, j.takes("rdma", a, b, directSize))
	require.Zero(t, j.metric(b.Rank, directToHost))
}

// The first limit leaves no room for a connection, and the second none for a large buffer.
func TestSimulatedLowMemlockLimitIsExplained(t *testing.T) {
	for limit, lane := range map[int]string{32: "tcp", 6000: "rdma"} {
		j := withRDMA(t)
		j.options.Wrapper = append([]string{"prlimit", fmt.Sprint("--memlock=", limit<<10)}, j.options.Wrapper...)
		a, b := j.connect(j.add(harness.Host), j.add(harness.Host))
		require.True(t, j.takes(lane, a, b, 8<<20))
		want := fmt.Sprintf("the limit on locked memory is %d KiB; use ulimit -l unlimited", limit)
		j.logs(a.Rank, want)
	}
}
