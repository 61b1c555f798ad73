package e2e

import (
	"debug/elf"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

func TestFunctionsLookedUpInTheVendorsLibraryAreOurs(t *testing.T) {
	j := newJob(t, "RANK_LOOKS_UP=1").joinIslands("ccrr")
	for _, sent := range j.sentBy(func() { j.allReduce(float32s, 100_003, sum, layout{}) }) {
		require.Greater(t, sent, uint64(100_000))
	}
	j.finishIslands("ccrr")
}

// The simulated library ends the process when it gets a handle that is not its own.
func TestNoFunctionOfTheVendorsGetsOurHandle(t *testing.T) {
	j := newJob(t)
	for range 2 {
		require.Zero(t, j.add(harness.SimCUDA).Do("library", harness.Sim("libbound.so")).Code)
	}
	r, third := j.ranks[0], j.add(harness.Host)
	ours := j.join().ranks[0].Comm
	j.ranks = j.ranks[:2]
	id := r.Do("id").Text
	for i, r := range j.ranks {
		j.startInit(r, 2, i, id)
	}
	require.Zero(t, j.outcome(r).Value)
	for function, before := range map[string][]any{
		"ncclFutureCount": nil, "boundCount": nil, "pncclCommCount": nil, "_Z12ncclCommDumpP8ncclCommPi": nil, "ncclFutureCollective": {1, 2, 3, 4, 5, 6, 7},
	} {
		require.EqualValues(t, 2, j.ok(r.Call(function, append(slices.Clone(before), r.Comm, "out")...)), function)
		if call := r.Call(function, append(slices.Clone(before), ours, "out")...); function == "pncclCommCount" {
			require.EqualValues(t, 3, j.ok(call))
		} else {
			j.refused(call, invalidUsage, "ncclFuture.*not across islands|ncclCommDump.*not across islands")
		}
	}
	for _, nearby := range []uint64{ours, 0x4854_4150_5f4e_4942} { // the second spells BIN_PATH, and has a cell's marks
		require.EqualValues(t, 2, j.ok(r.Call("ncclFutureCount", r.Comm, "out", nearby)))
	}
	require.EqualValues(t, 2, j.ok(r.Call("ncclFutureCollective", uint64(0x4854_4150_0000_0002), 1, 3, 4, 5, 6, 7, r.Comm, "out")))
	require.NoError(t, third.Finish())
}

func exportedFunctions(t *testing.T, path string) (names []string) {
	library, err := elf.Open(path)
	require.NoError(t, err)
	defer func() { _ = library.Close() }()
	symbols, err := library.DynamicSymbols()
	require.NoError(t, err)
	for _, s := range symbols {
		if s.Section != elf.SHN_UNDEF && elf.ST_TYPE(s.Info) == elf.STT_FUNC {
			names = append(names, s.Name)
		}
	}
	return names
}

func TestPreloadHasEveryFunctionOfTheNewestNCCLThatTakesACommunicator(t *testing.T) {
	program(t, "nccl", "true", nil)
	var headers []byte
	for _, pattern := range []string{"*.h", "*/*.h"} {
		paths, _ := filepath.Glob(harness.Dep("nccl/include/" + pattern))
		for _, path := range paths {
			text, err := os.ReadFile(path)
			require.NoError(t, err)
			headers = append(headers, text...)
		}
	}
	var wanted []string
	theirs := exportedFunctions(t, harness.Dep("nccl/lib/libnccl.so.2"))
	for _, match := range regexp.MustCompile(`(p?nccl\w+)\s*\([^()]*\bncclComm_t\b`).FindAllSubmatch(headers, -1) {
		if name := string(match[1]); slices.Contains(theirs, name) {
			wanted = append(wanted, name)
		}
	}
	require.Greater(t, len(wanted), 100)
	ours := exportedFunctions(t, harness.Preload())
	require.Empty(t, slices.DeleteFunc(wanted, func(name string) bool { return slices.Contains(ours, name) }))
}

func TestCollectivesWithAConfig(t *testing.T) {
	j := newJob(t).joinIslands("ccr")
	inputs, want := int32s.Problem(int32s.Exact, 3, 300, sum)
	config := func(r *harness.Rank, magic, event uint64) uint64 {
		return j.ok(r.Send(harness.Here, "words", 8, 80, magic, 0, 0, 0, 0, 0, 0, 0, event))
	}
	thirds := func(b []byte) [][]byte { return slices.Collect(slices.Chunk(b, len(b)/3)) }
	var columns [][]byte
	for i := range 3 {
		columns = append(columns, slices.Concat(thirds(inputs[0])[i], thirds(inputs[1])[i], thirds(inputs[2])[i]))
	}
	for function, c := range map[string]struct {
		wants [][]byte
		args  []any
	}{
		"AllReduce": {[][]byte{want, want, want}, []any{300, int32s.Code, sum}}, "Reduce": {j.onlyAt(1, want), []any{300, int32s.Code, sum, 1}},
		"ReduceScatter": {thirds(want), []any{100, int32s.Code, sum}}, "Broadcast": {slices.Repeat(inputs[2:], 3), []any{300, int32s.Code, 2}},
		"AllGather": {slices.Repeat([][]byte{slices.Concat(inputs...)}, 3), []any{300, int32s.Code}}, "AlltoAll": {columns, []any{100, int32s.Code}},
		"Gather": {j.onlyAt(1, slices.Concat(inputs...)), []any{300, int32s.Code, 1}}, "Scatter": {thirds(inputs[0]), []any{100, int32s.Code, 0}},
	} {
		j.each(function, inputs, c.wants, func(i int, r *harness.Rank, from, to uint64) harness.Pending {
			return r.Call("nccl"+function+"Config", slices.Concat([]any{from, to}, c.args, []any{r.Comm, r.Stream, config(r, configMagic, 0) * uint64(i%2)})...)
		})
	}

	r := j.ranks[0]
	at, event := j.upload(r, inputs[0]), j.driver(r, "EventCreate", "out", 2)
	j.refused(r.Call("ncclAllReduceConfig", at, at, 1, int32s.Code, sum, r.Comm, r.Stream, config(r, 1, 0)), invalidArgument, "NCCL_COLLCONFIG_INITIALIZER")
	j.ok(j.startSum(r, harness.Here, 10))
	j.ok(r.Call("ncclAllReduceConfig", at, at, 1, int32s.Code, sum, r.Comm, r.Stream, config(r, configMagic, event)))
	require.NotZero(t, r.Do("driver", "EventQuery", event).Code, "the event does not follow the stream")
}

func TestRevokeReleasesCallsAndLeavesTheCommunicatorForASplit(t *testing.T) {
	j := newJob(t).joinIslands("ccrr")
	for _, r := range j.ranks[:3] {
		j.ok(j.startSum(r, harness.Here, 1000))
	}
	j.refused(j.ranks[0].Call("ncclCommRevoke", j.ranks[0].Comm, 1), invalidArgument, "flags")
	var parents []uint64
	for _, r := range j.ranks {
		j.ok(r.Call("ncclCommRevoke", r.Comm, 0))
		j.ok(r.Send(harness.Here, "sync", r.Stream))
		require.Zero(t, j.ok(r.Call("ncclCommGetAsyncError", r.Comm, "out")))
		require.Contains(t, j.startSum(r, harness.Here, 10).Wait().Text, "revoked")
		j.refused(r.Call("ncclCommRevoke", r.Comm, 0), invalidArgument, "already")
		parents = append(parents, r.Comm)
	}
	child := j.among(j.split(make([][2]int, 4)...), 0, 1, 2, 3)
	child.aligned = true
	child.allReduce(float32s, 100_003, sum, layout{})
	for i, r := range j.ranks {
		j.ok(r.Call("ncclCommDestroy", parents[i]))
	}
}

// As under PyTorch, the ranks that were there pass no id.
func TestGrowAddsRanksOfAnyVendor(t *testing.T) {
	j := newJob(t).joinIslands("cr")
	id := j.ranks[1].Do("growing_id", j.ranks[1].Comm).Text
	j.refused(j.ranks[0].Call("ncclCommGrow", j.ranks[0].Comm, 2, 0, -1, "out", 0), invalidArgument, "grows to 3")
	var calls []harness.Pending
	for i, r := range j.addIslands("ch").ranks {
		if i < 2 {
			calls = append(calls, r.Call("ncclCommGrow", r.Comm, 4, 0, -1, "out", 0))
		} else {
			calls = append(calls, r.Call("ncclCommGrow", 0, 4, j.ok(r.Send(harness.Here, "token", id)), i, "out", 0))
		}
	}
	grown := j.among(calls, 0, 1, 2, 3)
	grown.aligned = true
	grown.allReduce(float32s, 100_003, sum, layout{})
	require.EqualValues(t, 2, j.ok(j.ranks[0].Call("simLatestRanks", "out")))
}

func TestWhatAProgramWantsEncryptedDoesNotCrossInTheClear(t *testing.T) {
	for _, setting := range []string{"off", "on"} {
		j := newJob(t, "HETLINK_ENCRYPT="+setting).addIslands("hh")
		for _, r := range j.ranks {
			j.ok(r.Call("ncclSetEncryption", j.ok(r.Send(harness.Here, "words", 8, 32, configMagic, 1))))
		}
		err := harness.Join(j.ranks)
		require.Equal(t, setting == "off", err != nil && strings.Contains(err.Error(), "set HETLINK_ENCRYPT"), "%v", err)
		require.Equal(t, setting == "on", err == nil)
	}
}
