package wire

// How an endpoint cuts what it moves.
const (
	MaxInline   = 64 << 10 // a message up to this size is sent whole
	MaxShortPut = 8 << 10  // and so is a put
	PieceSize   = 1 << 20  // a payload from or to a GPU goes in these
	MaxBatch    = 1024     // puts or gets in one request
	MaxNote     = 128      // bounds a Note
)

// The tags on an endpoint's channels.
const (
	TagInline = 14 // messages: a whole one
	TagTicket = 15 // messages: the Ticket for a long one

	TagAtomic   = 16 // requests: an Access, and the operation
	TagShortPut = 17 // requests: an Access, and its bytes
	TagPut      = 18 // requests: an Access, whose payload follows
	TagGet      = 19 // requests: an Access
	TagTake     = 20 // requests: an Access with a ticket's key
	TagPuts     = 26 // requests: the Accesses of several, whose payloads follow as one
	TagGets     = 27
	TagDone     = 21 // requests, backwards: an answer, with the payload of a get or a take
	TagPayload  = 22 // requests or devices

	TagStage = 23 // devices, from the receiver: send the payload
	TagPull  = 24 // or: a Note with my GPU; use the IPC lane
	TagOpen  = 25 // devices, from the sender: a Note with my GPU, which has no path to yours yet
	TagRest  = 37 // a Note with the bytes that were pulled; the rest of the payload follows
)

// KeyNumbers bounds the number in a key. The three bits below it say whose memory that is.
const KeyNumbers = 1 << 61

// MakeKey returns the key for some memory.
func MakeKey(number uint64, v Vendor) uint64 { return number<<3 | uint64(v) }

// VendorOfKey returns whose that is.
func VendorOfKey(key uint64) Vendor { return Vendor(key & 7) }

// Ticket stands for a buffer that its owner has offered.
type Ticket struct{ Key, Size uint64 }

// TicketSize is that of an encoded one.
const TicketSize = 16

// Append encodes the ticket.
func (t Ticket) Append(b []byte) []byte { return le.AppendUint64(le.AppendUint64(b, t.Key), t.Size) }

// ParseTicket decodes one.
func ParseTicket(b []byte) (Ticket, error) {
	r := reader{rest: b}
	t := Ticket{r.u64(), r.u64()}
	return t, r.err()
}

// Access is the header of a request.
type Access struct {
	Key, Address, Size uint64
	Vendor             Vendor // of the initiator's buffer
	Shares             bool   // the payload tries the IPC lane
}

// Encoded sizes.
const (
	AccessSize = 26
	AtomicSize = 24 // of the operation behind an atomic's Access
)

// ViaDevices reports whether a request's payload takes the channel for those of GPUs.
func (a Access) ViaDevices(tag uint64) bool {
	return tag >= TagPut && a.Size > 0 && (a.Vendor != Host || VendorOfKey(a.Key) != Host)
}

// Append encodes the header.
func (a Access) Append(b []byte) []byte {
	b = append(le.AppendUint64(le.AppendUint64(le.AppendUint64(b, a.Key), a.Address), a.Size), byte(a.Vendor), 0)
	if a.Shares {
		b[len(b)-1] = 1
	}
	return b
}

// ParseAccess decodes a request. It also returns what follows the header, whose length it has checked.
func ParseAccess(tag uint64, b []byte) (a Access, extra []byte, err error) {
	r := reader{rest: b}
	a = Access{r.u64(), r.u64(), r.u64(), Vendor(r.u8()), r.u8()&1 != 0}
	switch extra = r.rest; {
	case r.err() != nil:
	case tag == TagShortPut && a.Size == uint64(len(extra)),
		tag == TagAtomic && len(extra) == AtomicSize && (a.Size == 4 || a.Size == 8),
		tag >= TagPut && tag <= TagTake && len(extra) == 0:
		return a, extra, nil
	}
	return a, nil, ErrMalformed
}

// CutBatch decodes the first access of several puts or gets. Each has bytes, and one of its buffers on a GPU.
func CutBatch(b []byte) (a Access, rest []byte, err error) {
	a, _, err = ParseAccess(TagGet, b[:min(len(b), AccessSize)])
	if err != nil || !a.ViaDevices(TagGet) || a.Shares {
		return a, nil, ErrMalformed
	}
	return a, b[AccessSize:], nil
}

// Note is what the two ends tell each other about a payload between GPUs.
type Note struct {
	Size   uint64
	Node   uint64   // the process that writes it
	Number uint32   // that end's own number for the GPU
	GPU    [16]byte // its UUID
}

// Append encodes the note.
func (n Note) Append(b []byte) []byte {
	return append(le.AppendUint32(le.AppendUint64(le.AppendUint64(b, n.Size), n.Node), n.Number), n.GPU[:]...)
}

// ParseNote decodes a note.
func ParseNote(b []byte) (Note, error) {
	r := reader{rest: b}
	n := Note{Size: r.u64(), Node: r.u64(), Number: r.u32(), GPU: [16]byte(r.take(16))}
	return n, r.err()
}
