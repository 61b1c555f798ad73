package ucxtl

import (
	"math"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestKeyGrantsItsRangeAndItsAccessUntilDeregistered(t *testing.T) {
	const start, size = 4096, 100
	key, err := register(start, size, mayGet)
	require.NoError(t, err)
	user := new(target)
	try := func(address, size uint64, grant int) error {
		r, err := hold(head{key, address, size}, grant, user)
		r.letGo(user)
		return err
	}
	require.NoError(t, try(start, size, mayGet))
	require.NoError(t, try(start+size-1, 1, mayGet))
	for _, outside := range [][2]uint64{{start - 1, 1}, {start, size + 1}, {start + size, 1}, {start + 1, math.MaxUint64}, {math.MaxUint64, start + 2}} {
		require.ErrorContains(t, try(outside[0], outside[1], mayGet), "outside the range", outside)
	}
	require.ErrorContains(t, try(start, 1, mayPut), "does not allow")
	deregister(key, false)
	require.ErrorContains(t, try(start, 1, mayGet), "not registered")
}
