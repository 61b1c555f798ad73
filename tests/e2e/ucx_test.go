package e2e

import (
	"cmp"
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

// ucx is an installation of UCX. Without a folder it is the system's.
type ucx struct{ version, folder, prefix string }

var (
	ucx13, ucx16, ucx22 = ucx{"1.13", "ucx-1.13", "usr"}, ucx{"1.16", "ucx-1.16", ""}, ucx{"1.22", "mpi", ""}
	ucx20               = ucx{"1.20", "ucx-1.20", ""}

	everyUCX = []ucx{ucx13, ucx16, {"1.18", "ucx-1.18", ""}, ucx20, ucx22}
)

func (u ucx) shim() string { return built("dist/lib/ucx/" + u.version + "/libuct_hetlink.so.0") }

func (u ucx) tool(name string) string {
	if u.folder == "" {
		return name
	}
	return harness.Dep(filepath.Join(u.folder, u.prefix, "bin", name))
}

// command has no transport but hetlink, finds the simulated drivers, and ends by printing hetlink's metrics.
func (u ucx) command(t testing.TB, path string, env []string, args ...string) *exec.Cmd {
	lib := harness.Dep(filepath.Join(u.folder, u.prefix, "lib"))
	search := []string{lib, lib + "/x86_64-linux-gnu", harness.Dep("fabric/usr/lib/x86_64-linux-gnu"), harness.Sim("cuda"), harness.Sim("xpu")}
	if u.folder == "" { // with the system's drivers too
		search = filepath.SplitList(os.Getenv("LD_LIBRARY_PATH"))
	}
	return program(t, u.folder, path, slices.Concat([]string{
		"LD_LIBRARY_PATH=" + strings.Join(search, ":"), "RANK_HIP=" + harness.Sim("rocm6/libamdhip64.so"), "RANK_HETLINK=" + built("dist/lib/libhetlink.so"), raceOptions,
		"LD_PRELOAD=" + u.shim() + ":" + built("out/libreport.so"), "UCX_TLS=hetlink", "CUDA_VISIBLE_DEVICES=0,1",
		"UCX_MODULES=^cuda", // conda-forge's would take the simulated driver for a real one
	}, env), args...)
}

// run returns all that a scenario of tests/ucx prints. UCX must have no complaint.
func (u ucx) run(t testing.TB, scenario string, env ...string) string {
	t.Helper()
	out, err := u.command(t, built("out/ucx"), env, strings.Fields(scenario)...).CombinedOutput()
	require.NoError(t, err, "%s:\n%s", scenario, out)
	require.NotRegexp(t, `UCX +(WARN|ERROR)`, string(out), scenario)
	return string(out)
}

func (u ucx) perftest(t testing.TB, env []string, args ...string) string {
	port, args := freePort(t), slices.Clip(args)
	env = append(slices.Clip(env), "HETLINK_DIR="+harness.SocketDir(t))
	command := func(more ...string) *exec.Cmd {
		return u.command(t, u.tool("ucx_perftest"), env, append(args, more...)...)
	}
	return withServer(t, port, command("-p", port), command("-p", port, "127.0.0.1"))
}

// eachUCX gives the versions the two lanes in turn.
func eachUCX(t *testing.T, test func(t *testing.T, u ucx, lane string)) { onUCX(t, everyUCX, test) }

func onUCX(t *testing.T, versions []ucx, test func(t *testing.T, u ucx, lane string)) {
	for i, u := range versions {
		lane := []string{"shm", "tcp"}[i%2]
		t.Run(u.version+" "+lane, func(t *testing.T) { test(t, u, lane) })
	}
}

func TestUCXListsTheTransport(t *testing.T) {
	eachUCX(t, func(t *testing.T, u ucx, _ string) {
		require.Regexp(t, `(?s)Memory domain: hetlink\n.*Transport: hetlink\n# +Device: memory.*Device: lo.*peer failure.*Device: copy`,
			output(t, u.command(t, u.tool("ucx_info"), nil, "-d")))
	})
	asModule := []string{"LD_PRELOAD=", "UCX_PLUGIN_PATH=" + filepath.Dir(ucx22.shim())}
	require.Contains(t, output(t, ucx22.command(t, ucx22.tool("ucx_info"), asModule, "-d")), "Transport: hetlink")
}

func TestUCXShimHarmsNothingElse(t *testing.T) {
	alone := filepath.Join(t.TempDir(), "libuct_hetlink.so.0") // with no transport beside it to hand over to
	output(t, program(t, "mpi", "cp", nil, ucx22.shim(), alone))
	out, err := ucx16.command(t, ucx16.tool("ucx_info"), []string{"LD_PRELOAD=" + alone}, "-d").CombinedOutput()
	require.NoError(t, err)
	require.Regexp(t, `this transport is for UCX 1.22, but .* is of UCX 1.16.0. That needs lib/ucx/1.16`, string(out))
	require.NotContains(t, string(out), "Transport: hetlink")
	require.Contains(t, string(out), "Transport: self")

	maps := output(t, ucx22.command(t, "cat", []string{"LD_LIBRARY_PATH="}, "/proc/self/maps"))
	require.Contains(t, maps, "libuct_hetlink")
	require.NotRegexp(t, `libhetlink\.so|libuct\.so`, maps, "a program without UCX loads neither that nor Go")

	for _, u := range []ucx{ucx13, ucx22} { // one has assertions, which move the mode
		out, err = u.command(t, u.tool("ucx_perftest"), nil, strings.Fields("-l -x hetlink -d memory -t am_lat -A signal")...).CombinedOutput()
		require.Error(t, err)
		require.Contains(t, string(out), "UCS_ASYNC_MODE_SIGNAL is not offered")
	}
}

// batch returns the arguments that make ucx_perftest run each test with each of the options.
func batch(t *testing.T, tests string, options ...string) (args []string, runs int) {
	var lines []string
	for test := range strings.SplitSeq(tests, ",") {
		for _, option := range options {
			lines = append(lines, fmt.Sprintf("passed -t %s -n 20 -w 2 %s\n", test, option))
		}
	}
	file := filepath.Join(t.TempDir(), "batch")
	require.NoError(t, os.WriteFile(file, []byte(strings.Join(lines, "")), 0o600))
	return []string{"-f", "-b", file}, len(lines)
}

func TestUCXPassesPerftest(t *testing.T) {
	t.Parallel()
	const long = 300_000
	rows := regexp.MustCompile(`(?m)^ *(passed +)?20( +[\d.]+){7}$`)
	versions := []ucx{ucx13, ucx16, ucx22}
	if thorough {
		versions = everyUCX
	}
	onUCX(t, versions, func(t *testing.T, u ucx, lane string) {
		args, runs := batch(t, "tag_lat,tag_bw,tag_sync_lat,stream_lat,stream_bw,ucp_am_lat,ucp_am_bw,ucp_put_lat,ucp_put_bw",
			"-s 8", fmt.Sprint("-e -s ", long), fmt.Sprint("-E sleep -s ", long))
		out := u.perftest(t, []string{harness.Lanes(lane)}, args...)
		require.Len(t, rows.FindAllString(out, -1), runs, out)
		require.Greater(t, sentIn(t, out, lane), runs*2/3*20*long)

		waiting := "-E sleep"
		if u.version >= "1.20" { // their get test sleeps through its last step, on UCX's own tcp too
			waiting = "-E poll"
		}
		args, runs = batch(t, "ucp_get", "-s 8", fmt.Sprint("-e -s ", long), fmt.Sprint(waiting, " -s ", long))
		out = u.perftest(t, []string{harness.Lanes(lane)}, args...)
		require.Len(t, rows.FindAllString(out, -1), runs, out)
		require.Regexp(t, `received_bytes_total\{lane="`+lane+`"\} 1\d{7}\n`, out)

		args, runs = batch(t, "am_lat,am_bw -D bcopy -s 20000,am_bw -D zcopy -s 20000,put_lat,put_bw -D zcopy -s 300000,get -D bcopy -s 3000", "")
		out = u.perftest(t, []string{harness.Lanes(lane)}, append(args, "-x", "hetlink", "-d", "lo")...)
		require.Len(t, rows.FindAllString(out, -1), runs, out)
		require.Greater(t, sentIn(t, out, lane), 20*long)
	})
}

func TestUCXConnectsBySocketAddress(t *testing.T) {
	for _, c := range []struct {
		ucx
		scheme, lane string
	}{{ucx13, "put_zcopy", "shm"}, {ucx13, "get_zcopy", "tcp"}, {ucx22, "put_zcopy", "tcp"}, {ucx22, "get_zcopy", "shm"}} {
		out := c.run(t, "gigabyte", "UCX_RNDV_SCHEME="+c.scheme, harness.Lanes(c.lane), "UCX_PROTO_INFO=y")
		require.InDelta(t, 1<<30, sentIn(t, out, c.lane), 1<<20)
		if c.ucx == ucx22 {
			require.Regexp(t, map[string]string{"put_zcopy": "zero-copy .*write to remote", "get_zcopy": "zero-copy read from remote"}[c.scheme]+` +\| .*hetlink/`, out)
		}
	}
}

// sizesTotal is what the scenario "sizes" sends, both ways.
const sizesTotal = 2 * 73_299_445

func TestUCXCarriesMixedVendors(t *testing.T) {
	eachUCX(t, func(t *testing.T, u ucx, lane string) {
		cache, scheme := "UCX_MEMTYPE_CACHE=y", "UCX_RNDV_SCHEME=get_zcopy"
		if u == ucx16 || u == ucx22 {
			cache, scheme = "UCX_MEMTYPE_CACHE=n", "UCX_RNDV_SCHEME=put_zcopy"
		}
		require.InDelta(t, sizesTotal, sentIn(t, u.run(t, "sizes cuda rocm", harness.Lanes(lane), cache), lane), 100_000)
		if u.version >= "1.18" {
			require.InDelta(t, sizesTotal, sentIn(t, u.run(t, "sizes xpu cuda", harness.Lanes(lane), scheme), lane), 100_000)
		}
	})
}

func TestUCXPassesOneVendorsBuffersByIPC(t *testing.T) {
	for u, vendors := range map[ucx]string{ucx13: "rocm rocm", ucx16: "cuda cuda", ucx22: "xpu xpu"} {
		require.Greater(t, sentIn(t, u.run(t, "sizes "+vendors), "ipc"), sizesTotal*99/100, "UCP did not stage them")
	}
}

// TestGPUUCX needs the system's UCX, and a real GPU.
func TestGPUUCX(t *testing.T) {
	u := ucx{version: os.Getenv("HETLINK_TEST_UCX")}
	if u.version == "" {
		t.Skip("needs a GPU and UCX: make test-gpu")
	}
	for _, lane := range allLanes {
		env := []string{harness.Lanes(lane), "CUDA_VISIBLE_DEVICES=0"}
		require.Greater(t, sentIn(t, u.run(t, "sizes cuda cuda", env...), lane), sizesTotal*99/100)
		require.Greater(t, sentIn(t, u.run(t, "passive cuda cuda", env...), lane), 14_000_000)
		for _, scenario := range []string{"kv_gets", "kv_puts"} {
			for _, block := range []string{"KV_BLOCK=9001", "KV_BLOCK=9216", "KV_BLOCK=32769"} { // only the longest go in batches
				require.Greater(t, sentIn(t, u.run(t, scenario+" cuda cuda", append(env, block, "KV_WITHOUT_ERRORS=1")...), lane), kvTotal/3) // IPC takes only the whole layers
			}
		}
	}
}

func TestUCXSendsFromABufferThatHasReceived(t *testing.T) {
	for _, u := range everyUCX {
		require.Greater(t, sentIn(t, u.run(t, "both_ways", harness.Lanes("shm"), "UCX_RNDV_SCHEME=get_zcopy"), "shm"), 16<<20)
	}
}

func TestUCXKeepsTheOrderOfAFlood(t *testing.T) {
	eachUCX(t, func(t *testing.T, u ucx, lane string) {
		require.Greater(t, sentIn(t, u.run(t, "flood", harness.Lanes(lane)), lane), 2*9000*8)
	})
}

func TestUCXKeepsTheOrderOfShortAndLongMessagesAndWakesForBoth(t *testing.T) {
	eachUCX(t, func(t *testing.T, u ucx, lane string) {
		require.Greater(t, sentIn(t, u.run(t, "mixed", harness.Lanes(lane)), lane), 1<<20)
		require.Greater(t, sentIn(t, u.run(t, "armed", harness.Lanes(lane)), lane), 4*8)
	})
}

func TestUCXDeliversWhatWasSentBeforeAClose(t *testing.T) {
	eachUCX(t, func(t *testing.T, u ucx, lane string) {
		for _, scenario := range []string{"closing", "overtaking"} {
			require.Greater(t, sentIn(t, u.run(t, scenario, harness.Lanes(lane)), lane), 40*8)
		}
	})
}

func TestUCXFlushWaitsUntilThePeersWorkerHasHadItsMessages(t *testing.T) {
	eachUCX(t, func(t *testing.T, u ucx, lane string) {
		require.Greater(t, sentIn(t, u.run(t, "flushing", harness.Lanes(lane)), lane), 4*8)
		require.Greater(t, sentIn(t, u.run(t, "flushing_behind", harness.Lanes(lane)), lane), 3000)
	})
}

func TestUCXTargetNeedsNoProgress(t *testing.T) {
	eachUCX(t, func(t *testing.T, u ucx, lane string) {
		vendors := cmp.Or(map[ucx]string{ucx13: "host cuda", ucx22: "rocm cuda"}[u], "host host")
		require.Greater(t, sentIn(t, u.run(t, "passive "+vendors, harness.Lanes(lane)), lane), 15_000_000)
		require.Positive(t, sentIn(t, u.run(t, "atomics", harness.Lanes(lane)), lane))
		require.Greater(t, sentIn(t, u.run(t, "fenced", harness.Lanes(lane)), lane), 5_000_000)
	})
}

func TestUCXKeysGrantOnlyTheirRangeWhileRegistered(t *testing.T) {
	for _, u := range []ucx{ucx13, ucx22} {
		require.Regexp(t, "a put of .* outside the range of its remote key", u.run(t, "put_beyond"))
		require.Regexp(t, "a get of .* outside the range of its remote key", u.run(t, "get_before"))
		require.Regexp(t, "a put of .* its remote key is not registered", u.run(t, "put_stale host cuda"))
	}
}

// No package has such a UCP, so a library with its name and the assertion's text stands beside one without.
func TestUCXThatInsistsMayCacheKeys(t *testing.T) {
	for _, u := range []ucx{ucx16, ucx22} {
		insists := "LD_PRELOAD=" + strings.Join([]string{u.shim(), built("out/libreport.so"), harness.Sim("libucp_asserting.so")}, ":")
		require.InDelta(t, sizesTotal, sentIn(t, u.run(t, "sizes cuda rocm", insists), "shm"), 100_000)
		out, _ := u.command(t, built("out/ucx"), []string{insists}, "put_stale").CombinedOutput()
		require.Contains(t, string(out), "!= UCS_OK", "the put should pass")
		require.Contains(t, u.run(t, "put_stale", insists, "UCX_RCACHE_ENABLE=n"), "its remote key is not registered")
	}
}

func TestUCXErrorCallbackFiresForALostPeer(t *testing.T) {
	eachUCX(t, func(t *testing.T, u ucx, lane string) {
		require.Regexp(t, `(?s)(process \d+ on this host|127.0.0.1:\d+): lost on lane `+lane+`.*the callback had: Connection reset`, u.run(t, "killed cuda rocm", harness.Lanes(lane)))
		for _, scenario := range []string{"exited", "closed"} {
			require.Contains(t, u.run(t, scenario, harness.Lanes(lane), "UCX_KEEPALIVE_INTERVAL=1000s"), "the callback had: Connection reset")
		}
	})
}

func TestOpenMPIRunsOverUCX(t *testing.T) {
	for lane, ucc := range map[string]string{"shm": "0", "tcp": "1"} {
		args := strings.Fields(`--allow-run-as-root --oversubscribe --bind-to none -np 3 --host localhost:3 --mca btl self --mca mpi_yield_when_idle 1
			--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any --mca coll_ucc_priority 100 --mca coll_ucc_verbose 3 --mca coll_ucc_enable ` + ucc)
		env := []string{"UCX_TLS=hetlink", "UCX_PLUGIN_PATH=" + filepath.Dir(ucx22.shim()), "UCC_TLS=ucp", harness.Lanes(lane)}
		out, err := program(t, "mpi", harness.Dep("mpi/bin/mpirun"), env, append(args, built("out/mpi"))...).CombinedOutput()
		require.NoError(t, err, "%s", out)
		require.Equal(t, ucc == "1", strings.Contains(string(out), "running ucc allreduce"))
		require.Greater(t, sentIn(t, string(out), lane), 20_000_000)
	}
}

// unpacked is for benchmarks whose tools send constant bytes, which would pack to nothing.
const unpacked = "HETLINK_PACK=off"

// BenchmarkUCX runs ucx_perftest on each lane and on UCX's own transport for it, in turns.
// That checks no data, so a scenario that does comes first.
func BenchmarkUCX(b *testing.B) {
	u := ucx22
	if version := os.Getenv("HETLINK_TEST_UCX"); version != "" {
		u = ucx{version: version}
	}
	row := regexp.MustCompile(`(?m)^ +\d+ +[\d.]+ +[\d.]+ +([\d.]+) `)
	for lane, own := range map[string]string{"shm": "sm", "tcp": "tcp"} {
		u.run(b, "sizes", harness.Lanes(lane))
		for _, test := range []struct {
			name                string
			size, timed, warmUp int
		}{{"tag_lat", 8, 30000, 3000}, {"tag_bw", 1 << 20, 1000, 100}, {"tag_bw", 64 << 20, 16, 2}} {
			args := fmt.Sprintf("-f -t %s -s %d -n %d -w %d", test.name, test.size, test.timed, test.warmUp)
			var nanoseconds [2][]uint64
			for range 7 {
				for i, env := range [][]string{{harness.Lanes(lane), unpacked}, {"LD_PRELOAD=", "UCX_TLS=" + own, "UCX_NET_DEVICES=lo"}} {
					out := u.perftest(b, env, strings.Fields(args)...)
					if i == 0 {
						require.GreaterOrEqual(b, sentIn(b, out, lane), test.size*test.timed)
					}
					nanoseconds[i] = append(nanoseconds[i], nanosecondsIn(b, out, row))
				}
			}
			ours, theirs := median(nanoseconds[0]), median(nanoseconds[1])
			b.Logf("%s, %d bytes: hetlink %.2f us, %s %.2f us: %.2f times as fast", lane, test.size, ours/1000, own, theirs/1000, theirs/ours)
		}
	}
}
