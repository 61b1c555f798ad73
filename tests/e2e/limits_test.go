package e2e

import (
	"fmt"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/tests/harness"
)

func (j *job) limit(r *harness.Rank, resource int, value uint64) {
	var limit unix.Rlimit
	require.NoError(j, unix.Prlimit(r.PID(), resource, nil, &limit))
	limit.Cur = min(value, limit.Max)
	require.NoError(j, unix.Prlimit(r.PID(), resource, &limit, nil))
}

// limitDescriptors lowers the hard limit too, for good.
func (j *job) limitDescriptors(r *harness.Rank, value uint64) {
	require.NoError(j, unix.Prlimit(r.PID(), unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: value, Max: value}, nil))
}

// Each limit rises until the job works, so that it bites at every step on the way.
func TestLimitsGiveClearErrors(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		name        string
		resource    int
		first, step uint64
		cause       string
	}{
		{"descriptors", unix.RLIMIT_NOFILE, 3, 1, "too many open files"},
		{"addresses", unix.RLIMIT_AS, 100 << 20, 150 << 20, "cannot allocate memory"},
		{"data", unix.RLIMIT_DATA, 10 << 20, 30 << 20, "cannot allocate memory"},
	} {
		t.Run(c.name, func(t *testing.T) {
			eachLane(t, func(j *job, _ string) {
				for value, refusals := c.first, 0; ; value, refusals = value+c.step, refusals+1 {
					require.Less(j, refusals, 40, "no limit is high enough")
					j.ranks = nil
					root, r := j.add(harness.Host, "HETLINK_TIMEOUT=1"), j.add(harness.Host, "HETLINK_TIMEOUT=1")
					j.limit(r, c.resource, value)
					id := root.Do("id").Text
					root.Send(harness.Here, "init", 2, 0, id)
					reply := r.Do("init", 2, 1, id)
					root.Kill()
					require.NoError(j, r.Finish(), "at %d", value)
					if reply.Code == 0 {
						require.Greater(j, refusals, 5)
						return
					}
					require.Contains(j, strings.ToLower(reply.Text+r.Log()), c.cause, "at %d", value)
				}
			})
		})
	}
}

func TestStartThatFoundNoRoomMayBeTriedAgain(t *testing.T) {
	j := newJob(t)
	r := j.add(harness.Host)
	j.limit(r, unix.RLIMIT_NOFILE, 5)
	require.Contains(t, fmt.Sprint(r.Do("id").Err(), r.Log()), "too many open files; raise ulimit -n")
	j.limit(r, unix.RLIMIT_NOFILE, 1024)
	j.join(harness.Host).allReduce(float32s, 1009, sum, layout{})
}

func TestLinkWithoutSpareDescriptorsGoesOn(t *testing.T) {
	for limited := range 2 {
		eachLane(t, func(j *job, _ string) {
			a, b := j.connect(j.add(harness.Host), j.add(harness.Host))
			p := j.prepare(a.Rank, b.Rank, 9_000_001)
			j.limit(j.ranks[limited], unix.RLIMIT_NOFILE, 3)
			sent, received := j.start(a, b, p)
			j.ok(sent)
			j.ok(received)
			j.limit(j.ranks[limited], unix.RLIMIT_NOFILE, 1024)
			j.holds(b.Rank, p.result, p.data, "the message")
		})
	}
}

func TestAllToAllUsesTheHardLimitAndLeavesTheHostItsDescriptors(t *testing.T) {
	t.Parallel()
	const ranks, soft = 20, 40
	j := newJob(t, harness.Lanes("tcp"))
	j.options.Wrapper = []string{"sh", "-c", fmt.Sprintf(`ulimit -Sn %d && exec "$0"`, soft)}
	j.join(hosts(ranks)...).allToAllInPlace(100)
	all, low := entries(t, j.ranks[0], "fd"), 0
	for _, entry := range all {
		if fd, _ := strconv.Atoi(entry.Name()); fd < soft {
			low++
		}
	}
	require.Greater(t, len(all), soft)
	require.Less(t, low, soft/2)
	require.Regexp(t, fmt.Sprintf(`Max open files +%d `, soft), proc(t, j.ranks[0], "limits"))
}

func TestRootWithoutDescriptorsSaysSoToEveryRank(t *testing.T) {
	t.Parallel()
	const ranks = 6
	j := newJob(t, harness.Lanes("tcp")).addIslands(strings.Repeat("h", ranks+1))
	root := j.ranks[ranks]
	id := root.Do("id").Text
	j.limitDescriptors(root, uint64(len(entries(t, root, "fd"))+2))
	var claims [][2]int
	for rank := range ranks {
		claims = append(claims, [2]int{ranks, rank})
	}
	for _, call := range j.inits(id, claims...) {
		require.Regexp(t, "too many open files; raise (its )?ulimit -n", call.Wait().Text)
	}
}
