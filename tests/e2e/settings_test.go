package e2e

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

func (j *job) file(name, text string) string {
	path := filepath.Join(j.options.Dir, name)
	require.NoError(j, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func TestSettingsComeFromNCCLsFiles(t *testing.T) {
	const text = "# from the administrator\r\nNCCL_IB_DISABLE=true\r\nNCCL_SOCKET_IFNAME=absent0\r\n"
	for _, name := range []string{".nccl.conf", ".rccl.conf", "named"} {
		j := newJob(t, "HETLINK_IFNAME=")
		j.options.Env = append(j.options.Env, "HOME="+j.options.Dir)
		if path := j.file(name, text); name == "named" {
			j.options.Env = append(j.options.Env, "NCCL_CONF_FILE="+path)
		}
		j.refused(j.add(harness.Host).Send(harness.Here, "id"), invalidArgument, `no interface with an address matches "absent0"`)
		j.ok(j.add(harness.Host, "NCCL_SOCKET_IFNAME=lo").Send(harness.Here, "id"))
	}
}

func TestRanksMeetAtNCCLCommID(t *testing.T) {
	for _, letters := range []string{"hccrr", "cc"} {
		j := newJob(t, "NCCL_COMM_ID=localhost:"+freePort(t))
		j.options.Env = append(j.options.Env, keyFile(t, "ours"))
		j.addIslands(letters)
		for range 3 {
			calls := make([]harness.Pending, len(letters))
			for i := len(letters) - 1; i >= 0; i-- {
				calls[i] = j.ranks[i].Send(harness.Here, "init", len(letters), i, j.ranks[i].Do("id").Text)
			}
			for i, r := range j.ranks {
				r.Comm = j.ok(calls[i])
			}
			j.allReduce(float32s, 100_003, sum, layout{})
		}
	}
}

// Each pair's first rank makes its id, as under PyTorch. Rank 3 comes while rank 0 listens.
func TestRankThatWasGivenAnIDJoinsNoOtherAtNCCLCommID(t *testing.T) {
	j := newJob(t, "NCCL_COMM_ID=127.0.0.1:"+freePort(t))
	j.options.Env = append(j.options.Env, keyFile(t, "ours"))
	j.addIslands("hhhh")
	ids, calls := []string{j.ranks[0].Do("id").Text, j.ranks[2].Do("id").Text}, make([]harness.Pending, 4)
	join := func(i int) { calls[i] = j.ranks[i].Send(harness.Here, "init", 2, i%2, ids[i/2]) }
	join(0)
	join(3)
	time.Sleep(500 * time.Millisecond)
	join(1)
	j.among(calls, 0, 1).allReduce(float32s, 1009, sum, layout{})
	join(2)
	j.among(calls, 2, 3).allReduce(float32s, 1009, sum, layout{})
}

func TestNCCLCommIDNeedsTheKey(t *testing.T) {
	j := newJob(t, "NCCL_COMM_ID=127.0.0.1:"+freePort(t))
	j.refused(j.add(harness.Host).Send(harness.Here, "id"), invalidArgument, "NCCL_COMM_ID needs HETLINK_KEY_FILE")
	first := j.add(harness.Host, keyFile(t, "ours"))
	second := j.add(harness.Host, keyFile(t, "theirs"))
	first.Send(harness.Background, "init", 2, 0, first.Do("id").Text)
	j.refused(second.Send(harness.Here, "init", 2, 1, second.Do("id").Text), invalidUsage, "holds another key")
	bad := j.add(harness.Host, "NCCL_COMM_ID=127.0.0.1", keyFile(t, "ours"))
	j.refused(bad.Send(harness.Here, "id"), invalidArgument, `NCCL_COMM_ID="127.0.0.1" is not valid`)
}

func TestRankWithoutHetlinkIsReported(t *testing.T) {
	t.Parallel()
	j := newJob(t)
	ours, plain := j.addWithLibrary(harness.SimCUDA), j.addWithLibrary(harness.SimCUDA, "LD_PRELOAD=")
	start, theirs := time.Now(), plain.Do("id").Text
	j.refused(j.add(harness.Host).Send(harness.Here, "init", 2, 1, theirs), invalidArgument, "start the rank that made it with `hetlink run`")
	ours.Send(harness.Background, "init", 2, 1, theirs)
	j.logs(ours, "start the rank that made it with `hetlink run`")

	ours.Send(harness.Background, "init", 2, 0, ours.Do("id").Text, 1)
	j.logs(ours, "started without `hetlink run`")
	require.Contains(t, ours.Log(), "ranks [1]")
	require.Less(t, time.Since(start), 10*time.Second)
}

func TestMisspeltSettingIsNamedOnce(t *testing.T) {
	r := newJob(t).add(harness.Host, "HETLINK_TIMOUT=5")
	for range 2 {
		require.NoError(t, r.Do("id").Err())
	}
	require.NoError(t, r.Finish())
	require.Regexp(t, `^.*HETLINK_TIMOUT is not a setting .* HETLINK_TIMEOUT.*\n$`, r.Log())
}
