package wire

import (
	"math/bits"
	"net/netip"
)

// Limits of the RDMA lane.
const (
	MaxNICs  = 24 // ports in an address
	MaxRails = 4  // pairs of NICs that a link uses at once
	MaxGIDs  = 8  // in an Offer
)

// The numbers of a link's paths go on after those of its interfaces: the rails, and one that stands in when they are all down.
const (
	FirstRail = 16
	SpareRail = FirstRail + MaxRails
)

// What the two ends of an RDMA connection agree on.
const (
	SendSize   = 8 << 10 // bytes in a send
	SendWindow = 56      // sends that may be unread
	// CreditEvery sends are read, at least, before a send of no bytes says so. Those need no credit.
	CreditEvery = SendWindow / 4
)

// NICs has a bit for each of a process's RDMA ports.
type NICs uint32

// GID is an address of an RDMA port.
type GID struct {
	Kind    uint8 // 0 for InfiniBand, 1 and 2 for RoCE's versions
	Address netip.Addr
}

// Offer describes one end of an RDMA connection. The dialer's comes first.
type Offer struct {
	Pair, PSN             uint32
	Domain                uint32 // names the keys that this pair takes
	Probe                 uint64 // where the peer writes its probe
	ProbeKey              uint32
	LID                   uint16
	MTU                   uint8
	Global                bool   // packets must carry GIDs
	ECEVendor, ECEOptions uint32 // the dialer's wish, and then what the acceptor has made of it; 0 for none
	GIDs                  []GID  // best first; the acceptor's has one

	Wanted  NICs   // the dialer's: of the acceptor's ports
	Spare   bool   // others will do
	Port    uint16 // which of those that fit to take
	Turn    uint8  // and which of its pairs of GIDs
	Traffic uint8
	Chosen  uint8 // the acceptor's: of the dialer's GIDs
}

// fields lists what comes before the GIDs.
func (o *Offer) fields() []any {
	return []any{&o.Pair, &o.PSN, &o.Domain, &o.Probe, &o.ProbeKey, &o.LID, &o.MTU, &o.Global, &o.Wanted, &o.Spare, &o.Port, &o.Turn, &o.Traffic, &o.Chosen, &o.ECEVendor, &o.ECEOptions}
}

// Append encodes the offer.
func (o Offer) Append(b []byte) []byte {
	b = append(appendFixed(b, o.fields()...), byte(len(o.GIDs)))
	for _, g := range o.GIDs {
		b = appendFixed(b, g.Kind, g.Address.As16())
	}
	return b
}

// ParseOffer decodes an offer.
func ParseOffer(b []byte) (o Offer, err error) {
	r := reader{rest: b}
	r.fixed(o.fields()...)
	for range min(r.u8(), MaxGIDs) {
		o.GIDs = append(o.GIDs, GID{r.u8(), netip.AddrFrom16([16]byte(r.take(16))).Unmap()})
	}
	if len(o.GIDs) == 0 || o.MTU < 1 || o.MTU > 5 || (o.Pair|o.PSN)>>24 != 0 {
		return Offer{}, ErrMalformed
	}
	return o, r.err()
}

// The bits in a Place frame's tag.
const (
	PlaceOnGPU  = 1
	PlaceAlways = 2 // even a short message from the host's memory is best written
)

// Keys is the payload of a Place frame: for each of some domains, its number and the key to the buffer.
type Keys []byte

// MaxKeys bounds the encoding.
const MaxKeys = 8 * (MaxRails + 1)

// Add appends a key, if there is room.
func (k Keys) Add(domain, key uint32) Keys {
	if len(k) >= MaxKeys {
		return k
	}
	return le.AppendUint32(le.AppendUint32(k, domain), key)
}

// Of returns a domain's key.
func (k Keys) Of(domain uint32) (key uint32, ok bool) {
	for ; len(k) >= 8; k = k[8:] {
		if le.Uint32(k) == domain {
			return le.Uint32(k[4:]), true
		}
	}
	return 0, false
}

// Rails returns how many pairs of ports two processes use.
func Rails(own, theirs NICs) int {
	return min(max(bits.OnesCount32(uint32(own)), bits.OnesCount32(uint32(theirs))), MaxRails)
}
