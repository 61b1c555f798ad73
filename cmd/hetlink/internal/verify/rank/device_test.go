package rank

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestEveryCollectiveNoticesAWrongResult(t *testing.T) {
	d, err := newDevice(nil)
	require.NoError(t, err)
	r := &rank{Order: Order{Size: 3}, device: d}
	for _, c := range collectives {
		r.turn = 0 // which makes this rank the root
		s := r.shape(c, 1021)
		check, err := r.prepare(c, s)
		require.NoError(t, err)
		require.ErrorContains(t, check(), "wrong result", "%s passes without a call", c.name)
	}

	check, err := d.spoil([]byte{1, 2, 3, 4})
	require.NoError(t, err)
	for _, c := range []struct{ stored, says string }{
		{"\x01\x09", "3 of 4 bytes differ, of which 2 are as before the call; byte 1 starts 09fcfb, not 020304"},
		{"\x01\x02\x03\x04", ""}, {"\x01\x02\x03\x04\x05", "the bytes after its 4 were overwritten"},
	} {
		require.NoError(t, d.receive.Store([]byte(c.stored)))
		if c.says == "" {
			require.NoError(t, check())
		} else {
			require.ErrorContains(t, check(), c.says)
		}
	}
}
