package comm

import (
	"testing"
	"time"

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
