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
