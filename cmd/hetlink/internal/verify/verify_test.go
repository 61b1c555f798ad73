package verify

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/cmd/hetlink/internal/verify/rank"
)

func machineOf(vendor string, count int32, change func(*GPU)) machine {
	m := machine{Lanes: []string{"ipc", "shm", "tcp"}}
	for ordinal := range count {
		g := GPU{Vendor: vendor, Ordinal: ordinal, SeesPeers: true}
		if change != nil {
			change(&g)
		}
		m.GPUs = append(m.GPUs, g)
	}
	return m
}

// names marks those that are skipped.
func names(all bool, machines ...machine) (names []string) {
	for _, c := range plan(Terms{All: all, Late: time.Second}, machines) {
		names = append(names, c.name+map[bool]string{true: " skipped"}[c.skip != ""])
	}
	return names
}

func TestOneGPUMeetsItselfAndTheHostInEveryWay(t *testing.T) {
	got := names(false, machineOf("NVIDIA", 1, nil))
	for _, group := range []string{"nvidia0+host/shm", "nvidia0+host/tcp", "nvidia0+nvidia0/ipc", "nvidia0+nvidia0/shm", "nvidia0+nvidia0/tcp"} {
		for _, scenario := range []string{"collectives", "messages", "graphs", "late", "abort", "killed"} {
			require.Contains(t, got, scenario+"/"+group)
			again := scenario != "messages" && scenario != "late" && !strings.HasSuffix(group, "ipc")
			require.Equal(t, again, slices.Contains(got, scenario+"/"+group+"/kernel-off"), "%s %s", scenario, group)
		}
	}
	require.Subset(t, got, []string{"conformance/nvidia0/reductions", "very-late/nvidia0+host/shm", "collectives/nvidia0+nvidia0+nvidia0/ipc"})
	require.Len(t, got, 73)
}

func TestEveryPairGetsItsCollectivesAndWithAllTheRest(t *testing.T) {
	m := machineOf("AMD", 3, func(g *GPU) { g.SeesPeers = g.Ordinal < 2 })
	some, all := names(false, m), names(true, m)
	require.Subset(t, some, []string{
		"conformance/amd2/last-error", "collectives/amd0+amd1/ipc", "collectives/amd2+amd2/ipc", "collectives/amd1+amd2/ipc skipped", "messages/amd1+amd2/ipc", "killed/amd0+amd1/tcp",
	})
	require.NotContains(t, some, "killed/amd1+amd2/tcp")
	require.Subset(t, all, append(some, "killed/amd1+amd2/tcp"))
}

func TestNoKernelWaitsUnderAWatchdog(t *testing.T) {
	got := names(true, machineOf("Intel", 2, func(g *GPU) { g.NoKernel = watchdog }))
	require.Subset(t, got, []string{"collectives/intel0+intel1/ipc skipped", "collectives/intel0+intel1/ipc/kernel-on", "graphs/intel0+host/shm skipped"})
	for _, name := range got {
		require.True(t, !strings.Contains(name, "/kernel-") || strings.HasPrefix(name, "collectives/"), name)
	}
	require.NotContains(t, strings.Join(names(true, machineOf("Intel", 2, func(g *GPU) { g.NoKernel = turnedOff })), " "), "/kernel-")
}

func TestMachinesMeetOnTheNetworksThatBothHave(t *testing.T) {
	first, second := machineOf("", 0, nil), machineOf("AMD", 1, nil)
	second.Lanes = append(second.Lanes, "rdma")
	across := slices.DeleteFunc(names(false, first, second), func(name string) bool { return !strings.Contains(name, "A:") || !strings.Contains(name, "B:") })
	require.Contains(t, across, "killed/B:amd0+A:host/tcp", "the GPU is the one that survives")
	for _, name := range across {
		require.Contains(t, name, "/tcp")
	}
}

func TestVerdicts(t *testing.T) {
	done := func(sent map[string]uint64) outcome {
		return outcome{State: rank.State{Done: true, Doing: "exiting", Counted: rank.Counters{Sent: sent}}}
	}
	good, crashed := done(map[string]uint64{"ipc": least, "shm": 100}), done(nil)
	crashed.Ended = "signal: segmentation fault"
	for says, c := range map[string]struct {
		Verdict
		outcomes map[int]outcome
	}{
		"2.0 MiB on ipc, 200 B on shm":                   {Passed, map[int]outcome{0: good, 1: good}},
		"did not take ipc":                               {Finding, map[int]outcome{0: good, 1: done(map[string]uint64{"shm": least})}},
		"the bytes did not":                              {Finding, map[int]outcome{0: done(nil), 1: done(nil)}},
		"rank 1, in exiting: signal: segmentation fault": {Failed, map[int]outcome{0: good, 1: crashed}},
		"rank 1, in its start: it exited":                {Failed, map[int]outcome{0: good, 1: {}}},
		"never started":                                  {Failed, map[int]outcome{0: good}},
		"too old":                                        {Skipped, map[int]outcome{0: crashed, 1: {State: rank.State{Skipped: "too old"}}}},
	} {
		r := judge(testCase{ranks: make([]place, 2), lane: "ipc"}, c.outcomes)
		require.Equal(t, c.Verdict, r.Verdict, says)
		require.Contains(t, r.line(), says)
	}
}

func TestRedactionTakesAddressesAndLeavesVersions(t *testing.T) {
	t.Setenv("HOME", "/home/ada")
	require.Equal(t, "rank 1 (rocm) at ADDRESS, ADDRESS->ADDRESS: [ADDRESS]:80 address=ADDRESS. ~/venv",
		redact("rank 1 (rocm, on lab-7.example) at 192.0.2.7, 192.0.2.1:40->192.0.2.2:41: [fe80::1%eth0]:80 address=2001:db8::5. /home/ada/venv"))
	const harmless = "5.15.153.1-generic libze_intel_gpu.so.1.6.33578.15 0000:1b:02.0 127.0.0.1:80 2026-12-31T20:13:35.1Z /home/adam/x"
	require.Equal(t, harmless, redact(harmless))
}
