package e2e

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

// GPUDirect RDMA, with simulated GPUs and NICs.

const directSize = 5<<20 + 3

func TestSimulatedGPUDirectForEveryVendor(t *testing.T) {
	for _, fault := range []string{"no-peermem", "no-dmabuf", "lost-dmabuf-writes"} {
		t.Run(fault, func(t *testing.T) {
			j := withRDMA(t, "SIM_FAULT="+fault)
			for _, kind := range memories {
				j.add(kind)
			}
			for i, from := range j.ranks {
				to := j.ranks[(i+1)%len(j.ranks)]
				a, b := j.connect(from, to)
				j.message(a, b, directSize)
				if to.Kind != harness.Host {
					require.EqualValues(t, directSize, j.metric(to, directToGPU), to.Kind)
					require.Less(t, j.metric(to, pinnedBytes), uint64(1<<20), "there is no stage")
				}
				require.Empty(t, to.Log())
			}
		})
	}
}

func TestSimulatedGPUDirectThatIsSilentlyBrokenIsNotUsed(t *testing.T) {
	for _, fault := range []string{"lost-writes", "stale-reads", "compress"} {
		eachOf(t, gpus, func(j *job, kind harness.Kind) {
			j = withRDMA(j.TB)
			a, b := j.connect(j.add(kind), j.add(kind, "SIM_FAULT="+fault))
			for range 2 {
				j.message(a, b, directSize)
				j.message(b, a, directSize)
			}
			j.carriedOnly(b.Rank, "rdma")
			require.Zero(j, j.metric(b.Rank, directToGPU))
			require.EqualValues(j, 2*directSize, j.metric(a.Rank, directToGPU), "the other end's still works")
			require.Equal(j, 1, strings.Count(b.Log(), "\n"), b.Log())
			require.Regexp(j, "GPUDirect RDMA is off; staging.*probe came back damaged.*ACS", b.Log())
		})
	}
}

// netOnGPUs runs the plugin's traffic with each end's buffers on a vendor's GPU, or on the host.
func netOnGPUs(t *testing.T, version int, scenario, sender, receiver string, env func(nic harness.NIC) []string) (j *job, ends [2]netEnd) {
	machine := harness.NewSysfs(t)
	nic := machine.NIC("sim0", "lid 1", "pci0000:00/0000:00:01.0")
	j = withNICs(t, append(env(nic), on(machine), "RANK_HIP="+harness.Sim("rocm6/libamdhip64.so"), "LD_LIBRARY_PATH="+harness.Sim("cuda"))...)
	choose := `gpu=` + receiver + `; [ "$7" = receive ] || gpu=` + sender + `; [ $gpu = host ] || export NET_GPU=$gpu; exec "$0" "$@"`
	j.options.Wrapper = append([]string{"/bin/sh", "-c", choose}, j.options.Wrapper...)
	return j, j.net(scenario, version)
}

func settings(env ...string) func(harness.NIC) []string {
	return func(harness.NIC) []string { return env }
}

// Once the probe has passed, the driver's copies never end, as behind NCCL's kernel they may not.
func TestSimulatedPluginTakesGPUPointersOnceProven(t *testing.T) {
	for _, c := range []struct {
		version                           int
		sender, receiver, fault, pointers string
	}{
		{12, "cuda", "cuda", "no-peermem", "7"}, {9, "rocm", "rocm", "no-peermem", "7"}, {6, "cuda", "rocm", "no-dmabuf", "3"},
		{8, "host", "cuda", "", "7"}, {11, "rocm", "host", "", "1"},
	} {
		j, ends := netOnGPUs(t, c.version, "registered", c.sender, c.receiver, settings("SIM_FAULT="+c.fault, "NET_FAULT=stall,"+c.fault))
		j.netCarried(ends, "rdma")
		require.Equal(t, []string{"sim0 speed 400000 pointers " + c.pointers}, ends[1].lines("device "))
		if c.receiver != "host" {
			require.Contains(t, ends[1].lines("registered by"), map[string]string{"7": "dma-buf", "3": "address"}[c.pointers])
			require.Greater(t, ends[1].total(directToGPU), 10<<20)
		}
	}
}

