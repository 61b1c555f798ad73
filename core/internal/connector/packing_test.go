package connector

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestKernelPacksWhatPaysOnItsPath(t *testing.T) {
	const never, autocast, bfloat16, float32s = 0, 0.47, 0.73, 0.87
	for _, c := range []struct {
		rate           float64
		chunks         uint64
		packs, goesRaw float64
	}{
		{1.25e9, 1, autocast, bfloat16}, {1.25e9, 4, float32s, 0.95}, {3.1e9, 1, never, 0.01}, {20e9, 8, never, 0.01},
		{20e9, 512, bfloat16, float32s}, {busRate, 512, autocast, bfloat16},
	} {
		share := float64(breakEven(c.rate, c.chunks)) / 256
		require.True(t, c.packs <= share && share < c.goesRaw, "%+v: %v", c, share)
	}
}

func TestFastPathTakesNoChunksThatPackingLeavesToTheProxy(t *testing.T) {
	require.True(t, crowdsProxy(64<<10, 20e9))
	require.False(t, crowdsProxy(64<<10, 1.25e9), "the link is slower than the thread")
	require.False(t, crowdsProxy(128<<10, 20e9), "they stay long")
	require.False(t, crowdsProxy(32<<10, 20e9), "the thread carries them anyway")
}
