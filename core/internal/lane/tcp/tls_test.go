package tcp

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/wire"
)

func encrypted(t *testing.T, dialers, acceptors wire.Key) (ends [2]lane.Conn, errs [2]error) {
	s, peer := connected(t)
	done := make(chan struct{})
	go func() {
		defer close(done)
		ends[1], errs[1] = encrypt(peer, false, acceptors)
	}()
	ends[0], errs[0] = encrypt(s.Socket, true, dialers)
	<-done
	return ends, errs
}

func TestTLSIsTiedToItsSession(t *testing.T) {
	_, errs := encrypted(t, wire.Key{1}, wire.Key{2})
	require.ErrorContains(t, errs[0], "not the one that proved the secret")
	require.Error(t, errs[1])
}

func TestKeyIsNotUsedBeyondItsLimit(t *testing.T) {
	ends, errs := encrypted(t, wire.Key{1}, wire.Key{1})
	require.Equal(t, [2]error{}, errs)
	ends[0].(*sealed).records = maxRecords - 3
	n, err := ends[0].TryWrite(make([]byte, 1), make([]byte, recordSize+1))
	require.NoError(t, err)
	require.Equal(t, recordSize+2, n)
	_, err = ends[0].TryWrite(make([]byte, 1), nil)
	require.ErrorIs(t, err, errWornOut)
}
