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

func FuzzRemoteKey(f *testing.F) {
	const start, size = 4096, 100
	key, err := register(start, size, mayGet)
	require.NoError(f, err)
	f.Cleanup(func() { deregister(key, false) })
	for _, h := range []head{{0, start, size}, {0, start + 1, math.MaxUint64}, {4, start, 1}} {
		f.Add(h.append(nil))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		h, _, err := parseHead(tagGet, b)
		if err != nil {
			return
		}
		h.key ^= key // so that 0 is the right one
		user := new(target)
		r, err := hold(h, mayGet, user)
		r.letGo(user)
		end := h.address + h.size
		require.Equal(t, h.key == key && start <= h.address && h.address <= end && end <= start+size, err == nil, "%+v: %v", h, err)
	})
}
