package wire

// Tags of the channels that one rank of a communicator opens to any other. The first message on each is a Visit.
const (
	TagRoute  = 9  // make a ring for sends to you
	TagWatch  = 10 // only to learn if you go; the colour is the tag that is awaited
	TagSplit  = 11
	TagShrink = 12
	TagPlace  = 13 // the answer to those two: a Seat

	TagSlices = 26 // as TagRoute, for collectives from one island to the next
	TagTree   = 27 // and for those between islands' leaders
	TagIsland = 28 // to the island's leader, which answers with TagVendorID

	TagProgress = 29 // how many collectives have you made? The answer has this tag too
)

// Visit says who has opened a channel, and for a split what it wishes.
type Visit struct {
	Rank       uint32
	Color, Key int32
}

// Append encodes the visit.
func (v Visit) Append(b []byte) []byte {
	return le.AppendUint32(le.AppendUint32(le.AppendUint32(b, v.Rank), uint32(v.Color)), uint32(v.Key))
}

// ParseVisit decodes a visit and ignores fields that follow the known ones.
func ParseVisit(b []byte) (Visit, error) {
	r := reader{rest: b}
	v := Visit{r.u32(), int32(r.u32()), int32(r.u32())}
	return v, r.err()
}

// Progress is the answer to TagProgress. It knows nothing of a graph's replays.
type Progress struct {
	Collectives      uint64
	InCall, Captured bool // some call has not ended; a graph has ever taken one
}

// Append encodes the answer.
func (p Progress) Append(b []byte) []byte {
	bit := map[bool]byte{true: 1}
	return append(le.AppendUint64(b, p.Collectives), bit[p.InCall]|bit[p.Captured]<<1)
}

// ParseProgress decodes it and ignores fields that follow the known ones.
func ParseProgress(b []byte) (Progress, error) {
	r := reader{rest: b}
	collectives, flags := r.u64(), r.u8()
	return Progress{collectives, flags&1 != 0, flags&2 != 0}, r.err()
}

// Seat is a rank's place in a new communicator. With a size of 0 it has none.
type Seat struct {
	Rank, Size uint32
	Root       Address
}

// Append encodes the seat.
func (s Seat) Append(b []byte) []byte {
	return appendBlob(le.AppendUint32(le.AppendUint32(b, s.Rank), s.Size), s.Root.Append(nil), MaxAddress)
}

// ParseSeat decodes a seat and ignores fields that follow the known ones.
func ParseSeat(b []byte) (s Seat, err error) {
	r := reader{rest: b}
	s.Rank, s.Size = r.u32(), r.u32()
	if s.Root, err = ParseAddress(r.blob()); err != nil {
		return s, err
	}
	return s, r.err()
}
