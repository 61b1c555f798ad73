package wire

import (
	"strings"
	"time"
	"unicode"

	"github.com/hetlink/hetlink/internal/fault"
)

// Limits of frames.
const (
	// HeaderSize keeps payloads aligned in a queue in shared memory. On Intel, Go has its fastest copy only for a destination that is.
	HeaderSize = 64
	MaxChunk   = 4 << 20   // payload of a Data frame
	MaxPacked  = 512 << 10 // and of one that is packed, before that
	MaxCopied  = 32 << 10  // a longer payload may be sent by reference
	MaxControl = 2048      // payload of any other frame
	ChunkAlign = 128       // every chunk starts at a multiple of this
	Window     = 256       // messages in flight on a channel, each way

	MaxEager    = 64 << 10 // bytes in a message that is sent without credit
	EagerWindow = 32       // how far such messages may run ahead of the credit
)

// FrameKind says what a frame does.
type FrameKind uint8

// The kinds of frame. All but Ack are numbered, acknowledged and replayed.
const (
	Ack    FrameKind = 1 // the heartbeat; with a Channel, also acknowledges Seq frames of that connection
	Data   FrameKind = 2 // bytes at Offset of message Seq, which has Size bytes and a Tag
	Credit FrameKind = 3 // messages before Seq may be sent
	Open   FrameKind = 4 // Tag names the listener's secret; the payload proves it
	Accept FrameKind = 5 // the payload proves the secret back
	Close  FrameKind = 6 // messages before Seq arrived; a payload is a Reason
	Retire FrameKind = 7 // the sender has stopped reading connection Channel, after Seq frames
	Want   FrameKind = 8 // messages before Seq wait for credit; also asks for an acknowledgement
	Greet  FrameKind = 9 // the payload is the sender's Card
	// Place is credit for message Seq, which RDMA may write to the Size bytes at address Offset. The payload is their Keys.
	Place FrameKind = 10
)

// FinalCredit is the Tag of a Credit that no other will follow.
const FinalCredit = 1

// LoanTerm is for how long the sender of a Lent chunk leaves its bytes alone, whatever happens.
const LoanTerm = time.Second

// Header starts every frame.
type Header struct {
	Kind    FrameKind
	Eager   bool   // a whole message that needs no credit and no prompt acknowledgement
	Placed  bool   // RDMA has written the payload, so none follows
	Lent    bool   // the payload is void once LoanTerm has passed since Stamp
	Number  uint16 // numbered frames before this one on the connection, modulo 2^16
	Length  uint32 // of the payload
	Channel uint32
	Ack     uint32 // numbered frames received on this connection, modulo 2^32
	Seq     uint64
	Offset  uint64
	Size    uint64
	Tag     uint64
	Stamp   uint32 // in milliseconds: an Ack has its sender's clock, and a Lent chunk repeats its receiver's
	Saved   uint32 // the payload is packed, and so many bytes shorter than Length
}

// Put encodes the header.
func (h *Header) Put(b *[HeaderSize]byte) {
	b[0], b[1] = byte(h.Kind), 0
	if h.Eager {
		b[1] = 1
	}
	if h.Placed {
		b[1] |= 2
	}
	if h.Lent {
		b[1] |= 4
	}
	le.PutUint16(b[2:], h.Number)
	le.PutUint32(b[4:], h.Length)
	le.PutUint32(b[8:], h.Channel)
	le.PutUint32(b[12:], h.Ack)
	le.PutUint64(b[16:], h.Seq)
	le.PutUint64(b[24:], h.Offset)
	le.PutUint64(b[32:], h.Size)
	le.PutUint64(b[40:], h.Tag)
	le.PutUint32(b[48:], h.Stamp)
	le.PutUint32(b[52:], h.Saved)
	clear(b[56:])
}

// Parse decodes a header and checks what can be checked without the link's state.
func (h *Header) Parse(b *[HeaderSize]byte) error {
	*h = Header{
		Kind: FrameKind(b[0]), Eager: b[1]&1 != 0, Placed: b[1]&2 != 0, Lent: b[1]&4 != 0, Number: le.Uint16(b[2:]), Length: le.Uint32(b[4:]),
		Channel: le.Uint32(b[8:]), Ack: le.Uint32(b[12:]),
		Seq: le.Uint64(b[16:]), Offset: le.Uint64(b[24:]), Size: le.Uint64(b[32:]), Tag: le.Uint64(b[40:]),
		Stamp: le.Uint32(b[48:]), Saved: le.Uint32(b[52:]),
	}
	valid := h.Kind >= Ack && h.Kind <= Place && h.Length <= MaxControl && !h.Placed && !h.Lent && h.Saved == 0
	if h.Kind == Data {
		valid = h.Length <= MaxChunk && h.Offset%ChunkAlign == 0 && h.Offset <= h.Size && uint64(h.Length) <= h.Size-h.Offset &&
			(!h.Eager || (!h.Placed && h.Size <= MaxEager && uint64(h.Length) == h.Size)) &&
			(h.Saved == 0 || (h.Saved < h.Length && h.Length <= MaxPacked && !h.Eager && !h.Placed && !h.Lent))
	}
	if !valid {
		return ErrMalformed
	}
	return nil
}

// MaxReason bounds an encoded reason.
const MaxReason = 1024

// AppendReason encodes an error for a peer: its kind and its text.
func AppendReason(b []byte, err error) []byte {
	return appendBlob(append(b, byte(fault.KindOf(err))), err.Error(), MaxReason-3)
}

// Reason is an error that a peer reported.
type Reason struct {
	Kind fault.Kind
	Text string
}

func (r *Reason) Error() string { return r.Text }
func (r *Reason) Unwrap() error { return r.Kind }

// ParseReason decodes a reason. Its text is made safe to print.
func ParseReason(b []byte) *Reason {
	r := reader{rest: b}
	reason := &Reason{fault.Kind(r.u8()), printable(r.text())}
	if r.short {
		return &Reason{fault.Remote, "the peer failed, and its reason is malformed"}
	}
	return reason
}

func printable(s string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return '?'
	}, s)
}
