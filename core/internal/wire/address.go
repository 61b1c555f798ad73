package wire

import (
	"bytes"
	"crypto/rand"
	"hash/crc32"
	"net/netip"

	"github.com/hetlink/hetlink/internal/fault"
)

// MaxAddress is the room that UCX gives an address: 63 bytes and 31.
const MaxAddress = 94

const addressFixed = 28

// Lanes that an address offers.
const (
	OffersSHM uint8 = 1 << iota
	OffersTCP
)

// Address says how to reach a listener, and entitles its holder to.
type Address struct {
	Node   uint64 // names the process
	Secret Key
	Lanes  uint8
	Port   uint16
	IPs    []netip.Addr   // best first
	Mapped netip.AddrPort // if valid, where a port mapping leads to the listener; it comes before the IPs
	NICs   NICs           // the RDMA ports that the listener prefers; none without that lane
}

// Append encodes the address with as many of its candidates as fit MaxAddress.
func (a Address) Append(b []byte) []byte { return a.appendWithin(b, MaxAddress) }

func (a Address) appendWithin(b []byte, room int) []byte {
	start := len(b)
	b = append(le.AppendUint64(b, a.Node), a.Secret[:]...)
	b = append(le.AppendUint16(b, a.Port), a.Lanes, 0)
	add := func(candidate []byte) {
		if len(b)-start+1+len(candidate) <= room {
			b = append(append(b, byte(len(candidate))), candidate...)
			b[start+addressFixed-1]++
		}
	}
	if a.NICs != 0 {
		add(le.AppendUint32(nil, uint32(a.NICs))[:MaxNICs/8])
	}
	if a.Mapped.IsValid() {
		add(le.AppendUint16(a.Mapped.Addr().AsSlice(), a.Mapped.Port()))
	}
	for _, ip := range a.IPs {
		add(ip.AsSlice())
	}
	return b
}

// parseAddress decodes the address at the start of b.
func parseAddress(b []byte) (Address, error) {
	r := reader{rest: b[:min(len(b), MaxAddress)]}
	a := Address{Node: r.u64(), Secret: Key(r.take(len(Key{}))), Port: r.u16(), Lanes: r.u8()}
	for range r.u8() {
		// Other lengths are left for other kinds of candidate.
		raw := r.take(int(r.u8()))
		if len(raw) == MaxNICs/8 {
			a.NICs = NICs(raw[0]) | NICs(raw[1])<<8 | NICs(raw[2])<<16
		} else if ip, ok := netip.AddrFromSlice(raw); ok {
			a.IPs = append(a.IPs, ip)
		} else if ip, ok := netip.AddrFromSlice(raw[:max(len(raw)-2, 0)]); ok {
			a.Mapped = netip.AddrPortFrom(ip, le.Uint16(raw[len(raw)-2:]))
		}
	}
	return a, r.err()
}

// address reads one that is in a blob.
func (r *reader) address() Address {
	a, err := parseAddress(r.blob())
	r.short = r.short || err != nil
	return a
}

// MaxPaths is how many of a process's interfaces a link may use.
const MaxPaths = 12

// Card has an address without a secret for each of a process's interfaces, best first.
type Card []Address

// Append encodes the card.
func (c Card) Append(b []byte) []byte {
	c = c[:min(len(c), MaxPaths)]
	b = append(b, byte(len(c)))
	for _, a := range c {
		b = appendBlob(b, a.Append(nil), MaxAddress)
	}
	return b
}

// ParseCard decodes a card.
func ParseCard(b []byte) (c Card, err error) {
	r := reader{rest: b}
	for range min(r.u8(), MaxPaths) {
		c = append(c, r.address())
	}
	return c, r.err()
}

// IDSize is the size of NCCL's unique id.
const IDSize = 128

// NCCL reads an address family at offset 8, and older releases at offset 0.
// Neither is a family here, so a rank without the preload fails at once.
const idMagic = "hetlink\x00\xff\xff"

// Handle is the kind of listener that a handle leads to. A handle has the same
// form as an id, but none can be taken for another.
type Handle string

// The kinds of handle.
const (
	HostHandle Handle = "hetlink\x00\xfe\xff" // for channels between host buffers, as the net plugin has
	AnyHandle  Handle = "hetlink\x00\xfd\xff" // for channels between buffers in any memory
)

const idChecksum = IDSize - 4

