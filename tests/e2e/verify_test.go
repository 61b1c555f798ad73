package e2e

import (
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/internal/release"
	"github.com/hetlink/hetlink/tests/harness"
)

// verification is a report of `hetlink verify`.
type verification struct {
	t    testing.TB
	path string
}

func newVerification(t testing.TB) verification {
	return verification{t, filepath.Join(t.TempDir(), "report")}
}

func (v verification) command(env []string, args ...string) *exec.Cmd {
	return hetlink(v.t, env, append([]string{"verify", "--report", v.path}, args...)...)
}

func verified(t testing.TB, env []string, status int, args ...string) verification {
	t.Helper()
	v := newVerification(t)
	fails(t, v.command(env, args...), status)
	return v
}

func (v verification) text() string {
	text, _ := os.ReadFile(v.path) // none until the first case
	return string(text)
}

func (v verification) summary() string { return strings.Split(v.text(), "\n== ")[0] }

func (v verification) has(verdict string, cases ...string) {
	v.t.Helper()
	for _, name := range cases {
		require.Regexp(v.t, `(?m)^`+verdict+` +`+regexp.QuoteMeta(name)+`( |$)`, v.text())
	}
}

// exactly is the flag that runs these cases.
func exactly(cases ...string) string {
	return "--only=^(" + strings.ReplaceAll(strings.Join(cases, "|"), "+", `\+`) + ")$"
}

func oneSimGPU(env ...string) []string {
	return withSimCUDA(append([]string{"CUDA_VISIBLE_DEVICES=0", "SIM_GPU_ID=1"}, env...)...)
}

func withSimNIC(t testing.TB, env []string, drivers string) []string {
	machine := harness.NewSysfs(t)
	machine.NIC("sim0", "lid 1", "")
	return append(env, "SIM_SYSFS="+machine.Root, "LD_LIBRARY_PATH="+drivers+":"+filepath.Dir(harness.SimVerbs(t)))
}

func TestVerifyPassesOnEachSimulatedVendor(t *testing.T) {
	t.Parallel()
	drivers := harness.Sim("cuda") + ":" + harness.Sim("rocm6") + ":" + harness.Sim("xpu")
	env := withSimNIC(t, withSimCUDA("SIM_GPU_ID=1", "SIM_NO_DOUBLES=1"), drivers)
	var all sleepers
	defer all.Wait()
	for name, cases := range map[string][]string{
		"NVIDIA": {
			"conformance/nvidia1/identity", "collectives/nvidia1+amd1/rdma", "messages/nvidia0+nvidia1/ipc", "graphs/nvidia0+host/tcp/kernel-off",
			"very-late/nvidia0+host/shm", "abort/nvidia0+nvidia0/ipc", "killed/nvidia0+host/tcp/kernel-off",
		},
		"AMD": {
			"conformance/amd1/last-error", "collectives/amd0+host/shm/kernel-off", "graphs/amd0+amd1/ipc", "late/amd0+amd0/tcp",
			"abort/amd0+host/shm/kernel-off", "killed/amd0+amd1/ipc",
		},
		"Intel": {"conformance/intel1/reductions", "collectives/intel0+intel1/ipc/kernel-on"},
	} {
		all.run(t, name, func(t *testing.T) {
			v := verified(t, env, 0, "--late=1s", exactly(cases...))
			v.has("ok", cases...)
			require.Contains(t, v.text(), "hetlink    "+release.Version)
			if name == "NVIDIA" {
				require.Regexp(t, `collectives/nvidia1\+amd1/rdma .* MiB by GPUDirect`, v.text())
			}
		})
	}
	all.run(t, "Intel as a job has it", func(t *testing.T) {
		cases := []string{"messages/nvidia0+intel0/rdma", "very-late/intel0+host/shm", "killed/intel0+host/shm", "collectives/nvidia0+amd0+intel0/tcp"}
		oneEach := slices.Concat(env, []string{"CUDA_VISIBLE_DEVICES=0", "HIP_VISIBLE_DEVICES=0", "ZE_AFFINITY_MASK=0"})
		v := verified(t, oneEach, 3, "--late=1s", exactly(append(cases, "graphs/intel0+host/shm")...))
		v.has("FINDING", cases...)
		require.Regexp(t, `(?s)"no_kernel".*may reset it.*skipped  Level Zero has no graphs`, v.summary())
	})
}

