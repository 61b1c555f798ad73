package e2e

import (
	"bufio"
	"encoding/json"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

// sweepResult is what `hetlink bench --json` prints.
type sweepResult struct {
	Size, Wrong int
	Ranks       []struct{ Vendor string }
	Sent        map[string]int `json:"sent_bytes"`
	Rows        []struct {
		Operation string
		Size      int
		Timing    struct {
			Time         float64 `json:"time_us"`
			AlgBW, BusBW float64
		} `json:"out_of_place"`
	}
}

// benchAll runs every operation at the three sizes that the flags give, and expects no wrong element.
func benchAll(t *testing.T, env []string, flags string) (r sweepResult) {
	t.Helper()
	require.NoError(t, json.Unmarshal([]byte(output(t, hetlink(t, env, strings.Fields("bench all -n 2 --json "+flags)...))), &r))
	require.Len(t, r.Rows, 7*3)
	require.Zero(t, r.Wrong)
	return r
}

func TestBenchChecksEveryOperation(t *testing.T) {
	t.Parallel()
	r := benchAll(t, withSimCUDA(), "--ranks 3 -b 12 -e 1M -f 256")
	require.Equal(t, "cuda", r.Ranks[2].Vendor)
	require.Greater(t, r.Sent["ipc"], 10<<20)
	row := r.Rows[2]
	require.Equal(t, []any{"all_reduce", 786_432}, []any{row.Operation, row.Size})
	require.InEpsilon(t, float64(row.Size)/row.Timing.Time/1000, row.Timing.AlgBW, 1e-6)
	require.InEpsilon(t, row.Timing.AlgBW*4/3, row.Timing.BusBW, 1e-6)
}

func TestGPUBench(t *testing.T) {
	needGPU(t)
	for _, lane := range allLanes {
		r := benchAll(t, []string{"CUDA_VISIBLE_DEVICES=0", harness.Lanes(lane)}, "-b 1K -e 4M -f 64")
		require.Equal(t, []struct{ Vendor string }{{"cuda"}, {"cuda"}}, r.Ranks)
		require.Greater(t, r.Sent[lane], 40<<20, lane)
	}
}

// invited starts the first machine's command, and returns the arguments that it prints for the second.
func invited(t *testing.T, first *exec.Cmd) (pasted []string) {
	said, err := first.StderrPipe()
	require.NoError(t, err)
	require.NoError(t, first.Start())
	for lines := bufio.NewScanner(said); pasted == nil && lines.Scan(); {
		if _, rest, found := strings.Cut(lines.Text(), "  hetlink "); found {
			pasted = strings.Fields(rest)
		}
	}
	require.Len(t, pasted, 2)
	return pasted
}

func TestBenchPairsTwoMachinesByWhatOnePrints(t *testing.T) {
	t.Parallel()
	var table strings.Builder
	first := hetlink(t, withSimCUDA(), strings.Fields("bench AllReduce --pair -b 1M -e 1M -n 2")...)
	first.Stdout = &table
	pasted := invited(t, first)
	require.Contains(t, fails(t, hetlink(t, nil, "bench", pasted[1][:len(pasted[1])-4]), 1), "copy it again")
	second := output(t, hetlink(t, []string{"LD_LIBRARY_PATH=" + harness.Sim("rocm6")}, pasted...))
	require.NoError(t, first.Wait())

	row := regexp.MustCompile(`(?m)^ +1048576 +262144 +float +sum +-1( +[0-9.]+){3} +0( +[0-9.]+){3} +0$`)
	require.NotEmpty(t, row.FindString(second), second)
	require.Equal(t, row.FindString(second), row.FindString(table.String()))
	require.Regexp(t, `(?s)rank 0 on .*, on cuda GPU 0.*MiB on tcp\n.*0 OK`, table.String())
	require.Regexp(t, `rank 1 on .*, on rocm GPU 0`, second)
}

func TestBenchRefusesBadInput(t *testing.T) {
	t.Parallel()
	for args, cause := range map[string]string{
		"allreduse": `no operation "allreduse"`, "-e 1,5G": "is not a size", "-b 1M -e 1K": "must be in order", "--ranks 1": "--ranks must be",
		"-f 1": "--factor", "-n 0": "--iterations", "--join x": "copy it again", "--join x -n 3": "the first machine chooses", "--fast": "see hetlink bench --help",
	} {
		require.Contains(t, fails(t, hetlink(t, nil, strings.Fields("bench "+args)...), 1), cause)
	}
}
