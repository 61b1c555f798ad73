package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

type finding struct{ Topic, Level, Found, Meaning, Fix string }

type seenGPU struct {
	Address, Vendor, Name, Driver string
	Memory                        uint64 `json:"memory_bytes"`
	BAR                           uint64 `json:"bar_bytes"`
}

type examination struct {
	t         testing.TB
	GPUs      []seenGPU
	Libraries []struct{ Name, Path, Version string }
	Findings  []finding
}

// examine also checks that each finding explains itself, and that the status is 1 for an error alone.
func examine(t testing.TB, env []string, command ...string) examination {
	t.Helper()
	e, cmd := examination{t: t}, hetlink(t, env, append([]string{"doctor", "--json", "--"}, command...)...)
	out, err := cmd.Output()
	require.NoError(t, json.Unmarshal(out, &e), "%v: %s", err, out)
	for _, f := range e.Findings {
		require.Equal(t, f.Level != "ok", f.Meaning != "" && f.Fix != "", f)
	}
	require.Equal(t, slices.ContainsFunc(e.Findings, func(f finding) bool { return f.Level == "error" }), err != nil, "%s", out)
	return e
}

func (e examination) find(text string) finding {
	e.t.Helper()
	i := slices.IndexFunc(e.Findings, func(f finding) bool { return strings.Contains(f.Found, text) })
	require.GreaterOrEqual(e.t, i, 0, "no %q in %+v", text, e.Findings)
	return e.Findings[i]
}

func (e examination) passed(memory string, lanes ...string) {
	e.t.Helper()
	for _, lane := range lanes {
		require.Equal(e.t, "ok", e.find(fmt.Sprintf("%s: a checked all-reduce passed on this machine, from %s to %[2]s memory", lane, memory)).Level)
	}
}

func withSimCUDA(env ...string) []string {
	return append([]string{"LD_LIBRARY_PATH=" + harness.Sim("cuda") + ":" + harness.Sim("nvml") + ":" + harness.Sim(""), "CUDA_VISIBLE_DEVICES=0,1"}, env...)
}

func TestDoctorWorksWithoutAGPUAndWritesNothing(t *testing.T) {
	t.Parallel()
	dir := filepath.Join(harness.SocketDir(t), "new")
	e := examine(t, []string{"HETLINK_DIR=" + dir, "HETLINK_LANE=tcp"}, "true")
	e.passed("host", "shm", "tcp")
	require.Contains(t, e.find("HETLINK_LANE is not a setting").Fix, "HETLINK_LANES")
	require.Equal(t, "note", e.find("the only interface is lo").Level)
	require.NoDirExists(t, dir)

	for lanes, level := range map[string]string{"shm": "error", "shm,tcp": "warning"} {
		e := examine(t, []string{"HETLINK_DIR=" + built("go.mod/sockets"), "HETLINK_LANES=" + lanes}, "true")
		require.Equal(t, level, e.find("not a directory").Level)
	}
}

func TestDoctorTriesEachVendor(t *testing.T) {
	t.Parallel()
	search := "LD_LIBRARY_PATH=" + harness.Sim("cuda") + ":"
	examine(t, withSimCUDA(search+harness.Sim("rocm6")), "true").find("shm: a checked all-reduce passed on this machine, from cuda to rocm memory")
	broken := t.TempDir()
	output(t, exec.Command("cp", harness.Sim("rocm6/libamdhip64.so"), broken))
	require.Equal(t, "warning", examine(t, withSimCUDA(search+broken), "true").find("does without hetlink's kernel: the kernel cannot be loaded: libhiprtc").Level)
}

// PyTorch's wheel either holds ROCm and links with it, or loads it from AMD's wheel beside its own.
func TestCommandsFindROCmInsidePyTorch(t *testing.T) {
	t.Parallel()
	for _, folder := range []string{"torch/lib", "_rocm_sdk_core/lib"} {
		site := t.TempDir()
		runtime := filepath.Join(site, folder, "libamdhip64.so.6")
		output(t, exec.Command("install", "-D", harness.Sim("rocm6/libamdhip64.so"), runtime))
		output(t, exec.Command("cp", harness.Sim("rocm6/libhiprtc.so"), filepath.Dir(runtime)))
		output(t, exec.Command("install", "-D", "/dev/null", site+"/torch/__init__.py"))
		require.NoError(t, os.MkdirAll(site+"/torch/lib", 0o700))
		output(t, program(t, "torch", "cc", nil, "-shared", "-o", site+"/torch/lib/libtorch_hip.so", "-Wl,--no-as-needed,-rpath,$ORIGIN", runtime))
		env := []string{"PYTHONPATH=" + site, "PATH=" + harness.Dep("torch/bin") + ":" + os.Getenv("PATH"), "HIP_VISIBLE_DEVICES=0", harness.Lanes("shm")}

		e := examine(t, env)
		e.passed("rocm", "shm")
		require.Contains(t, fmt.Sprint(e.Libraries), "{libamdhip64 "+runtime+" 6.")
		require.Contains(t, output(t, hetlink(t, env, "bench", "sendrecv", "-e", "8", "-n", "1")), "on rocm GPU 0")
		verified(t, env, 0, "--only", "amd0/exchanges").has("ok", "conformance/amd0/exchanges")
	}
}

