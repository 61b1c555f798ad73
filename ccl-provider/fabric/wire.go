package fabric

import (
	"encoding/binary"
	"fmt"

	"github.com/hetlink/hetlink/core"
)

// The tags of the messages on an endpoint. docs/wire-format.md has their layouts.
const (
	tagHello = 32 // the sender's name
	tagShort = 34 // a header, and its message
	tagOffer = 35 // a header with a ticket's key
	tagBye   = 38 // either way: the ep is closing
)

const headerSize = 40

// A header's bits.
const (
	bitTagged = 1 << iota
	bitData
)

var (
	le = binary.LittleEndian

	errBye      = fmt.Errorf("%w: its endpoint has been closed", core.ErrRemote)
	errProtocol = fmt.Errorf("%w: a peer of the libfabric provider broke its protocol", core.ErrRemote)
)

// header describes a message.
type header struct{ tag, data, size, key, bits uint64 }

func (h header) append(b []byte) []byte {
	for _, word := range [...]uint64{h.tag, h.data, h.size, h.key, h.bits} {
		b = le.AppendUint64(b, word)
	}
	return b
}

func parseHeader(b []byte) (h header, rest []byte, err error) {
	if len(b) < headerSize {
		return h, nil, errProtocol
	}
	return header{le.Uint64(b), le.Uint64(b[8:]), le.Uint64(b[16:]), le.Uint64(b[24:]), le.Uint64(b[32:])}, b[headerSize:], nil
}

func bitIf(condition bool, bit uint64) uint64 {
	if condition {
		return bit
	}
	return 0
}
