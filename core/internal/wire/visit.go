package wire

// Tags of the channels that one rank of a communicator opens to any other. The first message on each is a Visit.
const (
	TagSends  = 9  // make a connector for sends to you
	TagWatch  = 10 // only to learn if you go; the colour is the tag that is awaited
	TagSplit  = 11
	TagShrink = 12
	TagPlace  = 13 // the answer to those two: a Seat

	TagSlices = 26 // as TagSends, for collectives from one island to the next
	TagTree   = 27 // and for those between islands' leaders
	TagIsland = 28 // to the island's leader, which answers with TagVendorID

	TagProgress = 29 // how many calls have you made? The answer has this tag too

	TagBarrier = 30 // as TagSends, for the barriers inside an island
	TagReceipt = 31 // and for the questions that follow a receive inside one
	TagRegroup = 32 // as TagSplit, on a communicator that has been revoked
	TagRing    = 36 // make the connector from the previous rank
	TagGrow    = 33 // as TagSplit; the visit may bring the address of the new root
)

// Visit says who has opened a channel, and for a split what it wishes.
type Visit struct {
	Rank       uint32
	Color, Key int32
	Root       Address // for TagGrow, unless its Node is 0
}

// Append encodes the visit.
func (v Visit) Append(b []byte) []byte {
	b = le.AppendUint32(le.AppendUint32(le.AppendUint32(b, v.Rank), uint32(v.Color)), uint32(v.Key))
	return appendBlob(b, v.Root.Append(nil), MaxAddress)
}

// ParseVisit decodes a visit and ignores fields that follow the known ones.
func ParseVisit(b []byte) (v Visit, err error) {
	r := reader{rest: b}
	v.Rank, v.Color, v.Key = r.u32(), int32(r.u32()), int32(r.u32())
	if v.Root, err = ParseAddress(r.blob()); err != nil {
		return v, err
	}
	return v, r.err()
}

// Progress is the answer to TagProgress. It knows nothing of a graph's replays.
type Progress struct {
	Collectives      uint64
	Sent, Received   uint64 // chunks of its transfers with the rank that asks
	InCall, Captured bool   // some call has not ended; a graph has ever taken one
	Final            bool   // it will make no further call
}

// Append encodes the answer.
func (p Progress) Append(b []byte) []byte {
	bit := map[bool]byte{true: 1}
	b = le.AppendUint64(le.AppendUint64(le.AppendUint64(b, p.Collectives), p.Sent), p.Received)
	return append(b, bit[p.InCall]|bit[p.Captured]<<1|bit[p.Final]<<2)
}

// ParseProgress decodes it and ignores fields that follow the known ones.
func ParseProgress(b []byte) (Progress, error) {
	r := reader{rest: b}
	collectives, sent, received, flags := r.u64(), r.u64(), r.u64(), r.u8()
	return Progress{collectives, sent, received, flags&1 != 0, flags&2 != 0, flags&4 != 0}, r.err()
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
