package e2e

import (
	"debug/elf"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

// Each prints its threads, signals, limits, descriptors and whether Go is mapped.
var bystanders = map[string][]string{
	"shell": {"sh", "-c", `while read -r line; do case $line in Threads*|Sig[BIC]*) echo "$line";; esac; done </proc/$$/status
		ulimit -n; env | grep -v ^LD_ | sort | cksum; grep -c libhetlink.so /proc/$$/maps; cd /proc/$$/fd && echo *`},
	"python": {"python3", "-c", `
import os, resource, zlib
print([x for x in open("/proc/self/status") if x.startswith(("Threads", "SigB", "SigI", "SigC"))])
print(resource.getrlimit(resource.RLIMIT_NOFILE), os.listdir("/proc/self/fd"))
print("libhetlink.so" in open("/proc/self/maps").read())
print(zlib.crc32(repr(sorted(x for x in os.environ.items() if x[0][:3] != "LD_")).encode()))`},
}

func TestPreloadChangesNothingInABystander(t *testing.T) {
	for name, argv := range bystanders {
		t.Run(name, func(t *testing.T) {
			if _, err := exec.LookPath(argv[0]); err != nil {
				t.Skip("needs", argv[0])
			}
			run := func(env ...string) string {
				cmd := exec.Command(argv[0], argv[1:]...)
				cmd.Env = append(os.Environ(), env...)
				out, err := cmd.CombinedOutput() // the loader complains here if it cannot preload
				require.NoError(t, err, string(out))
				return string(out)
			}
			plain := run()
			require.Regexp(t, `Threads:(\t|\\t)1\b`, plain)
			require.Equal(t, plain, run("LD_PRELOAD="+harness.Preload()))
			require.Equal(t, plain, run("LD_PRELOAD="+harness.Preload(), "LD_BIND_NOW=1"))
		})
	}
}

func proc(t require.TestingT, r *harness.Rank, name string) string {
	b, err := os.ReadFile(fmt.Sprintf("/proc/%d/%s", r.PID(), name))
	require.NoError(t, err)
	return string(b)
}

func entries(t require.TestingT, r *harness.Rank, folder string) []os.DirEntry {
	list, err := os.ReadDir(fmt.Sprintf("/proc/%d/%s", r.PID(), folder))
	require.NoError(t, err)
	return list
}

func TestQuestionsDoNotLoadGo(t *testing.T) {
	j := newJob(t, "LD_BIND_NOW=1")
	r := j.add(harness.Host)
	require.EqualValues(t, 22800, j.ok(r.Call("ncclGetVersion", "out")))
	j.ok(r.Call("ncclGroupStart"))
	j.ok(r.Call("ncclGroupEnd"))
	require.Len(t, entries(t, r, "task"), 1)
	require.NotContains(t, proc(t, r, "maps"), "libhetlink.so")
	require.NoError(t, r.Do("id").Err())
	require.Contains(t, proc(t, r, "maps"), "libhetlink.so")
}

// declared returns the functions of hetlink.h, without their prefix.
func declared(t *testing.T) (names []string) {
	for _, file := range []string{"hetlink.h", "hetlink_experts.h"} {
		header, err := os.ReadFile(built("dist/include/" + file))
		require.NoError(t, err)
		for _, match := range regexp.MustCompile(`hetlink_(\w+)\(`).FindAllSubmatch(header, -1) {
			names = append(names, string(match[1]))
		}
	}
	return names
}

// The link's folder, or one above it, may be anybody's.
func TestLinkedShimLoadsTheLibraryOfItsOwnTree(t *testing.T) {
	t.Parallel()
	folder := t.TempDir()
	require.NoError(t, os.Symlink(harness.Preload(), folder+"/preload.so"))
	require.NoError(t, os.Symlink(harness.Sim("libtorch_xpu.so"), folder+"/libhetlink.so"))
	newJob(t, "LD_PRELOAD="+folder+"/preload.so").join(hosts(2)...).allReduce(float32s, 100, sum, layout{})
}

func TestLibrariesExportOnlyTheirAPI(t *testing.T) {
	for file, allowed := range map[string]string{
		"libhetlink-preload.so": "^(p?(nccl|msccl)[A-Z]|(dlsym|hetlink_private_vendor)$)", "libhetlink.so": "^hetlink_(private_|(" + strings.Join(declared(t), "|") + ")$)",
		"libnccl-net-hetlink.so": `^nccl(Net|Tuner)Plugin_v\d+$`, "librccl-net-hetlink.so": `^ncclNetPlugin_v\d+$`,
		"libfabric/libhetlink-fi.so": "^fi_prov_ini$", "libhetlink-ccl.so": "^oneccl[A-Z]", "libhetlink-python.so": "^hetlink_private_(load|enter|leave)$",
		"ucx/1.22/libuct_hetlink.so.0": "^(uct_query_components|ucs_module_global_init|hetlink_private_uct_join)$",
	} {
		library, err := elf.Open(filepath.Join(filepath.Dir(harness.Preload()), file))
		if os.IsNotExist(err) && strings.Contains(file, "/") { // then its own tests are skipped
			continue
		}
		require.NoError(t, err)
		symbols, err := library.DynamicSymbols()
		require.NoError(t, err)
		var exported []string
		for _, s := range symbols {
			if s.Section != elf.SHN_UNDEF {
				require.Regexp(t, allowed, s.Name)
				exported = append(exported, strings.TrimPrefix(strings.TrimPrefix(s.Name, "nccl"), "hetlink_"))
			}
		}
		if file == "libhetlink.so" {
			require.Subset(t, exported, declared(t))
		}
		if file == "libhetlink-preload.so" { // all that PyTorch 2.11 imports
			require.Subset(t, exported, strings.Fields(`AllGather AllReduce AlltoAll AllToAll Bcast Broadcast CommAbort CommCount
				CommDeregister CommDestroy CommFinalize CommGetAsyncError CommInitAll CommInitRank CommInitRankConfig
				CommInitRankScalable CommRegister CommShrink CommSplit CommUserRank CommWindowDeregister CommWindowRegister
				DevCommCreate DevCommDestroy GetErrorString GetLastError GetUniqueId GetVersion GroupEnd GroupSimulateEnd GroupStart
				MemAlloc MemFree Recv RedOpCreatePreMulSum RedOpDestroy Reduce ReduceScatter Send`))
		}
		if file == "libhetlink-ccl.so" { // all of oneapi/ccl.h in 2022.0
			for _, name := range strings.Fields(`AllGather AllReduce AllToAll Broadcast CommAbort CommCount CommDeregister CommDestroy
				CommDevice CommFinalize CommGetAsyncError CommInitAll CommInitRank CommInitRankConfig CommRegister CommSplit CommUserRank
				CommWindowDeregister CommWindowRegister DebugInit ExtractVersionComponents GetErrorString GetLastError GetUniqueId GetVersion
				GroupEnd GroupStart MemAlloc MemFree Recv RedOpCreatePreMulSum RedOpDestroy Reduce ReduceScatter ResetDebugInit Send SetDevice`) {
				require.Contains(t, exported, "oneccl"+name)
			}
		}
		require.NoError(t, library.Close())
	}
}

func TestGoLeavesLimitsAndSignalsAlone(t *testing.T) {
	j := newJob(t)
	j.options.Wrapper = []string{"sh", "-c", `ulimit -Sn 200 && exec "$0"`}
	r := j.join(hosts(2)...).ranks[0]
	j.allReduce(float32s, 1_000_003, sum, layout{})
	require.Regexp(t, `Max open files +200 `, proc(t, r, "limits"))
	for _, task := range entries(t, r, "task") {
		blocked := signalsIn(t, proc(t, r, "task/"+task.Name()+"/status"), "SigBlk")
		for _, signal := range []syscall.Signal{syscall.SIGINT, syscall.SIGTERM, syscall.SIGUSR1, syscall.SIGALRM} {
			require.Equal(t, task.Name() != strconv.Itoa(r.PID()), blocked>>(signal-1)&1 == 1, "%v on thread %s", signal, task.Name())
		}
	}
}

func TestLateSignalHandlerDoesNotCrashTheHost(t *testing.T) {
	eachLane(t, func(j *job, _ string) {
		j.join(hosts(2)...)
		for _, r := range j.ranks {
			j.ok(r.Send(harness.Here, "tick", 200))
		}
		for _, count := range []int{7, 2_000_003} {
			j.allReduce(float16s, count, sum, layout{})
		}
		j.finish()
	})
}

func TestHandlerMayExitInsideACall(t *testing.T) {
	j := newJob(t).join(hosts(2)...)
	r := j.ranks[0]
	j.ok(r.Send(harness.Here, "handle", int(syscall.SIGTERM)))
	call := j.startSum(r, harness.Here, 10)
	time.Sleep(100 * time.Millisecond)
	r.Signal(syscall.SIGTERM)
	require.Equal(t, harness.Exited, call.Wait().Code)
	require.NoError(t, r.Finish())
}

func TestExitHandlerMayDestroyTheCommunicator(t *testing.T) {
	j := newJob(t)
	for _, kind := range mixed {
		j.ok(j.add(kind).Send(harness.Here, "tidy")) // so it runs after hetlink's own
	}
	j.join().allReduce(float32s, 7, sum, layout{})
	for _, r := range j.ranks {
		require.NoError(t, r.Finish())
		require.Empty(t, r.Log())
	}
}

func TestForkedChildGetsAnErrorAndKeepsNothing(t *testing.T) {
	eachLane(t, func(j *job, _ string) {
		r := j.join(mixed...).ranks[2]
		for range 3 { // until every connection is in use
			j.allReduce(float32s, 500_009, sum, layout{})
		}
		require.Equal(j, invalidUsage, r.Do("call_in_child", "ncclCommCount", r.Comm, "out").Code)
		require.Contains(j, r.Log(), "forked")
		j.allReduce(float32s, 7, sum, layout{}) // the child's exit said no goodbye for its parent

		child := j.forkChild(r)
		require.Eventually(j, func() bool { return len(sockets(child)) == 0 }, harness.Patience, time.Millisecond)
		require.NotEmpty(j, sockets(r.PID()))
		maps, err := os.ReadFile(fmt.Sprintf("/proc/%d/maps", child))
		require.NoError(j, err)
		require.NotContains(j, string(maps), "memfd:hetlink")
	})
}

// sockets returns a process's sockets and memfds, and the pipes that it does not share with the test.
func sockets(pid int) []string {
	ours := descriptors(os.Getpid())
	return slices.DeleteFunc(descriptors(pid), func(target string) bool {
		kind, _, _ := strings.Cut(target, ":")
		return kind != "socket" && kind != "/memfd" && (kind != "pipe" || slices.Contains(ours, target))
	})
}

func descriptors(pid int) (targets []string) {
	paths, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", pid))
	for _, path := range paths {
		target, _ := os.Readlink(path)
		targets = append(targets, target)
	}
	return targets
}

func TestCommunicatorsLeaveNothingBehind(t *testing.T) {
	eachLane(t, func(j *job, _ string) {
		r := j.add(harness.SimCUDA)
		j.add(harness.Host)
		require.NoError(j, r.Do("id").Err())
		listeners := sockets(r.PID())
		rounds := 20
		if thorough {
			rounds = 100
		}
		for range rounds {
			j.join().allReduce(float32s, 100_003, sum, layout{})
			for _, r := range j.ranks {
				j.ok(r.Call("ncclCommDestroy", r.Comm))
			}
		}
		require.Eventually(j, func() bool {
			return len(sockets(r.PID())) == len(listeners) && !strings.Contains(proc(j, r, "maps"), "memfd:hetlink")
		}, harness.Patience, 10*time.Millisecond)
		j.join().finish()
		require.Empty(j, j.socketFiles())
	})
}

// Counted in wake-ups and milliseconds on a CPU, which a loaded machine does not add to.
func TestIdleCommunicatorSleeps(t *testing.T) {
	eachLane(t, func(j *job, _ string) {
		r := j.join(harness.SimCUDA, harness.Host).ranks[0]
		j.allReduce(float32s, 500_009, sum, layout{})
		busy := func() int {
			running, turns := activity(j, r)
			return turns + int(running.Milliseconds())
		}
		require.Positive(j, busy())
		require.Eventually(j, func() bool {
			before := busy()
			time.Sleep(300 * time.Millisecond)
			return busy()-before < 10
		}, 10*time.Second, time.Millisecond)
	})
}

func TestCommunicatorsShareTheirThreads(t *testing.T) {
	eachLane(t, func(j *job, _ string) {
		r := j.add(harness.SimCUDA)
		j.add(harness.Host)
		// The simulated driver has a thread for each stream, and names those.
		ours := func() (threads int) {
			for _, task := range entries(j, r, "task") {
				if proc(j, r, "task/"+task.Name()+"/comm") != "simulation\n" {
					threads++
				}
			}
			return threads
		}
		j.join().allReduce(float32s, 1000, sum, layout{})
		first := ours()
		const more = 40
		for range more {
			j.join().allReduce(float32s, 1000, sum, layout{})
		}
		require.Less(j, ours()-first, more/4) // Go adds a few of its own
	})
}

func TestInstalledTreeWorksWhereverItIsMoved(t *testing.T) {
	prefix := t.TempDir()
	out, err := exec.Command("cp", "-r", filepath.Join(harness.Root(), "dist"), prefix).CombinedOutput()
	require.NoError(t, err, string(out))
	link := filepath.Join(prefix, "link.so")
	require.NoError(t, os.Symlink(filepath.Join(prefix, "dist/lib/libhetlink-preload.so"), link))
	j := newJob(t, "LD_PRELOAD="+link).join(hosts(2)...)
	j.allReduce(float32s, 7, sum, layout{})
	require.Contains(t, proc(t, j.ranks[0], "maps"), prefix+"/dist/lib/libhetlink.so")

	require.NoError(t, os.Remove(prefix+"/dist/lib/libhetlink.so"))
	require.Contains(t, j.add(harness.Host).Do("id").Text, "cannot load libhetlink.so")

	other := exec.Command("cc", "-shared", "-o", prefix+"/dist/lib/libhetlink.so", "-xc", "-")
	other.Stdin = strings.NewReader("int hetlink_private_nccl;")
	output(t, other)
	require.Regexp(t, "must be of this release.*hetlink_private_release", j.add(harness.Host).Do("id").Text)
}
