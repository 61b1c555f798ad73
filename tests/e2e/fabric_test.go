package e2e

import (
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

var provider = []string{"FI_PROVIDER_PATH=" + built("dist/lib/libfabric"), "FI_PROVIDER=hetlink"}

// onLibfabric returns a command that runs on Debian's libfabric, and finds the simulated drivers.
func onLibfabric(t testing.TB, path string, env []string, args ...string) *exec.Cmd {
	search := []string{harness.Dep("fabric/usr/lib/x86_64-linux-gnu"), harness.Dep("fabric/lib/x86_64-linux-gnu"), harness.Sim("cuda"), harness.Sim("xpu")}
	env = slices.Concat(provider, []string{
		"LD_LIBRARY_PATH=" + strings.Join(search, ":"), "RANK_HIP=" + harness.Sim("rocm6/libamdhip64.so"), "RANK_HETLINK=" + built("dist/lib/libhetlink.so"), raceOptions,
		"IPATH_NO_BACKTRACE=1", // or one of its libraries takes over the signals
	}, env)
	return program(t, "fabric", path, env, args...)
}

func TestProviderIsListedWithoutLoadingGo(t *testing.T) {
	info := func(args ...string) *exec.Cmd {
		return onLibfabric(t, harness.Dep("fabric/usr/bin/fi_info"), []string{"LD_DEBUG=files"}, args...)
	}
	out, err := info("-v", "-c", "FI_TAGGED|FI_HMEM").CombinedOutput()
	require.NoError(t, err)
	require.Regexp(t, `(?s)FI_TAGGED.*FI_HMEM.*FI_EP_RDM.*prov_name: hetlink\n`, string(out))
	require.Contains(t, string(out), "libhetlink-fi.so")
	require.NotContains(t, string(out), "libhetlink.so")
	for _, refused := range [][]string{{"-t", "FI_EP_MSG"}, {"-t", "FI_EP_DGRAM"}, {"-c", "FI_RMA"}} {
		require.Error(t, info(refused...).Run(), refused)
	}
}

// pingpong returns the client's table.
func pingpong(t testing.TB, env []string, args ...string) string {
	port := freePort(t)
	env = append(env, "HETLINK_DIR="+harness.SocketDir(t))
	command := func(more ...string) *exec.Cmd {
		return onLibfabric(t, harness.Dep("fabric/usr/bin/fi_pingpong"), env, slices.Concat([]string{"-e", "rdm"}, args, more)...)
	}
	return withServer(t, port, command("-B", port), command("-P", port, "127.0.0.1"))
}

func TestProviderPassesPingpong(t *testing.T) {
	for lane, mode := range map[string]string{"shm": "msg", "tcp": "tagged"} {
		require.Regexp(t, `(?m)^1m +3 +=3 `, pingpong(t, []string{harness.Lanes(lane)}, "-p", "hetlink", "-m", mode, "-c", "-S", "all", "-I", "3"))
	}
}

func TestProviderScenarios(t *testing.T) {
	for _, scenario := range []string{"matching", "probing", "flooding", "starving", "devices cuda rocm host", "devices host xpu rocm"} {
		for _, lane := range []string{"shm", "tcp"} {
			t.Run(scenario+" on "+lane, func(t *testing.T) {
				metrics := output(t, onLibfabric(t, built("out/fabric"), []string{harness.Lanes(lane), "CUDA_VISIBLE_DEVICES=0,1"}, strings.Fields(scenario)...))
				require.Greater(t, sentIn(t, metrics, lane), 800_000)
			})
		}
	}
}

func TestProviderPassesGPUBuffersByIPC(t *testing.T) {
	metrics := output(t, onLibfabric(t, built("out/fabric"), []string{"CUDA_VISIBLE_DEVICES=0,1"}, "devices", "cuda", "cuda", "cuda"))
	require.GreaterOrEqual(t, sentIn(t, metrics, "ipc"), 5<<20)
}

func TestProviderNamesALostPeer(t *testing.T) {
	for _, lane := range []string{"shm", "tcp"} {
		require.Contains(t, output(t, onLibfabric(t, built("out/fabric"), []string{harness.Lanes(lane)}, "leaving")), "lost on lane "+lane)
	}
	require.Contains(t, output(t, onLibfabric(t, built("out/fabric"), []string{"FABRIC_EXIT=1"}, "leaving")), "closed")
}

func TestProviderNoticesAPeerThatIsKilledBeforeItsFirstUse(t *testing.T) {
	out, err := onLibfabric(t, built("out/fabric"), nil, "unused").CombinedOutput()
	require.NoError(t, err, "%s", out)
	require.Contains(t, string(out), "no such process listens")
}

func TestOpenMPIRunsOverTheProvider(t *testing.T) {
	args := strings.Fields(`--allow-run-as-root --oversubscribe --bind-to none -np 3 --host localhost:3
		--mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include hetlink --mca btl self --mca coll basic,libnbc,tuned --mca mpi_yield_when_idle 1`)
	for _, lane := range []string{"shm", "tcp"} {
		metrics := output(t, program(t, "mpi", harness.Dep("mpi/bin/mpirun"), append(provider, harness.Lanes(lane)), append(args, built("out/mpi"))...))
		require.Greater(t, sentIn(t, metrics, lane), 20_000_000)
	}
}

// BenchmarkProvider runs fi_pingpong over TCP on hetlink and on libfabric's own provider, in turns.
// Checking the data costs more than moving it, so a short run does that first.
func BenchmarkProvider(b *testing.B) {
	row := regexp.MustCompile(`(?m)^\d.* ([\d.]+) +[\d.]+$`)
	for _, test := range []struct{ size, checked, timed int }{{64 << 20, 2, 10}, {1 << 20, 10, 1000}, {8, 10, 5000}} {
		nanoseconds := map[string][]uint64{}
		for round := range 8 {
			for _, name := range []string{"hetlink", "tcp"} {
				env := []string{"FI_PROVIDER=" + name, "FI_TCP_IFACE=lo", harness.Lanes("tcp"), unpacked, "LD_PRELOAD=" + built("out/libreport.so")}
				args := []string{"-p", name, "-m", "tagged", "-S", strconv.Itoa(test.size), "-I"}
				if round == 0 {
					pingpong(b, env, append(args, strconv.Itoa(test.checked), "-c")...)
					continue
				}
				out := pingpong(b, env, append(args, strconv.Itoa(test.timed))...)
				if name == "hetlink" {
					require.GreaterOrEqual(b, sentIn(b, out, "tcp"), test.size*test.timed)
				}
				nanoseconds[name] = append(nanoseconds[name], nanosecondsIn(b, out, row))
			}
		}
		ours, theirs := median(nanoseconds["hetlink"]), median(nanoseconds["tcp"])
		b.Logf("%d bytes: hetlink %.1f us, tcp %.1f us: %.2f times as fast", test.size, ours/1000, theirs/1000, theirs/ours)
	}
}
