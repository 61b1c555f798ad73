package comm

import (
	"fmt"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/hetlink/hetlink/core/internal/bootstrap"
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/host"
	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/mem"
	"github.com/hetlink/hetlink/core/internal/sched"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/config"
	"github.com/hetlink/hetlink/internal/fault"
	"github.com/hetlink/hetlink/tests/harness"
	"github.com/hetlink/hetlink/tests/reference"
)

const ranks = 3

// eachRank runs host ranks in this process, where the race detector sees them.
// A watchdog polls each, as PyTorch's does.
func eachRank(t *testing.T, test func(t *testing.T, c *Communicator)) {
	for _, lane := range []string{"shm", "tcp"} {
		t.Run(lane, func(t *testing.T) {
			defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
			dir := harness.SocketDir(t)
			var nodes [ranks]*link.Node
			for i := range nodes {
				var err error
				nodes[i], err = link.NewNode(config.Config{Lanes: []string{lane}, Interfaces: "=lo", Dir: dir, Timeout: 30 * time.Second})
				require.NoError(t, err)
				defer nodes[i].Close()
			}
			root, err := wire.ParseID(bootstrap.NewID(nodes[0]))
			require.NoError(t, err)
			var running sync.WaitGroup
			defer running.Wait()
			for rank, node := range nodes {
				running.Go(func() {
					joined, err := Join(t.Context(), node, root, Self{Rank: rank, Size: ranks, Device: host.Device{}})
					c := joined.Communicator
					if !assert.NoError(t, err) {
						return
					}
					running.Go(func() {
						for ; !c.health.hasLeft(); runtime.Gosched() {
							_ = c.Err()
							c.Account()
						}
					})
					test(t, c)
				})
			}
		})
	}
}

// sum checks one all-reduce, if it succeeds.
func sum(t testing.TB, c *Communicator, count int) error {
	segment, err := mem.NewPrivate(4 * count)
	if err != nil {
		return err
	}
	defer segment.Close()
	values := unsafe.Slice((*int32)(unsafe.Pointer(&segment.Bytes[0])), count)
	for i := range values {
		values[i] = int32(i + c.topology.Rank)
	}
	at := gpu.AddressOf(segment.Bytes)
	if err := c.Collective(sched.Call{Kind: wire.AllReduce, Src: at, Dst: at, Count: uint64(count), Type: wire.Int32}, 0); err != nil {
		return err
	}
	for i, v := range values {
		if v != int32(c.topology.Size*i+c.topology.Size*(c.topology.Size-1)/2) {
			t.Errorf("element %d is %d", i, v)
			break
		}
	}
	return nil
}

// rotate has every rank send to the next and the previous at once.
func rotate(t *testing.T, c *Communicator, size int) error {
	segment, err := mem.NewPrivate(3 * size)
	if err != nil {
		return err
	}
	defer segment.Close()
	copy(segment.Bytes, reference.Noise(size, c.topology.Rank))
	at, bytes := gpu.AddressOf(segment.Bytes), uint64(size)
	if err := c.Exchange(0, []sched.Transfer{
		{Peer: c.topology.Next(), Sends: true, Address: at, Bytes: bytes},
		{Peer: c.topology.Prev(), Sends: true, Address: at, Bytes: bytes},
		{Peer: c.topology.Prev(), Sends: false, Address: at + bytes, Bytes: bytes},
		{Peer: c.topology.Next(), Sends: false, Address: at + 2*bytes, Bytes: bytes},
	}, []uintptr{0}); err != nil {
		return err
	}
	assert.True(t, slices.Equal(segment.Bytes[size:], slices.Concat(reference.Noise(size, c.topology.Prev()), reference.Noise(size, c.topology.Next()))))
	return nil
}

func TestRanksExchangeAndSplit(t *testing.T) {
	eachRank(t, func(t *testing.T, c *Communicator) {
		assert.NoError(t, rotate(t, c, 1_000_003))
		if child, err := c.Split(int32(c.topology.Rank%2), int32(-c.topology.Rank), nil); assert.NoError(t, err) {
			assert.NoError(t, sum(t, child.Communicator, 1021))
			assert.NoError(t, child.Communicator.Close())
		}
		assert.NoError(t, c.Close())
	})
}

func TestAbortWhileRanksConnectOrSplitEndsEveryRank(t *testing.T) {
	for delay := range 20 {
		var ended atomic.Int32
		eachRank(t, func(t *testing.T, c *Communicator) {
			defer c.Abort()
			if c.topology.Rank == delay%ranks {
				time.AfterFunc(time.Duration(delay*delay)*100*time.Microsecond, c.Abort)
			}
			var err error
			for err == nil {
				var child Child
				if err = rotate(t, c, 70_001); err == nil {
					child, err = c.Split(0, 0, nil)
				}
				if err == nil {
					child.Communicator.Abort()
				}
			}
			if c.topology.Rank != delay%ranks {
				assert.ErrorIs(t, err, fault.Remote)
				assert.ErrorContains(t, err, fmt.Sprintf("rank %d (", delay%ranks))
			}
			for all := (ended.Add(1) + ranks - 1) / ranks * ranks; ended.Load() < all; { // or this rank's leaving could be another's error
				time.Sleep(time.Millisecond)
			}
		})
	}
}

func TestRingReducesAndCloses(t *testing.T) {
	eachRank(t, func(t *testing.T, c *Communicator) {
		for _, count := range []int{1, 1021, 3_000_017} {
			assert.NoError(t, sum(t, c, count))
		}
		assert.NoError(t, c.Close())
	})
}

func TestAbortInMidFlightEndsEveryRank(t *testing.T) {
	eachRank(t, func(t *testing.T, c *Communicator) {
		defer c.Abort()
		if c.topology.Rank == 1 {
			time.AfterFunc(50*time.Millisecond, c.Abort)
		}
		var err error
		for err == nil {
			err = sum(t, c, 200_003)
		}
		if c.topology.Rank != 1 {
			assert.ErrorIs(t, err, fault.Remote)
			assert.ErrorContains(t, err, "rank 1 (")
		}
	})
}

// Another thread's Abort may free the status just after HasEnded has read it.
func TestCutShortReadsNoStatusThatIsGone(t *testing.T) {
	eachRank(t, func(t *testing.T, c *Communicator) {
		assert.NoError(t, sum(t, c, 1))
		assert.NoError(t, c.Close())
		assert.NoError(t, c.health.cutShort())
	})
}