func TestDoctorSeesSimulatedGPUs(t *testing.T) {
	t.Parallel()
	e := examine(t, withSimCUDA(), "true")
	e.passed("cuda", "ipc", "shm", "tcp")
	e.find("NVIDIA's driver sees 2")
	require.Contains(t, e.GPUs, seenGPU{"0abc:1b:02.0", "NVIDIA", "Simulated GPU", "nvidia 580.1", 80 << 30, 128 << 30})
	require.Contains(t, fmt.Sprint(e.Libraries), "{libnccl "+harness.Sim("libnccl.so.2")+" 2.")
}

func TestDoctorNamesWhatIsWrong(t *testing.T) {
	t.Parallel()
	e := examine(t, withSimCUDA("SIM_FAULT=nvml", "HETLINK_TIMEOUT=soon", "CCL_PLUGIN=/gone/libhetlink-ccl.so"), "true")
	require.Equal(t, "warning", e.find("NVML: ").Level)
	require.Equal(t, "error", e.find(`HETLINK_TIMEOUT="soon" is not valid`).Level)
	require.Equal(t, "error", e.find("CCL_PLUGIN has /gone/libhetlink-ccl.so, which does not exist").Level)

	e = examine(t, withSimCUDA("SIM_FAULT=mirror", "HETLINK_LANES=ipc,shm"), "true")
	require.Equal(t, "warning", e.find("ipc: the bytes took another lane").Level)
	require.Equal(t, "note", e.find("tcp: the settings leave it out").Level)
}

// TestGPUDoctor compares with nvidia-smi.
func TestGPUDoctor(t *testing.T) {
	needGPU(t)
	e := examine(t, []string{"CUDA_VISIBLE_DEVICES=0"})
	t.Logf("%+v", e)
	e.passed("cuda", "ipc", "shm", "tcp")
	var seen []string
	for _, g := range e.GPUs {
		seen = append(seen, fmt.Sprintf("%s, %s, %d", g.Name, strings.TrimPrefix(g.Driver, "nvidia "), g.Memory>>20))
	}
	for line := range strings.Lines(output(t, exec.Command("nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv,noheader,nounits"))) {
		require.Contains(t, seen, strings.TrimSpace(line))
	}
	var nccl string
	for _, l := range e.Libraries {
		if l.Name == "libnccl" {
			nccl = l.Path
		}
	}
	want, err := os.Stat(os.Getenv("HETLINK_TEST_NCCL"))
	require.NoError(t, err)
	got, err := os.Stat(nccl)
	require.NoError(t, err)
	require.True(t, os.SameFile(want, got), "PyTorch does not load %s", nccl)
	require.NotContains(t, fmt.Sprint(e.Findings), " error ")
}

func TestDoctorSaysWhetherCollectivesUseGPUDirect(t *testing.T) {
	t.Parallel()
	for setting, says := range map[string]string{
		"NCCL_NET_GDR_LEVEL=SYS": `GPUDirect passed its probe on cuda GPU 1, and collectives use it`,
		"NCCL_NET_GDR_LEVEL=":    `on cuda GPU 0, but collectives do without it: the way to sim0 is SYS`,
		"SIM_FAULT=lost-writes":  `no NIC reaches the memory of cuda GPU 0: .*probe came back damaged`,
	} {
		env := withSimNIC(t, withSimCUDA("HETLINK_LANES=rdma", "NCCL_NET_GDR_LEVEL=SYS", setting), harness.Sim("cuda"))
		require.Regexp(t, says, strings.Join(strings.Fields(output(t, hetlink(t, env, "doctor"))), " "))
	}
}