// What parsing finds in place of a good id or handle of hetlink's.
var (
	ErrVendorID       = fault.Argument.Errorf("the unique id was made by NCCL or RCCL, not by hetlink; start the rank that made it with `hetlink run` too")
	ErrDamagedID      = fault.Argument.Errorf("the unique id is damaged, or did not come from ncclGetUniqueId")
	ErrForeignHandle  = fault.Argument.Errorf("the handle was not made by hetlink; every rank must use the same net plugin")
	ErrDamagedHandle  = fault.Argument.Errorf("the handle is damaged")
	ErrDamagedAddress = fault.Argument.Errorf("the address is damaged, or is not a listener's")
)

func seal(magic string, a Address) (sealed [IDSize]byte) {
	copy(sealed[:], a.Append([]byte(magic)))
	le.PutUint32(sealed[idChecksum:], crc32.ChecksumIEEE(sealed[:idChecksum]))
	return sealed
}

func unseal(magic string, sealed [IDSize]byte) (a Address, ok bool) {
	body, ours := bytes.CutPrefix(sealed[:idChecksum], []byte(magic))
	a, err := parseAddress(body)
	return a, ours && err == nil && le.Uint32(sealed[idChecksum:]) == crc32.ChecksumIEEE(sealed[:idChecksum])
}

// MakeID returns the id of the communicator whose ranks meet at root.
func MakeID(root Address) [IDSize]byte { return seal(idMagic, root) }

// PlaceAt returns the address that stands for a port at which ranks meet. It names no process, and its secret is none.
func PlaceAt(at netip.AddrPort) Address {
	place := portAt(at)
	place.Secret = Key{}.Derive(LabelPlace, le.AppendUint16(at.Addr().AsSlice(), at.Port()))
	return place
}

func portAt(at netip.AddrPort) Address {
	return Address{Lanes: OffersTCP, Port: at.Port(), IPs: []netip.Addr{at.Addr()}}
}

// PlaceFor is PlaceAt for an id. In place of the secret it has its maker's node and random bytes, which tell it from other ids.
func PlaceFor(at netip.AddrPort, maker uint64) Address {
	place := portAt(at)
	_, _ = rand.Read(place.Secret[:]) // never fails
	le.PutUint64(place.Secret[:], maker)
	return place
}

// Maker returns the node that was given to PlaceFor.
func (a Address) Maker() uint64 { return le.Uint64(a.Secret[:]) }

// IsPlace reports whether PlaceAt or PlaceFor made the address.
func (a Address) IsPlace() bool { return a.Node == 0 && len(a.IPs) > 0 }

// ParseID returns the address where the ranks meet.
func ParseID(id [IDSize]byte) (Address, error) {
	if root, ok := unseal(idMagic, id); ok {
		return root, nil
	}
	isFamily := func(offset int) bool { f := le.Uint16(id[offset:]); return f == 2 || f == 10 }
	if (isFamily(8) || isFamily(0)) && !bytes.HasPrefix(id[:], []byte(idMagic[:8])) {
		return Address{}, ErrVendorID
	}
	return Address{}, ErrDamagedID
}

// Make returns the handle of a listener.
func (h Handle) Make(listener Address) [IDSize]byte { return seal(string(h), listener) }

// Parse returns the listener's address.
func (h Handle) Parse(handle [IDSize]byte) (Address, error) {
	switch listener, ok := unseal(string(h), handle); {
	case ok:
		return listener, nil
	case h == AnyHandle:
		return Address{}, ErrDamagedAddress
	case bytes.HasPrefix(handle[:], []byte(h)):
		return Address{}, ErrDamagedHandle
	}
	return Address{}, ErrForeignHandle
}

// NameSize is the most that oneCCL, and libfabric's FI_NAME_MAX, allow for an endpoint.
const NameSize = 64

const nameChecksum = NameSize - 2

// MakeName is HostHandle.Make with less room for candidates.
func MakeName(listener Address) (name [NameSize]byte) {
	copy(name[:], listener.appendWithin(nil, nameChecksum))
	le.PutUint16(name[nameChecksum:], uint16(crc32.ChecksumIEEE(name[:nameChecksum])))
	return name
}

// CompleteName gives a name its last byte back.
func CompleteName(short [NameSize - 1]byte) (name [NameSize]byte) {
	copy(name[:], short[:])
	name[NameSize-1] = byte(crc32.ChecksumIEEE(name[:nameChecksum]) >> 8)
	return name
}

// ParseName returns the listener's address.
func ParseName(name [NameSize]byte) (Address, error) {
	listener, err := parseAddress(name[:nameChecksum])
	if err != nil || le.Uint16(name[nameChecksum:]) != uint16(crc32.ChecksumIEEE(name[:nameChecksum])) {
		return Address{}, ErrDamagedAddress
	}
	return listener, nil
}
