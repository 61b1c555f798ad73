package e2e

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

// python runs stock PyTorch's, in tests/torch.
func python(t testing.TB, env []string, args ...string) *exec.Cmd {
	t.Helper()
	env = append([]string{"PYTHONPATH=" + built("dist/lib/python"), "GLOO_SOCKET_IFNAME=lo", "OMP_NUM_THREADS=1", "PYTHONDONTWRITEBYTECODE=1", "PYTHONFAULTHANDLER=1"}, env...)
	cmd := program(t, "torch", harness.Dep("torch/bin/python"), env, args...)
	cmd.Dir = filepath.Join(harness.Root(), "tests/torch")
	return cmd
}

func torchrun(t testing.TB, ranks int, script string, env ...string) string {
	t.Helper()
	args := strings.Fields(fmt.Sprintf("-m torch.distributed.run --nproc-per-node %d --master-addr 127.0.0.1 --master-port %s %s", ranks, freePort(t), script))
	return output(t, python(t, env, args...))
}

// The test of the wheel does the same over shared memory.
func TestTorchBackendMatchesGloo(t *testing.T) {
	t.Parallel()
	require.Equal(t, 3, strings.Count(torchrun(t, 3, "collectives.py", harness.Lanes("tcp")), "matches"))
}

func TestTorchBackendRunsRandomProgramsLikeGloo(t *testing.T) {
	t.Parallel()
	programs := map[bool]string{false: "40", true: "1000"}[thorough]
	require.Equal(t, 3, strings.Count(torchrun(t, 3, "programs.py "+programs), "matches"))
}

func TestTorchBackendPutsUpWithWhatProgramsDo(t *testing.T) {
	t.Parallel()
	require.Equal(t, 2, strings.Count(torchrun(t, 2, "habits.py", "HETLINK_TORCH_REPLACES=gloo"), "passed"))
}

func TestTorchBackendHasTheWholeInterface(t *testing.T) {
	t.Parallel()
	require.Equal(t, 3, strings.Count(torchrun(t, 3, "interface.py", "HETLINK_TORCH_REPLACES=gloo"), "passed"))
}

func TestTorchBackendKeepsXPUTensorsOnTheGPU(t *testing.T) {
	t.Parallel()
	env := append(syclOnSimulatedGPU(), "HETLINK_TORCH_REPLACES=nccl,xccl")
	require.Equal(t, 3, strings.Count(torchrun(t, 3, "xpu.py", env...), "stayed on the GPU"))
}

// The ranks with only a CPU also train a model, to the loss that all-to-all calls give.
func TestDeepEPsAPIServesItsCallers(t *testing.T) {
	t.Parallel()
	routed := strings.Split(output(t, hetlink(t, nil, "run", "--route", "ep", "env", "-0")), "\x00")
	for devices, env := range map[string][]string{"cpu,cpu,cpu": {harness.Lanes("tcp")}, "xpu,cpu,xpu": syclOnSimulatedGPU()} {
		require.Equal(t, 3, strings.Count(torchrun(t, 3, "experts.py "+devices, append(routed, env...)...), `"losses"`))
	}
}

func TestTorchBackendTrainsOnAfterAKill(t *testing.T) {
	t.Parallel()
	for _, how := range []string{"destroy", "shrink"} { // without torchrun, which would end the survivors
		var ranks [3]*exec.Cmd
		var printed [3]bytes.Buffer
		folder := t.TempDir()
		for i := range ranks {
			ranks[i] = python(t, []string{fmt.Sprint("RANK=", i)}, "survivors.py", how, folder)
			ranks[i].Stdout, ranks[i].Stderr = &printed[i], &printed[i]
			require.NoError(t, ranks[i].Start())
		}
		require.ErrorContains(t, ranks[2].Wait(), "killed", printed[2].String())
		for i, rank := range ranks[:2] {
			require.NoError(t, rank.Wait(), printed[i].String())
			require.Contains(t, printed[i].String(), "trained among 2")
		}
	}
	require.Equal(t, 3, strings.Count(torchrun(t, 3, "--max-restarts 1 survivors.py restart "+t.TempDir()), "trained among 3"))
}