func TestSimulatedPluginOffersNoGPUPointersOnABrokenPath(t *testing.T) {
	for _, fault := range []string{"lost-writes", "stale-reads", "no-dmabuf,no-peermem"} {
		j, ends := netOnGPUs(t, newestNet, "registered", "cuda", "rocm", settings("SIM_FAULT="+fault))
		j.netCarried(ends, "rdma")
		for _, end := range ends {
			require.Equal(t, []string{"sim0 speed 400000 pointers 1"}, end.lines("device "))
			require.Equal(t, []string{"no"}, end.lines("offers dma-buf:"))
		}
	}
}

func TestSimulatedPluginKeepsGPUBuffersMovingWithoutItsNIC(t *testing.T) {
	for name, env := range map[string]func(harness.NIC) []string{
		"queue pairs fail": settings("NET_FAULT=flaky"),
		"the port goes down": func(nic harness.NIC) []string {
			return []string{"NET_MIDWAY=" + filepath.Join(nic.Root, "class/infiniband/sim0/down")}
		},
		"the peer is on this host": settings("HETLINK_LANES=shm,rdma", "NET_FAULT=stall"),
	} {
		t.Run(name, func(t *testing.T) {
			_, ends := netOnGPUs(t, newestNet, "registered", "cuda", "rocm", env)
			require.Len(t, ends[1].lines("moved"), 3)
			switch sent := func(lane string) int { return ends[0].total(harness.SentOn(lane)) }; name {
			case "queue pairs fail":
				require.Positive(t, ends[0].total(reconnects))
			case "the port goes down":
				require.Positive(t, min(sent("rdma"), sent("tcp")))
				require.Contains(t, ends[1].out, "copying by its driver")
			default:
				require.Equal(t, ends[0].total("moved"), sent("shm"))
			}
		})
	}
}

func TestSimulatedPluginKeepsOverlappingRegionsApart(t *testing.T) {
	_, ends := netOnGPUs(t, newestNet, "overlapping", "cuda", "cuda", settings())
	for _, end := range ends {
		require.Equal(t, []string{"4"}, end.lines("code"))
		require.Len(t, end.lines("WARN"), 1)
		require.Contains(t, end.out, "lie only partly in the GPU memory")
	}
}

func TestSimulatedPluginKeepsItsPromisesOnRDMA(t *testing.T) {
	j := withRDMA(t)
	j.netCarried(j.net("lines", newestNet), "rdma")
	j.netCarried(j.net("reload", 7), "rdma")
	for _, end := range j.net("close_in_flight", newestNet) {
		require.Len(t, end.lines("moved"), 3, "later connections work")
	}
}

func TestSimulatedRegistrationIsKeptUntilItsMemoryIsFreed(t *testing.T) {
	eachOf(t, gpus, func(j *job, kind harness.Kind) {
		j = withRDMA(j.TB)
		from, to := j.add(harness.Host), j.add(kind)
		lookups := func() [2]uint64 {
			return [2]uint64{j.metric(to, `hetlink_rdma_cache_lookups_total{result="hit"}`), j.metric(to, `hetlink_rdma_cache_lookups_total{result="miss"}`)}
		}
		a, b := j.connect(from, to)
		c, d := j.connect(from, to)
		pass := func(from, to end, room uint64) {
			j.messages++
			data := noise(directSize, j.messages)
			receive := j.post(to, "receive", room, directSize)
			j.ok(from.wait(j.post(from, "send", j.upload(from.Rank, data), directSize)))
			j.ok(to.wait(receive))
			j.holds(to.Rank, room, data, "the message")
		}
		room := j.ok(to.Send(harness.Here, "alloc", directSize))
		pass(a, b, room)
		pass(a, b, room)
		pass(c, d, room)
		require.Equal(j, [2]uint64{2, 1}, lookups(), "channels share it")

		j.ok(to.Send(harness.Here, "free", room))
		require.Equal(j, room, j.ok(to.Send(harness.Here, "alloc", directSize)), "the address has not come back")
		pass(a, b, room)
		require.Equal(j, [2]uint64{2, 2}, lookups())

		j.ok(to.API("deregister", room, directSize))
		pass(a, b, room)
		require.Equal(j, [2]uint64{2, 3}, lookups())
		require.EqualValues(j, 5*directSize, j.metric(to, directToGPU))
	})
}
