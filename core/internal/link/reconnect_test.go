package link

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/core/internal/metrics"
)

func TestConnectionThatWasOvertakenIsNoReconnect(t *testing.T) {
	onLanes(t, []string{"tcp"}, patient, func(p *pair) {
		a, b := p.connect()
		p.works(b, a, 8)
		before := metrics.Reconnects.Load()

		b.link.mu.Lock()
		b.link.conns.lastConnection++ // as skip does, but its Retire comes late
		overtaken := b.link.conns.lastConnection
		b.link.mu.Unlock()
		a.link.mu.Lock()
		a.link.reconnect.widen()
		a.link.mu.Unlock()
		require.Eventually(p, func() bool {
			a.link.mu.Lock()
			defer a.link.mu.Unlock()
			refused := a.link.conns.byID[overtaken]
			return refused != nil && refused.stopped && len(a.link.conns.live) > p.nodes[0].bulkConnections
		}, patient, time.Millisecond)
		require.Equal(p, before, metrics.Reconnects.Load())
	})
}
