package e2e

import (
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

func algorithm(name string) string { return "HETLINK_ALGORITHM=" + name }

// preferringLibraries has short calls use them too, unless the job names an algorithm. Most tests of islands are about the libraries.
func (j *job) preferringLibraries(env []string) []string {
	if slices.ContainsFunc(j.options.Env, func(v string) bool { return strings.HasPrefix(v, algorithm("")) }) {
		return env
	}
	return append(env, algorithm("library"))
}

// addWithLibrary starts a process that has loaded its vendor's library locally, as Python does.
func (j *job) addWithLibrary(kind harness.Kind, env ...string) *harness.Rank {
	r := j.add(kind, j.preferringLibraries(env)...)
	j.aligned = true
	library := harness.Sim(map[string]string{"cuda": "libnccl.so.2", "rocm": "librccl.so.1"}[kind.Vendor])
	if kind == realCUDA {
		library = os.Getenv("HETLINK_TEST_NCCL")
	}
	require.Zero(j, r.Do("library", library).Code, "cannot load %q", library)
	return r
}

// wentToTheVendor checks that every rank has the vendor's own handle for one communicator.
func (j *job) wentToTheVendor() {
	ids := map[uint64]bool{}
	for _, r := range j.ranks {
		ids[j.ok(r.Call("simIdOf", r.Comm, "out"))] = true
		j.ok(r.Call("ncclGroupStart"))
		require.EqualValues(j, 1, j.ok(r.Call("simGroupDepth", "out")))
		j.ok(r.Call("ncclGroupEnd"))
		require.Zero(j, j.ok(r.Call("simGroupDepth", "out")))
		j.refused(r.Call("ncclAllReduce", 0, 0, 8, float32s.Code, sum, r.Comm, 0), invalidArgument, "^the simulated library refused$")
	}
	require.Len(j, ids, 1)
	j.allReduce(float32s, 1021, sum, layout{})
	require.Positive(j, j.ok(j.ranks[0].Call("simLatestBytes", "out")))
}

func TestOneIslandGoesStraightToTheVendor(t *testing.T) {
	for _, kind := range []harness.Kind{harness.SimCUDA, harness.SimROCm6} {
		j := newJob(t)
		for range 3 {
			j.addWithLibrary(kind)
		}
		j.join().wentToTheVendor()
		j.finish()
	}
}

func TestOneGPUOnTwoHostsIsOneIsland(t *testing.T) {
	j := newJob(t, "SIM_GPU_ID=1")
	j.addWithLibrary(harness.SimCUDA, "NCCL_HOSTID=a")
	j.addWithLibrary(harness.SimCUDA, "NCCL_HOSTID=b")
	j.join().wentToTheVendor()
	j.finish()
}

func TestVendorsIDIsForwarded(t *testing.T) {
	j := newJob(t)
	j.addWithLibrary(harness.SimCUDA)
	j.addWithLibrary(harness.SimCUDA)
	for i, call := range j.inits(j.ranks[0].Do("vendor_id").Text, [2]int{2, 0}, [2]int{2, 1}) {
		j.ranks[i].Comm = j.ok(call)
	}
	j.wentToTheVendor()
}

func TestVendorMayCallItsOwnExports(t *testing.T) {
	j := newJob(t)
	r := j.addWithLibrary(harness.SimCUDA)
	comm := j.ok(r.Call("ncclCommInitAll", "out", 1, 0))
	require.EqualValues(t, 1, j.ok(r.Call("ncclCommCount", comm, "out")))
	require.EqualValues(t, 22809, j.ok(r.Call("ncclGetVersion", "out")))
	require.Error(t, r.Do("metrics").Err(), "Go was loaded for nothing")
}

func TestRanksThatTheVendorCannotJoinAreCarried(t *testing.T) {
	for name, second := range map[string]struct {
		kind      harness.Kind
		env, lane string
	}{
		"another vendor":                 {harness.SimROCm6, "SIM_GPU_ID=7", "shm"},
		"another version":                {harness.SimCUDA, "SIM_NCCL_VERSION=22705", "ipc"},
		"another island":                 {harness.SimCUDA, "HETLINK_ISLAND=b", "ipc"},
		"the same GPU":                   {harness.SimCUDA, "SIM_GPU_ID=1", "ipc"},
		"the same GPU by another number": {harness.Kind{Vendor: "cuda", Sim: "cuda"}, "SIM_GPU_ID=1 CUDA_VISIBLE_DEVICES=1", "ipc"},
	} {
		t.Run(name, func(t *testing.T) {
			j := newJob(t)
			j.addWithLibrary(harness.SimCUDA, "SIM_GPU_ID=1")
			j.addWithLibrary(second.kind, strings.Fields(second.env)...)
			j.join().allReduce(float32s, 100_003, sum, layout{})
			j.carried(second.lane, 400_000)
			j.finish()
		})
	}
}