// simulatedFaults has, for each, a case that meets it, the status, and what the report's summary then says.
var simulatedFaults = func() map[string]namedFault {
	const (
		pinned, near = "conformance/nvidia0/host-memory", "late/nvidia0+host/shm"
		ipc, direct  = "late/nvidia0+nvidia0/ipc", "messages/nvidia0+host/rdma"
		noIPC        = `did not take ipc.*"no_ipc".*`
		noRail       = `did not take rdma.*"no_rail".*`
		noDirect     = `"no_gpudirect".*`
	)
	return map[string]namedFault{
		"pin":         {near, 3, `"no_pinning".*cuMemHostRegister`},
		"host-memory": {pinned, 1, `cuMemHostAlloc: CUDA_ERROR_OUT_OF_MEMORY`},
		"pin-mirror":  {pinned, 1, `the GPU and the host see different bytes in pinned memory`},
		"oom":         {near, 1, `cuMemAlloc_v2: CUDA_ERROR_OUT_OF_MEMORY`},
		"export":      {ipc, 3, noIPC + `cuIpcGetMemHandle`},
		"import":      {ipc, 3, noIPC + `cuMemImportFromShareableHandle`},
		"block":       {ipc, 3, noIPC + `the driver's import blocks`},
		"mirror":      {ipc, 3, noIPC + `the probe's bytes did not arrive`},
		"drop":        {ipc, 3, noIPC + `the probe's bytes did not arrive`},
		"endless":     {ipc, 3, noIPC + `in the peer: a copy on the GPU did not end`},
		"stall":       {pinned, 1, `in the suite: a copy on the GPU did not end`},
		"blind":       {near, 3, `"no_kernel".*a running kernel does not see the host change a flag`},
		"stale":       {near, 3, `"no_kernel".*do not see each other's data`},
		"mute":        {near, 3, `"no_kernel".*the host does not see a running kernel change a flag`},
		"nvml":        {pinned, 3, `NVML: version mismatch`},

		// With one way to register a GPU's memory, or on an old kernel, a machine is in order.
		"no-dmabuf":          {direct, 0, `in one way only: .*dma_buf=false.*ibv_reg_dmabuf_mr`},
		"no-peermem":         {direct, 0, `in one way only: .*peer_memory=false.*ibv_reg_mr`},
		"lost-dmabuf-writes": {direct, 0, `in one way only: .*dma_buf=false.*came back damaged`},
		"ordered":            {"collectives/nvidia0+host/rdma", 0, ``},
		"hollow":             {direct, 1, `wrong result: .* are as before the call`},
		"no-batches":         {"conformance/nvidia0/batches", 0, ``},
		"managed":            {near, 0, ``},
		"old-kernel":         {direct, 0, `before Linux 5.12`},
		"lost-writes":        {direct, 3, noDirect + `came back damaged`},
		"stale-reads":        {direct, 3, noDirect + `came back damaged`},
		"compress":           {direct, 3, noDirect + `came back damaged`},
		"no-init":            {direct, 3, noRail + `ibv_modify_qp`},
		"mangle":             {direct, 3, noRail + `a write did not arrive as it was sent`},
		"flaky":              {"(collectives|graphs)/nvidia0+host/rdma", 3, `hetlink_reconnects_total is not 0`},
	}
}()

type namedFault struct {
	only   string
	status int
	says   string
}

