package comm

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestOnlyALongStallIsAWaitAndOnlyAWholeStretchCounts(t *testing.T) {
	var sampled timing
	// A sample a millisecond: no call, a call that moves, one that stands still, and one that came and went.
	for _, sample := range "........m--m-------m.......!......--" {
		sampled.count(time.Millisecond, sample == '-', sample == '-' || sample == 'm', sample == 'm' || sample == '!')
	}
	require.InDeltaSlice(t, []float64{0.022, 0.005, 0.007}, []float64{sampled.Computing, sampled.Moving, sampled.Waiting}, 1e-9)
	require.InDeltaSlice(t, []float64{0.008, 0.006}, sampled.Stretches, 1e-9)
}

func TestChunksStayCountedWhenACommunicatorCloses(t *testing.T) {
	eachRank(t, func(t *testing.T, c *Communicator) {
		start := c.timeSoFar(0).Chunks
		assert.NoError(t, sum(t, c, 1021))
		assert.Eventually(t, func() bool { return c.timeSoFar(0).Chunks > start }, 10*time.Second, time.Millisecond)
		before := c.timeSoFar(0).Chunks
		assert.NoError(t, c.Close())
		time.Sleep(20 * sampleEvery)
		assert.GreaterOrEqual(t, c.timeSoFar(0).Chunks, before)
	})
}
