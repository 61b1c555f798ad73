package handshake

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

func TestFullBacklogEvictsStrangersSoonAndPeersLate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, start := &backlog{room: 2, left: make(chan struct{}, 1)}, time.Now()
		oldest, p := b.enter(t.Context())
		p.expect([16]byte{1})
		parrot, p := b.enter(t.Context())
		p.expect([16]byte{1})

		proven, second := b.enter(t.Context())
		require.Equal(t, strangersGrace, time.Since(start))
		require.ErrorIs(t, context.Cause(parrot), errEvicted)
		second.expect([16]byte{2})
		time.AfterFunc(time.Second, second.leave)
		younger, p := b.enter(t.Context())
		require.Equal(t, strangersGrace+time.Second, time.Since(start))
		require.NoError(t, oldest.Err())

		p.expect([16]byte{3})
		b.enter(t.Context())
		require.Equal(t, grace, time.Since(start))
		require.ErrorIs(t, context.Cause(oldest), errEvicted)
		require.NoError(t, proven.Err())
		require.NoError(t, younger.Err())
	})
}