type training struct {
	Rank               int
	Backend, Gradients string
	Losses             []float64
}

func train(t *testing.T, arguments string, env ...string) (ranks [2]training) {
	for line := range strings.Lines(torchrun(t, len(ranks), "train.py "+arguments, env...)) {
		if rank := (training{}); json.Unmarshal([]byte(line), &rank) == nil {
			ranks[rank.Rank] = rank
		}
	}
	require.Equal(t, ranks[0].Gradients, ranks[1].Gradients, "the replicas differ")
	return ranks
}

func TestTorchBackendTrainsLikeGloo(t *testing.T) {
	t.Parallel()
	const replaces = "HETLINK_TORCH_REPLACES=nccl,xccl,ccl"
	want := train(t, "gloo sharded", replaces)
	require.Equal(t, "gloo", want[0].Backend)
	require.Less(t, want[0].Losses[19], want[0].Losses[0]/2)
	routed := strings.Split(output(t, hetlink(t, nil, "run", "--route", "torch", "env", "-0")), "\x00")
	cases := [][]string{{"hetlink sharded"}, append([]string{"nccl", "PYTHONPATH="}, routed...)}
	if thorough {
		cases = append(cases, []string{"cpu:gloo,xpu:ccl", replaces}, []string{"", replaces})
	}
	for _, c := range cases {
		for i, rank := range train(t, c[0], c[1:]...) {
			require.Equal(t, "hetlink", rank.Backend, c)
			require.InEpsilonSlice(t, want[i].Losses[:max(20, len(rank.Losses))], rank.Losses, 1e-5, c)
		}
	}
}

// It runs the manual's script and commands as its last paragraph says, but for fewer steps.
func TestRecipeForTwoHostsWithNoGPU(t *testing.T) {
	t.Parallel()
	manual, err := os.ReadFile(built("docs/train.md"))
	require.NoError(t, err)
	_, recipe, _ := strings.Cut(string(manual), "## Two hosts with no GPU")
	folder, port := t.TempDir(), freePort(t)
	script := regexp.MustCompile("(?s)```python\n(.*?)```").FindStringSubmatch(recipe)[1]
	require.NoError(t, os.WriteFile(folder+"/train.py", []byte(strings.Replace(script, "10_000", "5", 1)), 0o600))
	var hosts sleepers
	defer hosts.Wait()
	commands := regexp.MustCompile(`(?m)^hetlink (run .*)`).FindAllStringSubmatch(recipe, -1)
	require.Len(t, commands, 2)
	for host, command := range commands {
		hosts.run(t, fmt.Sprint("host ", host), func(t *testing.T) {
			env := []string{"PATH=" + harness.Dep("torch/bin") + ":" + os.Getenv("PATH"), "HETLINK_DIR=" + harness.SocketDir(t), "OMP_NUM_THREADS=1", "PYTHONDONTWRITEBYTECODE=1"}
			cmd := program(t, "torch", hetlinkPath, env, strings.Fields(strings.Replace(command[1], "green", "127.0.0.1 --master-port "+port, 1))...)
			cmd.Dir = folder
			printed := fails(t, cmd, 0)
			require.NotContains(t, printed, "Warning")
			require.Equal(t, host == 0, strings.Contains(printed, "2 ranks (2 cpu) in 2 islands; across them rank 0 uses tcp"))
		})
	}
}

func TestTorchBackendNamesFaults(t *testing.T) {
	require.Equal(t, 2, strings.Count(torchrun(t, 2, "faults.py"), "failed well"))
}

func TestTorchBackendSurvivesARestart(t *testing.T) {
	require.Equal(t, 2, strings.Count(torchrun(t, 2, "--max-restarts 1 restart.py"), "2.0"))
}

func BenchmarkTorchBackend(b *testing.B) {
	for _, lane := range []string{"shm", "tcp"} {
		b.Log(lane, torchrun(b, 2, "bench.py", harness.Lanes(lane)))
	}
}
