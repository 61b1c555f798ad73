package spin

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

func TestBellEndsEverySleepUntilItIsTaken(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := NewBell()
		slept := func() time.Duration {
			start := time.Now()
			b.Sleep(time.Hour)
			return time.Since(start)
		}
		require.Equal(t, time.Hour, slept())
		require.False(t, b.Take())

		time.AfterFunc(time.Minute, b.Ring)
		require.Equal(t, time.Minute, slept())
		require.Zero(t, slept())
		require.True(t, b.Take())

		b.Ring()
		require.True(t, b.Take())
		require.Equal(t, time.Hour, slept(), "a ring that was taken woke a later sleep")
	})
}
