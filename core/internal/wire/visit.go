package wire

import "slices"

// Tags of the channels that one rank of a communicator opens to any other. The first message on each is a Visit.
const (
	TagWatch   = 10 // only to learn if you go; the colour is the tag that is awaited
	TagSplit   = 11
	TagShrink  = 12
	TagRegroup = 32 // as TagSplit, on a communicator that has been revoked
	TagGrow    = 33 // as TagSplit; the visit may bring the address of the new root
	TagPlace   = 13 // the answer to those four: a Seat

	TagMessages = 28 // the channel and its siblings are an endpoint, for tagged messages to you
	TagProgress = 29 // how many calls have you made? The answer has this tag too
	TagReport   = 30 // describe yourself, and sample your time for the colour's seconds. Likewise, in JSON

	TagConnector = 64 // plus a plane's number, below 32: make the connector from me on that plane
	ToVisitor    = 32 // added to that: the one to me
)

// MaxReport bounds the answer to TagReport.
const MaxReport = 64 << 10

// Visit says who has opened a channel, and for a split what it wishes.
type Visit struct {
	Rank       uint32
	Color, Key int32
	Root       Address // for TagGrow, unless its Node is 0
}

// Append encodes the visit.
func (v Visit) Append(b []byte) []byte {
	return appendBlob(appendFixed(b, v.Rank, v.Color, v.Key), v.Root.Append(nil), MaxAddress)
}

// ParseVisit decodes a visit.
func ParseVisit(b []byte) (Visit, error) {
	r := reader{rest: b}
	v := Visit{r.u32(), int32(r.u32()), int32(r.u32()), r.address()}
	return v, r.err()
}

// Progress is the answer to TagProgress. It knows nothing of a graph's replays.
type Progress struct {
	Collectives      uint64
	Sent, Received   uint64 // chunks of its transfers with the rank that asks
	InCall, Captured bool   // some call has not ended; a graph has ever taken one
	Final            bool   // it will make no further call
	Calls            []Made // the latest whose positions it knows, oldest first
}

// Append encodes the answer.
func (p Progress) Append(b []byte) []byte {
	return appendFixed(b, p.Collectives, p.Sent, p.Received, p.InCall, p.Captured, p.Final, p.Calls)
}

// ParseProgress decodes it.
func ParseProgress(b []byte) (p Progress, err error) {
	r := reader{rest: b}
	r.fixed(&p.Collectives, &p.Sent, &p.Received, &p.InCall, &p.Captured, &p.Final)
	p.Calls = slices.Collect(ParseCalls(r.rest))
	return p, r.err()
}

// Seat is a rank's place in a new communicator. With a size of 0 it has none.
type Seat struct {
	Rank, Size uint32
	Root       Address
}

// Append encodes the seat.
func (s Seat) Append(b []byte) []byte {
	return appendBlob(appendFixed(b, s.Rank, s.Size), s.Root.Append(nil), MaxAddress)
}

// ParseSeat decodes a seat.
func ParseSeat(b []byte) (Seat, error) {
	r := reader{rest: b}
	s := Seat{r.u32(), r.u32(), r.address()}
	return s, r.err()
}
