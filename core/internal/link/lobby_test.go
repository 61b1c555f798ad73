package link

import (
	"context"
	"io"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/core/internal/wire"
)

func TestFullLobbyEvictsStrangersSoonAndPeersLate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		y, start := &lobby{room: 2, left: make(chan struct{}, 1)}, time.Now()
		oldest, g := y.enter(t.Context())
		g.expect([16]byte{1})
		parrot, g := y.enter(t.Context())
		g.expect([16]byte{1})

		proven, second := y.enter(t.Context())
		require.Equal(t, strangersGrace, time.Since(start))
		require.ErrorIs(t, context.Cause(parrot), errEvicted)
		second.expect([16]byte{2})
		time.AfterFunc(time.Second, second.leave)
		younger, g := y.enter(t.Context())
		require.Equal(t, strangersGrace+time.Second, time.Since(start))
		require.NoError(t, oldest.Err())

		g.expect([16]byte{3})
		y.enter(t.Context())
		require.Equal(t, grace, time.Since(start))
		require.ErrorIs(t, context.Cause(oldest), errEvicted)
		require.NoError(t, proven.Err())
		require.NoError(t, younger.Err())
	})
}

// The door takes the first hellos and hangs up, as a full lobby would, and then gives way to the node.
func TestEvictedDialerComesAgain(t *testing.T) {
	onLanes(t, []string{"tcp"}, patient, func(p *pair) {
		door := p.takeOver()
		defer door.Close()
		go func() {
			for range 3 {
				if socket, err := door.Accept(); err == nil {
					_, _ = io.ReadFull(socket, make([]byte, wire.HelloSize))
					socket.Close()
				}
			}
			p.nodes[1].serve(p.lanes[1], door, 1)
		}()
		a, b := p.connect()
		p.works(a, b, 10)
	})
}
