package ucxtl

import (
	"encoding/binary"
	"fmt"

	"github.com/hetlink/hetlink/core"
)

// The tags of the messages on a channel. docs/wire-format.md has their layouts.
const (
	tagMessages = 40 // a hello, on the channel for active messages
	tagAccess   = 41 // and on one for puts and gets
	tagAtomic   = 42 // a head, and an atomic
	tagPutShort = 43 // a head, and its bytes
	tagPut      = 44 // a head, whose body follows
	tagGet      = 45 // a head
	tagBody     = 46
	tagDone     = 47 // backwards: the answer to each head, with the bytes of a get
	tagMoved    = 48 // the last on a connection that its dialer gives up
	tagResumes  = 49 // and before its messages on the one that it goes on with
	tagQuestion = 50 // has the worker had the messages so far?
	tagHeard    = 51 // the answer, once it has
	tagMessage  = 64 // plus its id
)

const headSize = 24

var (
	le = binary.LittleEndian

	errMoved    = fmt.Errorf("%w: the peer gave up its connection for one that is gone", core.ErrRemote)
	errProtocol = fmt.Errorf("%w: a peer of the UCX transport broke its protocol", core.ErrRemote)
)

// head asks for a put or a get. If either buffer is a GPU's, the address of a listener for the body follows it.
type head struct{ key, address, size uint64 }

func (h head) append(b []byte) []byte {
	return le.AppendUint64(le.AppendUint64(le.AppendUint64(b, h.key), h.address), h.size)
}

// parseHead also returns what follows it, whose length it has checked.
func parseHead(tag uint64, b []byte) (h head, rest []byte, err error) {
	if len(b) < headSize {
		return h, nil, errProtocol
	}
	h, rest = head{le.Uint64(b), le.Uint64(b[8:]), le.Uint64(b[16:])}, b[headSize:]
	switch {
	case tag == tagPutShort && h.size == uint64(len(rest)):
	case tag == tagAtomic && len(rest) == atomicSize && (h.size == 4 || h.size == 8) && le.Uint64(rest) < atomicKinds:
	case (tag == tagPut || tag == tagGet) && (len(rest) == len(core.Address{}) || (len(rest) == 0 && h.key&keyGPU == 0)):
	default:
		return h, nil, errProtocol
	}
	return h, rest, nil
}
