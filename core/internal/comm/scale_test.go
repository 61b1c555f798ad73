package comm

import (
	"fmt"
	"os"
	"regexp"
	"runtime/debug"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/core/internal/bootstrap"
	"github.com/hetlink/hetlink/core/internal/gpu/host"
	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/config"
	"github.com/hetlink/hetlink/tests/harness"
)

// usage is what the process holds.
type usage struct{ kibibytes, descriptors int }

func measure(t testing.TB) usage {
	debug.FreeOSMemory()
	rollup, err := os.ReadFile("/proc/self/smaps_rollup")
	require.NoError(t, err)
	kibibytes, err := strconv.Atoi(string(regexp.MustCompile(`Pss:\s*(\d+)`).FindSubmatch(rollup)[1]))
	require.NoError(t, err)
	descriptors, err := os.ReadDir("/proc/self/fd")
	require.NoError(t, err)
	return usage{kibibytes, len(descriptors)}
}

// crowd joins host ranks in this process, each with a node of its own, and has them all-reduce.
func crowd(t testing.TB, size int) (joining, reducing time.Duration, each usage) {
	dir := harness.SocketDir(t)
	before := measure(t)
	nodes, comms := make([]*link.Node, size), make([]*Communicator, size)
	for i := range nodes {
		var err error
		nodes[i], err = link.NewNode(config.Config{Lanes: []string{"shm"}, Dir: dir, Timeout: 2 * time.Minute})
		require.NoError(t, err)
		defer nodes[i].Close()
	}
	root, err := wire.ParseID(bootstrap.NewID(nodes[0]))
	require.NoError(t, err)
	all := func(f func(rank int) error) time.Duration {
		start := time.Now()
		var running sync.WaitGroup
		for rank := range size {
			running.Go(func() { assert.NoError(t, f(rank)) })
		}
		if running.Wait(); t.Failed() {
			t.FailNow()
		}
		return time.Since(start)
	}
	joining = all(func(rank int) (err error) {
		joined, err := Join(t.Context(), nodes[rank], root, Self{Rank: rank, Size: size, Device: host.Device{}})
		comms[rank] = joined.Communicator
		return err
	})
	reducing = all(func(rank int) error { return sum(t, comms[rank], 4099) })
	after := measure(t)
	all(func(rank int) error { return comms[rank].Close() })
	return joining, reducing, usage{(after.kibibytes - before.kibibytes) / size, (after.descriptors - before.descriptors) / size}
}

// A rank has a listener, and a link to each neighbour in the cube's seven dimensions, and one more in the ring.
// Its link to the root may not have closed yet.
func TestRanksOpenOnlyTheLinksThatTheyUse(t *testing.T) {
	_, _, each := crowd(t, 128)
	require.LessOrEqual(t, each.descriptors, 1+7+1+1)
}

func BenchmarkManyRanks(b *testing.B) {
	for _, size := range []int{16, 128, 512} {
		b.Run(fmt.Sprint(size), func(b *testing.B) {
			joining, reducing, each := crowd(b, size)
			b.ReportMetric(joining.Seconds()*1e3/float64(size), "ms-to-join/rank")
			b.ReportMetric(reducing.Seconds()*1e3/float64(size), "ms-to-reduce/rank")
			b.ReportMetric(float64(each.kibibytes), "KiB/rank")
			b.ReportMetric(float64(each.descriptors), "descriptors/rank")
		})
	}
}