func TestVerifyNamesEverySimulatedFault(t *testing.T) {
	t.Parallel()
	listed := []string{"nvml"}
	for _, header := range []string{"tests/sim/gpu.h", "tests/sim/verbs/sim.h"} {
		text, err := os.ReadFile(built(header))
		require.NoError(t, err)
		_, list, _ := strings.Cut(string(text), "SIM_FAULT")
		for _, found := range regexp.MustCompile(`(?m)^//   ([a-z-]+(, [a-z-]+)*) `).FindAllStringSubmatch(list, -1) {
			listed = append(listed, strings.Split(found[1], ", ")...)
		}
	}
	require.ElementsMatch(t, listed, slices.Collect(maps.Keys(simulatedFaults)), "a new fault needs a line in simulatedFaults")

	var all sleepers
	defer all.Wait()
	turns := make(chan struct{}, 3) // the probes have time limits
	for fault, c := range simulatedFaults {
		all.run(t, fault, func(t *testing.T) {
			turns <- struct{}{}
			defer func() { <-turns }()
			env, args := oneSimGPU("SIM_FAULT="+fault), []string{"--late=0", exactly(c.only)}
			switch {
			case strings.HasSuffix(c.only, "/rdma"):
				env = withSimNIC(t, env, harness.Sim("cuda"))
			case fault == "block" || fault == "endless":
				env = append(env, "HETLINK_TIMEOUT=4s")
			case fault == "stall":
				args = append(args, "--limit=6s")
			}
			require.Regexp(t, "(?s)"+c.says, verified(t, env, c.status, args...).summary())
		})
	}
}

func TestVerifyDoesWithoutTheKernelWhereItSaysSo(t *testing.T) {
	t.Parallel()
	const copies = "abort/nvidia0+host/shm/kernel-off"
	verified(t, oneSimGPU("SIM_FAULT=blind"), 0, exactly(copies)).has("ok", copies)
}

func TestVerifyFindsAWatchdogThatHetlinkDoesNotKnow(t *testing.T) {
	t.Parallel()
	v := verified(t, oneSimGPU("SIM_WATCHDOG=2000"), 1, "--late=30s", "--only=very-late")
	require.Contains(t, v.summary(), "rank 0, in an all_reduce for which rank 1 is 30s late: ")
	require.Contains(t, v.text(), "rank 0: simulated GPU: reset by the watchdog")
}

// ranksWith returns the processes of `hetlink verify` that have a variable.
func ranksWith(variable string) (found []string) {
	all, _ := filepath.Glob("/proc/[0-9]*")
	for _, process := range all {
		if command, _ := os.ReadFile(process + "/cmdline"); string(command) == "hetlink\x00verify-rank\x00" {
			if env, _ := os.ReadFile(process + "/environ"); strings.Contains(string(env), variable+"\x00") {
				found = append(found, process)
			}
		}
	}
	return found
}

func TestVerifyOutlastsAHangAndLeavesNoChild(t *testing.T) {
	t.Parallel()
	const hangs, passes = "messages/nvidia0+host/shm", "conformance/nvidia0/identity"
	var all sleepers
	defer all.Wait()
	all.run(t, "the limit", func(t *testing.T) {
		v := verified(t, oneSimGPU("SIM_FAULT=stall"), 1, "--limit=2s", exactly(hangs, "messages/nvidia0+nvidia0/shm"))
		v.has("FAILED", hangs, "messages/nvidia0+nvidia0/shm")
		require.Regexp(t, `rank 0, in [a-z]+ .*: no end within 2s`, v.summary())
	})
	for _, signal := range []syscall.Signal{syscall.SIGINT, syscall.SIGKILL} {
		all.run(t, signal.String(), func(t *testing.T) {
			v := newVerification(t)
			mark := "MARK=" + v.path
			cmd := v.command(oneSimGPU("SIM_FAULT=stall", mark), exactly(passes, hangs))
			require.NoError(t, cmd.Start())
			require.Eventually(t, func() bool { return len(ranksWith(mark)) == 2 }, harness.Patience, 20*time.Millisecond)
			env, err := os.ReadFile(ranksWith(mark)[0] + "/environ")
			require.NoError(t, err)
			trial := regexp.MustCompile(`HETLINK_DIR=(/tmp/hetlink-trial\d+)`).FindSubmatch(env)
			require.NotNil(t, trial)
			t.Cleanup(func() { require.NoError(t, os.RemoveAll(string(trial[1]))) })

			require.NoError(t, cmd.Process.Signal(signal))
			require.Error(t, cmd.Wait())
			require.Eventually(t, func() bool { return ranksWith(mark) == nil }, harness.Patience, 20*time.Millisecond)
			v.has("ok", passes)
			require.Regexp(t, "UNFINISHED: .*"+regexp.QuoteMeta(hangs), v.summary())
			if signal == syscall.SIGINT {
				require.NoDirExists(t, string(trial[1]))
			}
		})
	}
}

