package e2e

import (
	"bytes"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

// kvTotal is what the scenarios of tests/ucx/kv.c move by default: whole layers once, and blocks once.
const kvTotal = 2 * 2 * 2000 * 9001

func TestKVCachePassesBetweenVendors(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		ucx
		scenario, lane string
	}{
		{ucx22, "kv_gets cuda rocm", "tcp"}, {ucx22, "kv_puts xpu cuda", "shm"}, {ucx22, "kv_gets host xpu", "shm"},
		{ucx20, "kv_puts rocm host", "tcp"}, {ucx20, "kv_gets cuda cuda", "shm"}, {ucx16, "kv_puts cuda rocm", "shm"},
	} {
		out := c.run(t, c.scenario, harness.Lanes(c.lane))
		require.InDelta(t, kvTotal, sentIn(t, out, c.lane), kvTotal/100, c.scenario)
	}
}

// The block that two pieces share is short in each, and the simulated driver ends a process that batches a short copy.
func TestLongKVBlocksPassWithAndWithoutCUDAsBatches(t *testing.T) {
	t.Parallel()
	const total = 2 * 2000 * 33001
	for _, fault := range []string{"", "no-batches"} {
		out := ucx20.run(t, "kv_puts cuda cuda", harness.Lanes("shm"), "KV_LAYERS=1", "KV_BLOCK=33001", "SIM_FAULT="+fault)
		require.InDelta(t, total, sentIn(t, out, "shm"), total/100, fault)
	}
}

// asWheel copies a UCX and a program for it, with the libraries renamed as auditwheel does.
func (u ucx) asWheel(t *testing.T) (folder string) {
	needDep(t, u.folder)
	folder = t.TempDir()
	files := map[string]string{"ucx": built("out/ucx")}
	for _, stem := range []string{"libucm", "libucp", "libucs", "libuct"} {
		files[stem+"-1.so"] = harness.Dep(u.folder + "/lib/" + stem + ".so.0")
	}
	for name, path := range files {
		code, err := os.ReadFile(path)
		require.NoError(t, err)
		for _, stem := range []string{"libucm", "libucp", "libucs", "libuct"} {
			code = bytes.ReplaceAll(code, []byte(stem+".so.0\x00"), []byte(stem+"-1.so\x00"))
		}
		require.NoError(t, os.WriteFile(filepath.Join(folder, name), code, 0o700))
	}
	return folder
}

func TestUCXOfAWheelLoadsTheTransport(t *testing.T) {
	t.Parallel()
	wheel := ucx22.asWheel(t)
	env := []string{"LD_LIBRARY_PATH=" + wheel + ":" + harness.Sim("cuda"), "UCX_MODULES=hetlink"} // its own modules would load the originals
	require.NoError(t, os.Symlink(ucx22.shim(), wheel+"/libuct_hetlink.so"))                       // UCX looks for its own suffix
	asModule := append([]string{"LD_PRELOAD=" + built("out/libreport.so"), "UCX_PLUGIN_PATH=" + wheel}, env...)
	out := output(t, ucx22.command(t, wheel+"/ucx", asModule, "kv_gets", "cuda", "rocm"))
	require.InDelta(t, kvTotal, sentIn(t, out, "shm"), kvTotal/100)

	// Python loads each locally. The transport that is preloaded is for neither.
	const both = `import ctypes as c, sys
for path in sys.argv[1:]:
    ucp, context = c.CDLL(path), c.c_void_p()
    assert ucp.ucp_init_version(1, 13, (c.c_uint64 * 20)(1, 2), None, c.byref(context)) == 0
    ucp.ucp_context_print_info(context, c.c_void_p.in_dll(c.CDLL(None), "stdout"))`
	out = output(t, ucx13.command(t, "python3", env, "-c", both, harness.Dep("ucx-1.16/lib/libucp.so.0"), wheel+"/libucp-1.so"))
	require.Regexp(t, `(?s)UCP context.*hetlink/memory.*UCP context.*hetlink/memory`, out)
}

// BenchmarkKV moves 100,000 blocks of 45 KiB between two GPUs, or a tenth of that between simulated ones. Every byte is checked.
func BenchmarkKV(b *testing.B) {
	u, env := ucx22, []string{"KV_LAYERS=5"}
	if version := os.Getenv("HETLINK_TEST_UCX"); version != "" {
		// The system's may be older than NIXL allows, and then make a get of active messages if it handles errors.
		u, env = ucx{version: version}, []string{"KV_LAYERS=50", "CUDA_VISIBLE_DEVICES=0", "KV_WITHOUT_ERRORS=1"}
	}
	row := regexp.MustCompile(`whole (\d+) MB/s, blocks (\d+) MB/s`)
	rates := func(out string) (whole, blocks float64) {
		var all [2][]uint64
		for _, found := range row.FindAllStringSubmatch(out, -1) {
			for i := range all {
				rate, _ := strconv.ParseUint(found[1+i], 10, 64)
				all[i] = append(all[i], rate)
			}
		}
		return median(all[0]) / 1000, median(all[1]) / 1000
	}
	env = append(env, "KV_BLOCK=46080", unpacked)
	_, byHand := rates(u.run(b, "kv_by_hand cuda cuda", append(env, "LD_PRELOAD=", "UCX_TLS=tcp", "UCX_NET_DEVICES=lo")...))
	for _, lane := range []string{"tcp", "shm"} {
		for _, scenario := range []string{"kv_gets", "kv_puts"} {
			out := u.run(b, scenario+" cuda cuda", append(env, "KV_ROUNDS=3", harness.Lanes(lane))...)
			require.Greater(b, sentIn(b, out, lane), 6*5*2000*46080)
			whole, blocks := rates(out)
			b.Logf("%s, %s: blocks %.2f GB/s, %.2f of whole layers' %.2f and %.1f times the %.2f by hand", lane, scenario, blocks, blocks/whole, whole, blocks/byHand, byHand)
		}
	}
}
