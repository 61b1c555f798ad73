package tcp

import (
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/core/internal/wire"
)

func TestListensWithinItsPorts(t *testing.T) {
	listen := func(first, last uint16) (uint16, error) {
		var self wire.Address
		sockets, err := Lane{Interfaces: "=lo", FirstPort: first, LastPort: last}.Listen(&self)
		for _, s := range sockets {
			t.Cleanup(s.Close)
		}
		return self.Port, err
	}
	taken, err := listen(0, 0)
	require.NoError(t, err)
	_, err = listen(taken, taken)
	require.ErrorIs(t, err, unix.EADDRINUSE)
	port, err := listen(taken, taken+50)
	require.NoError(t, err)
	require.True(t, port > taken && port <= taken+50)
}
