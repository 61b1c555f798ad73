package fabric

import (
	"encoding/hex"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestGoldenHeader(t *testing.T) {
	h := header{tag: 1, data: 2, size: 3, key: 4, bits: bitTagged | bitData}
	raw := h.append(nil)
	require.Equal(t, "0100000000000000"+"0200000000000000"+"0300000000000000"+"0400000000000000"+"0300000000000000", hex.EncodeToString(raw))
	got, rest, err := parseHeader(append(raw, 7))
	require.NoError(t, err)
	require.Equal(t, h, got)
	require.Equal(t, []byte{7}, rest)
	_, _, err = parseHeader(raw[:headerSize-1])
	require.ErrorIs(t, err, errProtocol)
}

func FuzzHeader(f *testing.F) {
	f.Add(append(header{size: 1<<64 - 1, bits: bitData}.append(nil), 7))
	f.Fuzz(func(t *testing.T, b []byte) {
		h, rest, err := parseHeader(b)
		if require.Equal(t, len(b) < headerSize, err != nil); err == nil {
			require.Equal(t, b, append(h.append(nil), rest...))
		}
	})
}
