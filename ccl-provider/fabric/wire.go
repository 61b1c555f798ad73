package fabric

import (
	"encoding/binary"
	"fmt"

	"github.com/hetlink/hetlink/core"
	"github.com/hetlink/hetlink/core/face"
)

// The tags of the messages on a channel. docs/wire-format.md has their layouts.
const (
	tagHeads  = 32 // a hello, on the channel for heads
	tagBodies = 33 // and on the one for bodies
	tagShort  = 34 // a head, and its message
	tagOffer  = 35 // a head, whose body waits for a grant
	tagGrant  = 36 // backwards
	tagBody   = 37
	tagBye    = 38 // either way on the channel for heads: the endpoint is closing
)

const (
	helloSize = len(face.Name{}) + 8 // the sender's name, and a number that pairs its two channels
	headSize  = 32
	grantSize = headSize + len(core.Address{})
)

// A head's bits.
const (
	bitTagged = 1 << iota
	bitData
	bitGPU
)

var (
	le = binary.LittleEndian

	errBye      = fmt.Errorf("%w: its endpoint has been closed", core.ErrRemote)
	errProtocol = fmt.Errorf("%w: a peer of the libfabric provider broke its protocol", core.ErrRemote)
)

// head describes a message. In a grant it has the offer's number and the bytes that are wanted.
type head struct {
	tag, data, size uint64
	number, bits    uint32
}

func (h head) append(b []byte) []byte {
	return le.AppendUint32(le.AppendUint32(le.AppendUint64(le.AppendUint64(le.AppendUint64(b, h.tag), h.data), h.size), h.number), h.bits)
}

func parseHead(b []byte) (h head, rest []byte, err error) {
	if len(b) < headSize {
		return h, nil, errProtocol
	}
	return head{le.Uint64(b), le.Uint64(b[8:]), le.Uint64(b[16:]), le.Uint32(b[24:]), le.Uint32(b[28:])}, b[headSize:], nil
}

// bitIf returns the bit if the condition holds.
func bitIf[T uint32 | uint64](condition bool, bit T) T {
	if condition {
		return bit
	}
	return 0
}
