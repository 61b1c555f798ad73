package fabric

import (
	"encoding/hex"
	"testing"

	"github.com/stretchr/testify/require"
)

// Once released this never changes.
func TestGoldenHead(t *testing.T) {
	h := head{tag: 1, data: 2, size: 3, number: 4, bits: bitTagged | bitGPU}
	raw := h.append(nil)
	require.Equal(t, "0100000000000000"+"0200000000000000"+"0300000000000000"+"04000000"+"05000000", hex.EncodeToString(raw))
	got, rest, err := parseHead(append(raw, 7))
	require.NoError(t, err)
	require.Equal(t, h, got)
	require.Equal(t, []byte{7}, rest)
	_, _, err = parseHead(raw[:headSize-1])
	require.ErrorIs(t, err, errProtocol)
}

func FuzzHead(f *testing.F) {
	f.Add(append(head{size: 1<<64 - 1, bits: bitData}.append(nil), 7))
	f.Fuzz(func(t *testing.T, b []byte) {
		h, rest, err := parseHead(b)
		if require.Equal(t, len(b) < headSize, err != nil); err == nil {
			require.Equal(t, b, append(h.append(nil), rest...))
		}
	})
}
