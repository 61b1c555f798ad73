package status

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/internal/report"
)

func judged(times ...report.Time) (slowest []int, shares []float64) {
	var j Job
	for _, t := range times {
		j.Ranks = append(j.Ranks, Rank{Rank: report.Rank{Time: t}})
	}
	j.judge()
	for _, r := range j.Ranks {
		shares = append(shares, r.Share)
	}
	return j.Slowest, shares
}

// The fast rank's backward pass runs while its first all-reduce waits, so only a sixth of its time is outside calls.
func TestSharesAllowForCallsThatOverlapTheBackwardPass(t *testing.T) {
	fast := report.Time{Computing: 10, Waiting: 48, Moving: 2, Stretches: slices.Repeat([]float64{1}, 10)}
	slow := report.Time{Computing: 58, Moving: 2, Stretches: append(slices.Repeat([]float64{2, 1.2, 1.3, 1.3}, 10), 9)} // and one checkpoint
	slowest, shares := judged(fast, slow, fast)
	require.Equal(t, []int{1}, slowest)
	require.InDeltaSlice(t, []float64{0.4, 0.2, 0.4}, shares, 1e-9)
}

func TestSharesOfRanksWhoseCallsAreTooCloseToTellApart(t *testing.T) {
	slowest, shares := judged(report.Time{Computing: 3, Moving: 7}, report.Time{Computing: 9, Moving: 1}, report.Time{Computing: 9, Moving: 1})
	require.Equal(t, []int{1, 2}, slowest)
	require.InDeltaSlice(t, []float64{0.6, 0.2, 0.2}, shares, 1e-9)
}

func TestEvenRanksAndSilentOnesGetNoShares(t *testing.T) {
	for _, other := range []report.Time{{Computing: 5.2, Moving: 4.8}, {}, {Waiting: 10}} {
		slowest, shares := judged(report.Time{Computing: 5, Moving: 5}, other)
		require.Empty(t, slowest)
		require.Equal(t, []float64{0, 0}, shares)
	}
}

func TestSlowRankIsFoundBesideOneThatIsNeverSeenOutsideItsCalls(t *testing.T) {
	slowest, _ := judged(report.Time{Waiting: 9, Moving: 1}, report.Time{Computing: 9, Moving: 1})
	require.Equal(t, []int{1}, slowest)
}

func TestSilentRankShowsAmongManyFallbacks(t *testing.T) {
	j := Job{Ranks: make([]Rank, 2*shown)}
	for i := range j.Ranks {
		j.Ranks[i].Rank = report.Rank{Member: report.Member{Rank: i}, Fallbacks: []report.Fallback{{Cause: fmt.Sprint("peer ", i)}}}
	}
	j.Ranks[0].Rank = report.Rank{Trouble: "no answer"}
	require.Contains(t, j.Text(), "and 15 more\nSILENT: rank 0: no answer\n")
}