func TestVerifyPairsTwoMachinesAndKeepsTheirSecrets(t *testing.T) {
	t.Parallel()
	const secret = "a-key-that-is-long-enough-to-be-one"
	home := t.TempDir()
	require.NoError(t, os.WriteFile(home+"/key", []byte(secret), 0o600))
	env := []string{"HETLINK_KEY_FILE=" + home + "/key", "HETLINK_TOKEN=" + secret, "NCCL_PASSWORD=" + secret, "HOME=" + harness.Root()}
	cases := []string{"conformance/A:nvidia0/exchanges", "conformance/B:amd0/exchanges", "messages/A:nvidia0+B:amd0/tcp", "killed/A:nvidia0+B:amd0/tcp", "abort/A:nvidia0+B:amd0/tcp"}
	a, b := newVerification(t), newVerification(t)
	first := a.command(oneSimGPU(env...), "--pair", exactly(cases...))
	word := invited(t, first)[1]
	require.Contains(t, fails(t, hetlink(t, nil, "bench", word), 1), "copy it again")
	// A finding, so that the report has the logs.
	fails(t, b.command(append(env, "LD_LIBRARY_PATH="+harness.Sim("rocm6"), "HIP_VISIBLE_DEVICES=0", "SIM_FAULT=pin"), word), 3)
	require.EqualError(t, first.Wait(), "exit status 3")

	host, err := os.Hostname()
	require.NoError(t, err)
	for _, v := range []verification{a, b} {
		v.has("ok", cases[0])
		v.has("FINDING", cases[1:]...)
		require.Regexp(t, `(?s)Machine A\n.*nvidia0.*Machine B\n.*amd0.*20 MiB on tcp.*Log of killed.*rank 1 \(rocm\)`, v.text())
		for _, private := range []string{secret, word[len("--join="):][:40], "on " + host, harness.Root()} {
			require.NotContains(t, v.text(), private)
		}
	}
}

func TestVerifyWithoutAGPUIsNoSuccess(t *testing.T) {
	t.Parallel()
	v := verified(t, nil, 3, "--only=^messages/.*/tcp")
	v.has("ok", "messages/host+host/tcp")
	require.Contains(t, v.summary(), "no GPU of NVIDIA's, AMD's or Intel's")
}

func TestVerifyRefusesBadInput(t *testing.T) {
	t.Parallel()
	for args, cause := range map[string]string{
		"--only (": "missing closing )", "--only nothing": "no case matches", "--limit 0": "--limit must be", "--late -1s": "--late may not", "all": "unknown command",
		"--join x": "copy it again", "--join x --all": "the first machine chooses", "--join x --pair": "none of the others", "--report /": "is a directory",
	} {
		require.Contains(t, fails(t, newVerification(t).command(nil, strings.Fields(args)...), 1), cause)
	}
	require.Contains(t, fails(t, newVerification(t).command([]string{"HETLINK_TIMEOUT=soon"}), 1), `HETLINK_TIMEOUT="soon" is not valid`)
}

// TestGPUVerify runs a copy of the tree, with no program on its path.
func TestGPUVerify(t *testing.T) {
	needGPU(t)
	v, tree := newVerification(t), t.TempDir()+"/hetlink"
	output(t, exec.Command("cp", "-r", built("dist"), tree))
	cmd := exec.CommandContext(t.Context(), tree+"/bin/hetlink", "verify", "--report", v.path) // each case has its own limit
	cmd.Env = hetlink(t, []string{"CUDA_VISIBLE_DEVICES=0", "PATH="}).Env
	out, err := cmd.CombinedOutput()
	t.Log(v.text())
	require.NoError(t, err, "%s", out)
	cases := strings.Fields(output(t, hetlink(t, []string{"CUDA_VISIBLE_DEVICES=0"}, "verify", "--list")))
	require.Contains(t, cases, "graphs/nvidia0+nvidia0/ipc")
	require.Contains(t, v.summary(), fmt.Sprintf("\n%d ok, 0 with findings, 0 failed, 0 skipped", len(cases)))
}
