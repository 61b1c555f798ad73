package link

import (
	"context"
	"io"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/sys"
	"github.com/hetlink/hetlink/core/internal/wire"
)

func TestFullLobbyEvictsItsOldestGuestAfterItsGrace(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		y, start := &lobby{room: 2, left: make(chan struct{}, 1)}, time.Now()
		proven, _, leave := y.enter(t.Context())
		oldest, _, leaveLate := y.enter(t.Context())
		time.AfterFunc(time.Second, leave)
		younger, _, _ := y.enter(t.Context())
		require.Equal(t, time.Second, time.Since(start))
		require.NoError(t, oldest.Err())

		y.enter(t.Context())
		require.Equal(t, grace, time.Since(start))
		require.ErrorIs(t, context.Cause(oldest), errEvicted)
		leaveLate()
		require.Equal(t, 2, y.guests.Len())
		require.NoError(t, proven.Err())
		require.NoError(t, younger.Err())
	})
}

// detour leads the first attempt to another socket.
type detour struct {
	lane.Lane
	first atomic.Pointer[unix.Sockaddr]
}

func (d *detour) Routes(peer wire.Address) []unix.Sockaddr {
	if first := d.first.Swap(nil); first != nil {
		return []unix.Sockaddr{*first}
	}
	return d.Lane.Routes(peer)
}

func TestEvictedDialerComesAgain(t *testing.T) {
	eachLane(t, patient, func(p *pair) {
		if p.lanes[0].Info().Local {
			return
		}
		door, err := sys.Listen(&unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}})
		require.NoError(p, err)
		defer door.Close()
		at, err := door.LocalAddr()
		require.NoError(p, err)
		d := &detour{Lane: p.lanes[0]}
		d.first.Store(&at)
		p.nodes[0].lanes[0] = d
		go func() {
			if socket, err := door.Accept(); err == nil {
				_ = socket.SetDeadline(time.Now().Add(grace))
				_, _ = io.ReadAll(socket)
				socket.Close()
			}
		}()
		a, b := p.connect()
		require.Nil(p, d.first.Load())
		p.works(a, b, 10)
	})
}
