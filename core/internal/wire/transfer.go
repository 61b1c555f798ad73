package wire

// How a channel for any memory cuts its messages.
const (
	MaxInline = 64 << 10 // a message up to this size is its own head
	PieceSize = 1 << 20  // the body of a longer one goes in these
	MaxNote   = 128      // bounds a Note, with room for later fields
)

// The tags on the three link channels under such a channel. The first message
// on each is from the dialer, names its role, and holds 16 bytes that all three share.
const (
	TagHeads        = 16 // role: heads, both ways
	TagDialerBody   = 17 // role: the bodies of the dialer's messages, and the replies to its offers
	TagAcceptorBody = 18 // role: the same for the acceptor

	TagInline = 19 // head: the whole message
	TagLong   = 20 // head: a Note with the size; the body follows
	TagOffer  = 21 // head: the same with the sender's GPU; the sender awaits a reply
	TagStage  = 22 // reply: send the body
	TagPull   = 23 // reply: a Note with the receiver's GPU; use the IPC path
	TagRest   = 24 // a Note with the bytes that were pulled; the rest of the body follows
	TagPiece  = 25
)

// Note is what the two ends of a channel tell each other about a long message.
type Note struct {
	Size   uint64
	Node   uint64 // the process that writes it
	Number uint32 // that end's own number for the GPU
	Vendor Vendor
	GPU    [16]byte // its UUID
}

// Append encodes the note.
func (n Note) Append(b []byte) []byte {
	b = le.AppendUint32(le.AppendUint64(le.AppendUint64(b, n.Size), n.Node), n.Number)
	return append(append(b, byte(n.Vendor)), n.GPU[:]...)
}

// ParseNote decodes a note and ignores fields that follow the known ones.
func ParseNote(b []byte) (Note, error) {
	r := reader{rest: b}
	n := Note{Size: r.u64(), Node: r.u64(), Number: r.u32(), Vendor: Vendor(r.u8()), GPU: [16]byte(r.take(16))}
	return n, r.err()
}
