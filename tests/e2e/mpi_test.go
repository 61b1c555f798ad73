package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

// mpi is an installation, and the program of tests/mpi for its ABI.
type mpi struct {
	folder, program string
	env             []string
}

// Their own support for GPUs is off, since it would take a simulated driver for a real one.
var (
	forOpenMPI = []string{
		"OMPI_ALLOW_RUN_AS_ROOT=1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1", "OMPI_MCA_rmaps_base_oversubscribe=1", "PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe",
		"OMPI_MCA_hwloc_base_binding_policy=none", "PRTE_MCA_hwloc_default_binding_policy=none", "OMPI_MCA_plm_rsh_agent=", "OMPI_MCA_mpi_yield_when_idle=1",
		"OMPI_MCA_accelerator=null", "OMPI_MCA_opal_cuda_support=0", "OMPI_MCA_osc=sm", "OMPI_MCA_coll=^ucc", "OMPI_MCA_btl=self,vader",
	}
	forMPICH = []string{"HYDRA_LAUNCHER=fork", "HYDRA_IFACE=lo", "UCX_TLS=sm,self", "FI_PROVIDER=tcp", "FI_TCP_IFACE=lo", "FI_HMEM=system",
		"MPIR_CVAR_POLLS_BEFORE_YIELD=1", "MPIR_CVAR_ENABLE_HEAVY_YIELD=1"}

	openMPI5, openMPI4 = mpi{"mpi", "mpi", forOpenMPI}, mpi{"openmpi-4", "mpi", forOpenMPI}
	mpich5, mpich3     = mpi{"mpich", "mpich", forMPICH}, mpi{"mpich-3", "mpich", forMPICH}
)

// command starts a rank for each vendor, under `hetlink run` unless the route is empty.
func (m mpi) command(t testing.TB, route, scenarios, vendors string, env ...string) *exec.Cmd {
	search := []string{harness.Dep(m.folder + "/lib"), harness.Sim("xpu"), harness.Sim("")}
	args := []string{"-n", fmt.Sprint(len(strings.Fields(vendors)))}
	if route != "" {
		args = append(args, built("dist/bin/hetlink"), "run", "--route", route, "--")
	}
	cmd := program(t, m.folder, harness.Dep(m.folder+"/bin/mpiexec"), slices.Concat(m.env, harness.NoWatchdog, []string{
		"LD_LIBRARY_PATH=" + strings.Join(search, ":"), "RANK_HIP=" + harness.Sim("rocm6/libamdhip64.so"), "RANK_CUDA=" + harness.Sim("cuda/libcuda.so.1"),
		"CUDA_VISIBLE_DEVICES=0,1", "UCX_MODULES=^cuda",
	}, env), slices.Concat(args, []string{built("out/on-gpus-" + m.program), scenarios}, strings.Fields(vendors))...)
	if route != "ucx" {
		cmd.Env = append(cmd.Env, "OMPI_MCA_pml=ob1")
	}
	cmd.Dir = t.TempDir()
	return cmd
}

// passes returns what the job has printed.
func (m mpi) passes(t testing.TB, route, scenarios, vendors string, env ...string) string {
	t.Helper()
	out, err := m.command(t, route, scenarios, vendors, env...).CombinedOutput()
	require.NoError(t, err, "%s", out)
	for scenario := range strings.SplitSeq(scenarios, ",") {
		require.Contains(t, string(out), "passed "+scenario+"\n")
	}
	return string(out)
}

const everyVendor = "cuda rocm xpu host"

func TestMPITakesEveryVendorsBuffers(t *testing.T) {
	for _, m := range []mpi{openMPI5, mpich5, openMPI4, mpich3} {
		t.Run(m.folder, func(t *testing.T) {
			require.NotContains(t, m.passes(t, "mpi", "queries,collectives,communicators,late,messages", everyVendor), "level=WARN")
		})
	}
}

func TestMPICrashesOnGPUBuffersWithoutThePreload(t *testing.T) {
	out, err := openMPI5.command(t, "", "islands", "cuda rocm").CombinedOutput()
	require.Error(t, err)
	require.Contains(t, string(out), "Segmentation fault")
}

func TestMPINamesWhatItRefuses(t *testing.T) {
	for _, m := range []mpi{openMPI5, mpich5} {
		require.Contains(t, m.passes(t, "mpi", "refusals,mismatch", "cuda rocm host"), "20006")
	}
}

func TestMPIUsesTheIslandsLibraries(t *testing.T) {
	openMPI5.passes(t, "mpi", "islands,collectives", "cuda+ rocm+ cuda+ rocm+", algorithm("library"), harness.Lanes("tcp"))
	openMPI5.passes(t, "mpi", "islands", "cuda+ cuda+", algorithm("library"))
}

func TestMPILeavesManagedMemoryToTheLibrary(t *testing.T) {
	mpich5.passes(t, "mpi", "managed", "cuda cuda", "SIM_FAULT=managed")
}

func TestMPIWorksFromThreadsAndInSessions(t *testing.T) {
	// Without it, a quick rank of MPICH 5.0 reopens the last session's shared memory while a peer still has it, and a message is lost.
	const waitForPeers = "MPIR_CVAR_INIT_SKIP_PMI_BARRIER=0"
	for _, m := range []mpi{openMPI5, mpich5} {
		m.passes(t, "mpi", "threads", "cuda rocm host")
		m.passes(t, "mpi", "sessions", "cuda host", waitForPeers)
	}
}

func TestMPIWithoutAGPUNeverLoadsGo(t *testing.T) {
	for _, sign := range []string{"/dev/nvidiactl", "/dev/kfd", "/dev/dxg", "/sys/module/i915", "/sys/module/xe"} {
		if _, err := os.Stat(sign); err == nil {
			t.Skip("this machine has a GPU")
		}
	}
	openMPI5.passes(t, "mpi", "collectives,messages,without-go", "host host host")
}

func TestRouteUCXBringsMPIAlong(t *testing.T) {
	openMPI5.passes(t, "ucx", "islands,messages", everyVendor)
	require.Positive(t, sentIn(t, openMPI5.passes(t, "ucx", "messages,report", "cuda cuda"), "ipc"), "the preload has staged what UCX could take")
}

// BenchmarkMPI times short calls on host buffers in turns: without the preload, in a job without GPUs, and in one with.
func BenchmarkMPI(b *testing.B) {
	spinning := []string{"OMPI_MCA_mpi_yield_when_idle=0", "MPIR_CVAR_POLLS_BEFORE_YIELD=0", "MPIR_CVAR_ENABLE_HEAVY_YIELD=0"} // each rank has a core
	row := regexp.MustCompile(`(?m)^(\w+) takes (\d+)$`)
	for _, m := range []mpi{openMPI5, mpich5} {
		times := map[string][3][]uint64{}
		for range 9 {
			for i, job := range [][2]string{{"", "host host"}, {"mpi", "host host"}, {"mpi", "cuda cuda"}} {
				for _, found := range row.FindAllStringSubmatch(m.passes(b, job[0], "latency", job[1], spinning...), -1) {
					took, _ := strconv.ParseUint(found[2], 10, 64)
					all := times[found[1]]
					all[i] = append(all[i], took)
					times[found[1]] = all
				}
			}
		}
		for call, t := range times {
			b.Logf("%s, %s: %.0f ns alone, %.0f ns without GPUs, %.0f ns with", m.folder, call, median(t[0]), median(t[1]), median(t[2]))
		}
	}
}
