package e2e

import (
	"encoding/json"
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

// torchrun runs a script of tests/torch on stock PyTorch.
func torchrun(t testing.TB, ranks int, script string, env ...string) string {
	t.Helper()
	env = append([]string{"PYTHONPATH=" + built("dist/lib/python"), "GLOO_SOCKET_IFNAME=lo", "OMP_NUM_THREADS=1", "PYTHONDONTWRITEBYTECODE=1"}, env...)
	args := strings.Fields(fmt.Sprintf("-m torch.distributed.run --nproc-per-node %d --master-addr 127.0.0.1 --master-port %s %s", ranks, freePort(t), script))
	cmd := program(t, "torch", harness.Dep("torch/bin/python"), env, args...)
	cmd.Dir = filepath.Join(harness.Root(), "tests/torch")
	return output(t, cmd)
}

// The test of the wheel does the same over shared memory.
func TestTorchBackendMatchesGloo(t *testing.T) {
	t.Parallel()
	require.Equal(t, 3, strings.Count(torchrun(t, 3, "collectives.py", harness.Lanes("tcp")), "matches"))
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
