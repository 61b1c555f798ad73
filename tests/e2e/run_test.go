package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

var hetlinkPath = built("dist/bin/hetlink")

func hetlink(t testing.TB, env []string, args ...string) *exec.Cmd {
	return program(t, "", hetlinkPath, env, args...)
}

// fails expects a status, and returns all that was printed.
func fails(t testing.TB, cmd *exec.Cmd, status int) string {
	t.Helper()
	out, _ := cmd.CombinedOutput()
	require.Equal(t, status, cmd.ProcessState.ExitCode(), "%v: %s", cmd.Args, out)
	return string(out)
}

// underRun returns a job whose ranks have the preload only from a tree's command.
func underRun(t testing.TB, command string, wrapper ...string) *job {
	j := newJob(t, "LD_PRELOAD=", "HETLINK_ANNOUNCE=off")
	j.options.Wrapper = append([]string{command, "run", "--"}, wrapper...)
	return j
}

// reducesFrom runs a checked all-reduce among three vendors' ranks, on the library of this tree.
func (j *job) reducesFrom(tree string) {
	j.join(mixed...).allReduce(float32s, 100_003, sum, layout{})
	j.carried("shm", 400_000)
	require.Contains(j, proc(j, j.ranks[0], "maps"), tree+"/lib/libhetlink.so")
}

func TestRunPreloadsEvenFromAPathWithASpace(t *testing.T) {
	t.Parallel()
	tree := filepath.Join(t.TempDir(), "it's $HOME")
	output(t, exec.Command("cp", "-r", built("dist"), tree))
	j := underRun(t, tree+"/bin/hetlink")
	j.reducesFrom(tree)
	j.finish()

	// What env prints means the same to a shell.
	want := output(t, program(t, "", tree+"/bin/hetlink", nil, "run", "--", "printenv", "VLLM_NCCL_SO_PATH"))
	require.Equal(t, tree+"/lib/libhetlink-preload.so\n", want)
	require.Equal(t, want, output(t, program(t, "", "sh", nil, "-c", `eval "$("$0" env)" && printenv VLLM_NCCL_SO_PATH`, tree+"/bin/hetlink")))
}

func TestRunBecomesItsCommand(t *testing.T) {
	t.Parallel()
	require.Equal(t, "--route a b\n", fails(t, hetlink(t, nil, "run", "sh", "-c", `echo "$@"; exit 7`, "sh", "--route", "a b"), 7))
	require.Contains(t, fails(t, hetlink(t, nil, "run", "--", "no-such-program"), 127), "cannot run no-such-program")
	require.Contains(t, fails(t, hetlink(t, nil, "run", "--", built("go.mod")), 126), "permission denied")
	require.Contains(t, fails(t, hetlink(t, nil, "run"), 1), "needs a command")
	require.Contains(t, fails(t, hetlink(t, []string{"HETLINK_LANES=tpc"}, "run", "true"), 1), `HETLINK_LANES="tpc" is not valid`)
	require.Empty(t, fails(t, hetlink(t, []string{"LD_BIND_NOW=1"}, "run", "true"), 0))

	inherited := func(through ...string) string {
		args := []string{"--nofile=500:", "env", "--ignore-signal=HUP,USR1,PIPE", "--block-signal=TERM,USR2"}
		args = slices.Concat(args, through, []string{"grep", "-hE", "^Sig(Blk|Ign)|open files", "/proc/self/status", "/proc/self/limits"})
		return output(t, program(t, "", "prlimit", nil, args...))
	}
	require.Equal(t, inherited(), inherited(hetlinkPath, "run"))
	cmd := hetlink(t, nil, "run", "sh", "-c", "echo $$")
	pid := output(t, cmd)
	require.Equal(t, fmt.Sprintln(cmd.Process.Pid), pid)
}

