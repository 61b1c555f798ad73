package shm

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/core/internal/mem"
)

// The peer can write anything to its counters.
func FuzzCounters(f *testing.F) {
	for _, seed := range [][2]uint64{{0, 10}, {queueSize - 3, queueSize + 3}, {5, 4}, {0, queueSize + 1}, {1<<64 - 2, 7}} {
		f.Add(seed[0], seed[1])
	}
	segment, buffer := mem.Over(make([]byte, segmentSize)), make([]byte, 2*queueSize)
	f.Fuzz(func(t *testing.T, position, peers uint64) {
		s := newConn(nil, segment, true)
		s.in.position, s.out.position = position, position
		s.in.peers.Store(peers)
		s.out.peers.Store(peers)
		check := func(try func(a, b []byte) (int, error), queued, movable uint64) {
			n, err := try(buffer[:5], buffer[5:])
			if queued > queueSize {
				require.ErrorIs(t, err, errCorrupt)
				movable = 0
			}
			require.EqualValues(t, min(movable, piece), n)
		}
		check(s.TryRead, peers-position, peers-position)
		check(s.TryWrite, position-peers, queueSize-(position-peers))
	})
}
