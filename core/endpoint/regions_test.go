package endpoint

import (
	"math"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/core/internal/wire"
)

// tryAccess returns why a responder would refuse one.
func tryAccess(tag uint64, a wire.Access) error {
	rs, r := &responder{notify: func(error) {}}, new(Request)
	_, err := rs.hold(r, tag, a)
	r.letGo(rs.Endpoint)
	return err
}

func TestKeyGrantsItsRangeAndItsAccessUntilDeregistered(t *testing.T) {
	const start, size = 4096, 100
	key := Register(Buffer{Address: start, Size: size}, MayGet)
	try := func(address, size uint64, tag uint64) error {
		return tryAccess(tag, wire.Access{Key: key, Address: address, Size: size})
	}
	require.NoError(t, try(start, size, wire.TagGet))
	require.NoError(t, try(start+size-1, 1, wire.TagGet))
	for _, outside := range [][2]uint64{{start - 1, 1}, {start, size + 1}, {start + size, 1}, {start + 1, math.MaxUint64}, {math.MaxUint64, start + 2}} {
		require.ErrorContains(t, try(outside[0], outside[1], wire.TagGet), "outside the range", outside)
	}
	require.ErrorContains(t, try(start, 1, wire.TagPut), "does not allow")
	Deregister(key, false)
	require.ErrorContains(t, try(start, 1, wire.TagGet), "not registered")
}

func FuzzRemoteKey(f *testing.F) {
	const start, size = 4096, 100
	key := Register(Buffer{Address: start, Size: size}, MayGet)
	f.Cleanup(func() { Deregister(key, false) })
	for _, h := range []wire.Access{{Address: start, Size: size}, {Address: start + 1, Size: math.MaxUint64}, {Key: 4, Address: start, Size: 1}} {
		f.Add(h.Append(nil))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		h, _, err := wire.ParseAccess(wire.TagGet, b)
		if err != nil {
			return
		}
		h.Key ^= key // so that 0 is the right one
		err = tryAccess(wire.TagGet, h)
		end := h.Address + h.Size
		require.Equal(t, h.Key == key && start <= h.Address && h.Address <= end && end <= start+size, err == nil, "%+v: %v", h, err)
	})
}