func TestRunSelectsTheTransportOfMPI(t *testing.T) {
	t.Parallel()
	mpirun := append([]string{harness.Dep("mpi/bin/mpirun")},
		strings.Fields("--allow-run-as-root --oversubscribe --bind-to none -np 2 --host localhost:2 --mca btl self --mca mpi_yield_when_idle 1")...)
	for _, route := range []string{"ucx", "libfabric"} {
		run := []string{hetlinkPath, "run", "--route", route, "--"}
		for _, args := range [][]string{slices.Concat(run, mpirun), slices.Concat(mpirun, run)} {
			metrics := output(t, program(t, "mpi", args[0], nil, append(args[1:], built("out/mpi"))...))
			require.Greater(t, sentIn(t, metrics, "shm"), 10_000_000, args)
		}
	}
}

func TestRunPicksTheShimOfTheJobsUCX(t *testing.T) {
	t.Parallel()
	for _, u := range everyUCX {
		cmd := u.command(t, hetlinkPath, []string{"LD_PRELOAD=", "UCX_TLS="}, "run", "--route", "ucx", "--", u.tool("ucx_info"), "-d")
		require.Contains(t, output(t, cmd), "Transport: hetlink", u.version)
	}
	require.Contains(t, fails(t, hetlink(t, nil, "run", "--route", "ucx", "--ucx", "1.9", "true"), 1), "the job's UCX is 1.9")
}

func TestRunPutsTheNetPluginWhereNCCLLooks(t *testing.T) {
	t.Parallel()
	const open = `import ctypes, os; [ctypes.CDLL(f"lib{host}-net-{os.environ['NCCL_NET_PLUGIN']}.so").ncclNetPlugin_v10 for host in ("nccl", "rccl")]`
	output(t, program(t, "torch", hetlinkPath, nil, "run", "--route", "net", harness.Dep("torch/bin/python"), "-c", open))
}

func TestRunWarnsOfAStaticNCCL(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "static")
	require.NoError(t, os.WriteFile(path+".c", []byte("void ncclCommInitRank(void) {} int main(void) {}"), 0o600))
	output(t, exec.Command("cc", "-o", path, path+".c"))
	require.Contains(t, fails(t, hetlink(t, nil, "run", "env", path), 0), "the preload will not see its calls")
	require.Equal(t, "warning", examine(t, nil, path).find("linked statically").Level)
}

func TestRunSaysOnceWhatIsInUse(t *testing.T) {
	t.Parallel()
	for letters, want := range map[string]string{
		"ccrh": "4 ranks (1 cpu, 2 cuda, 1 rocm) in 3 islands; across them rank 0 uses shm. hetlink status --job shows more",
		"rr":   "2 ranks (2 rocm) in one island, which the vendor's library carries",
	} {
		j := underRun(t, hetlinkPath)
		j.options.Env = append(j.options.Env, "HETLINK_ANNOUNCE=")
		j.joinIslands(letters).join()
		for i, r := range j.ranks {
			require.Equal(t, map[bool]string{true: "hetlink: " + want + "\n"}[i == 0], r.Log())
		}
	}
}

func TestRunChoosesItsDefaultRoutesByTheProgram(t *testing.T) {
	t.Parallel()
	folder := t.TempDir()
	file := func(name, text string) string {
		require.NoError(t, os.WriteFile(filepath.Join(folder, name), []byte(text), 0o600))
		return filepath.Join(folder, name)
	}
	output(t, exec.Command("cc", "-o", folder+"/intel", file("intel.c", "int main(void) {}"), "-Wl,--no-as-needed", harness.Sim("intel/libccl.so.2")))
	for command, want := range map[string]string{
		"mpirun -n 2 " + built("out/on-gpus-mpi"): "mpi preload", "sh " + file("a.py", "from mpi4py import MPI"): "mpi preload",
		built("out/rank"): "preload", "sh " + file("b.py", "import mpi4py, torch"): "preload", folder + "/intel": "ccl preload",
	} {
		printed := output(t, program(t, "mpi", hetlinkPath, nil, append([]string{"env", "--"}, strings.Fields(command)...)...))
		preloads := regexp.MustCompile(`LD_PRELOAD=.*`).FindString(printed)
		require.Equal(t, want, strings.TrimSpace(regexp.MustCompile(`[^:]*libhetlink-(\w+)\.so:?`).ReplaceAllString(preloads, "$1 ")), command)
	}
}
