package coll

import (
	"os"
	"runtime"
	"sync"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/hetlink/hetlink/core/internal/config"
	"github.com/hetlink/hetlink/core/internal/fault"
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/host"
	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/mem"
	"github.com/hetlink/hetlink/core/internal/wire"
)

const ranks = 3

// eachRank runs host ranks in this process, where the race detector sees them.
// A watchdog polls each, as PyTorch's does.
func eachRank(t *testing.T, test func(t *testing.T, c *Communicator)) {
	for _, lane := range []string{"shm", "tcp"} {
		t.Run(lane, func(t *testing.T) {
			defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
			dir, err := os.MkdirTemp("/tmp", "hl")
			require.NoError(t, err)
			defer func() { _ = os.RemoveAll(dir) }()
			var nodes [ranks]*link.Node
			for i := range nodes {
				nodes[i], err = link.NewNode(config.Config{Lanes: []string{lane}, Interfaces: "=lo", Dir: dir, Timeout: 30 * time.Second})
				require.NoError(t, err)
				defer nodes[i].Close()
			}
			root, err := wire.ParseID(NewID(nodes[0]))
			require.NoError(t, err)
			var running sync.WaitGroup
			defer running.Wait()
			for rank, node := range nodes {
				running.Go(func() {
					c, _, err := Join(t.Context(), node, root, Self{Rank: rank, Size: ranks, Device: host.Device{}})
					if !assert.NoError(t, err) {
						return
					}
					running.Go(func() {
						for ; !c.hasLeft(); runtime.Gosched() {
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
func sum(t *testing.T, c *Communicator, count int) error {
	segment, err := mem.NewPrivate(4 * count)
	if err != nil {
		return err
	}
	defer segment.Close()
	values := unsafe.Slice((*int32)(unsafe.Pointer(&segment.Bytes[0])), count)
	for i := range values {
		values[i] = int32(i + c.rank)
	}
	at := gpu.AddressOf(segment.Bytes)
	if err := c.AllReduce(Call{Src: at, Dst: at, Count: uint64(count), Type: wire.Int32}, wire.Sum); err != nil {
		return err
	}
	for i, v := range values {
		if v != int32(ranks*i+ranks*(ranks-1)/2) {
			t.Errorf("element %d is %d", i, v)
			break
		}
	}
	return nil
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
		if c.rank == 1 {
			time.AfterFunc(50*time.Millisecond, c.Abort)
		}
		var err error
		for err == nil {
			err = sum(t, c, 200_003)
		}
		if c.rank != 1 {
			assert.ErrorIs(t, err, fault.Remote)
			assert.ErrorContains(t, err, "rank 1 (")
		}
	})
}
