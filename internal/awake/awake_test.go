package awake

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

func TestTimerServesOneWaitAfterAnother(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		due := make(chan time.Time, 1)
		timer := Timer{Due: func() { due <- time.Now() }}
		for _, limit := range []time.Duration{time.Minute, 100 * time.Millisecond, time.Microsecond} {
			timer.Start(limit)
			time.Sleep(limit - 1)
			require.True(t, timer.Stop())
			time.Sleep(time.Hour)
			require.Empty(t, due)

			start := time.Now()
			timer.Start(limit)
			require.Equal(t, limit, (<-due).Sub(start))
			require.False(t, timer.Stop())
		}
	})
}

// The ipc lane limits every order with one.
func TestTimerStartsAgainWithoutGarbage(t *testing.T) {
	timer := Timer{Due: func() {}}
	require.Zero(t, testing.AllocsPerRun(100, func() {
		timer.Start(time.Minute)
		timer.Stop()
	}))
}

func TestRemindersDoubleUntilStopped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start, reminders := time.Now(), make(chan time.Duration, 1)
		stop := Remind(time.Second, func(waited time.Duration) { reminders <- waited })
		for want := time.Second; want < time.Minute; want *= 2 {
			require.Equal(t, want, <-reminders)
			require.Equal(t, want, time.Since(start))
		}
		stop()
		time.Sleep(time.Hour)
		require.Empty(t, reminders)
	})
}
