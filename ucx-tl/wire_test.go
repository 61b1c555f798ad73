package ucxtl

import (
	"encoding/hex"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/core"
)

func TestHeadKeepsItsLayout(t *testing.T) {
	h := head{key: 0x0102030405060704, address: 0x1122, size: 2}
	raw := h.append(nil)
	require.Equal(t, "040706050403020122110000000000000200000000000000", hex.EncodeToString(raw))
	parsed, rest, err := parseHead(tagPutShort, append(raw, 7, 8))
	require.NoError(t, err)
	require.Equal(t, h, parsed)
	require.Equal(t, []byte{7, 8}, rest)
}

func TestMalformedHeadsAreRefused(t *testing.T) {
	onHost, onGPU := head{key: 4, size: 2}.append(nil), head{key: 4 | keyGPU, size: 2}.append(nil)
	for name, c := range map[string]struct {
		tag   uint64
		bytes []byte
	}{
		"cut short":                       {tagGet, onHost[:headSize-1]},
		"fewer bytes than it says":        {tagPutShort, append(onHost[:headSize:headSize], 1)},
		"half an address":                 {tagPut, append(onHost[:headSize:headSize], make([]byte, len(core.Address{})/2)...)},
		"a GPU's memory for the CPU":      {tagGet, onGPU},
		"something that is not a request": {tagDone, onHost},
	} {
		_, _, err := parseHead(c.tag, c.bytes)
		require.ErrorIs(t, err, errProtocol, name)
	}
}
