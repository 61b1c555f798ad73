package connector

import (
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/mem"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/spin"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// launcher is a client whose launches end at once.
type launcher struct{ launches uint64 }

func (l *launcher) Activity() (uint64, bool) { return l.launches, false }
func (*launcher) NoticeEnds()                {}
func (*launcher) Check() bool                { return true }

// rests returns how often the worker would sleep between launches with these pauses after them.
func rests(t *testing.T, roomy bool, pauses ...time.Duration) (count int) {
	synctest.Test(t, func(*testing.T) {
		client, backoff, start := new(launcher), new(spin.Backoff), time.Now().Add(-time.Hour)
		defer backoff.Reset()
		s := &Seat{proxy: new(Proxy), client: client, worker: &worker{roomy: roomy}}
		s.proxy.all.Store(&[]*pump{{Connector: new(Connector), fifo: mem.FIFO{Geometry: wire.Geometry{Slots: 1}}, requests: make([]link.Request, 1), ended: true}})
		for _, pause := range pauses {
			client.launches++
			s.turn(time.Since(start), backoff)
			if time.Sleep(pause); !s.turn(time.Since(start), backoff) {
				count++
			}
		}
	})
	return count
}

func TestWorkerPollsThroughPausesOnlyWhileTheyAreShort(t *testing.T) {
	const tiny, short, long = spin.HotFor / 2, spin.LingerFor / 2, 2 * spin.LingerFor
	require.Equal(t, 0, rests(t, true, tiny, tiny, tiny))
	require.Equal(t, 1, rests(t, true, short, short, tiny, short), "it learns from the first")
	require.Equal(t, 3, rests(t, true, short, short, long, short, short), "and unlearns from a long one")
	require.Equal(t, 3, rests(t, false, short, short, short), "it would take the caller's core")
}

// busy is a client that always has a launch running.
type busy struct {
	launcher
	notices atomic.Int32
}

func (*busy) Activity() (uint64, bool) { return 0, true }
func (b *busy) NoticeEnds()            { b.notices.Add(1) }

func TestMetricsCostATurnEachMillisecondAndNoneForEachCall(t *testing.T) {
	metrics.Timed.Store(true)
	defer metrics.Timed.Store(false)
	synctest.Test(t, func(t *testing.T) {
		client, proxy := new(busy), new(Proxy)
		proxy.all.Store(new([]*pump))
		s := Enter(nil, proxy, client)
		defer s.Leave()
		for range 70 { // 4.9 ms
			s.Wake()
			time.Sleep(70 * time.Microsecond)
		}
		require.EqualValues(t, 5, client.notices.Load())
	})
}
