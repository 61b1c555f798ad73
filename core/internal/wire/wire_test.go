package wire

import (
	"encoding/hex"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/internal/fault"
)

// The golden vectors are written out field by field from docs/wire-format.md.
// They change only with the version.
func golden(t *testing.T, fields string) []byte {
	b, err := hex.DecodeString(strings.Join(strings.Fields(fields), ""))
	require.NoError(t, err)
	return b
}

const (
	keyHex     = "000102030405060708090a0b0c0d0e0f"
	addressHex = "0807060504030201 " + keyHex + " 409c 03 02  04 c0000201  10 20010db8000000000000000000000001"
	memberHex  = "01000000 02000000 0000000000000000 02 " + keyHex + " 10270000 3200 " + addressHex + " 0100 68  0100 6d  0100 6c  0000  0100 61"
)

var (
	key     = Key{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}
	address = Address{0x0102030405060708, key, OffersSHM | OffersTCP, 40000,
		[]netip.Addr{netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("2001:db8::1")}, netip.AddrPort{}, 0}
	member = Member{Rank: 1, Size: 2, Vendor: ROCm, GPU: key, Speed: 10_000, Address: address, Host: "h", Machine: "m", Library: "l", Algorithm: "a"}
)

func roundTrip[T interface{ Append([]byte) []byte }](t *testing.T, value T, parse func([]byte) (T, error), fields string) {
	t.Helper()
	want := golden(t, fields)
	require.Equal(t, want, value.Append(nil))
	got, err := parse(append(want, 0xee)) // what follows a message is ignored
	require.NoError(t, err)
	require.Equal(t, value, got)
	for size := range want {
		_, err := parse(want[:size])
		require.Error(t, err, "cut to %d bytes", size)
	}
}

func parseOrder(b []byte) (Order, error) { return ParseOrder(b, nil) }

func TestGoldenMessages(t *testing.T) {
	roundTrip(t, address, parseAddress, addressHex)
	mapped := Address{Node: 1, Port: 2, Mapped: netip.MustParseAddrPort("203.0.113.5:258")}
	roundTrip(t, Card{address, mapped}, ParseCard,
		"02  3200 "+addressHex+" 2300 0100000000000000 "+strings.Repeat("00", 16)+" 0200 00 01  06 cb007105 0201")
	roundTrip(t, member, ParseMember, memberHex)
	roundTrip(t, Hello{1, 2, NewConnection, 7, 0, 3, 4, 5, 6, 30000, key}, ParseHello,
		"6865746c696e6b00 0100 0200 02 07 0000 0300000000000000 0400000000000000 0500000000000000 06000000 30750000 "+keyHex)
	roundTrip(t, Reply{1, 2, UnknownKey, [3]byte{}, 4, 0, 30000, key}, ParseReply,
		"6865746c696e6b00 0100 0200 03 000000 0400000000000000 00000000 30750000 "+keyHex)
	require.Len(t, Hello{}.Append(nil), HelloSize)
	require.Len(t, Reply{}.Append(nil), ReplySize)
	require.Equal(t, golden(t, "03 0200 6e6f"), AppendReason(nil, fault.Remote.Errorf("no")))
	require.Equal(t, &Reason{fault.Usage, "a?b"}, ParseReason(golden(t, "02 0300 611b62")))
}

var offer = Offer{1, 2, 3, 4, 5, 6, 5, true, 12, 13, []GID{{2, netip.MustParseAddr("192.0.2.1")}}, 7, true, 8, 9, 10, 11}

func TestGoldenRDMA(t *testing.T) {
	roundTrip(t, Address{Node: 1, NICs: 0x800102}, parseAddress, "0100000000000000 "+strings.Repeat("00", 16)+" 0000 00 01  03 020180")
	roundTrip(t, offer, ParseOffer, "01000000 02000000 03000000 0400000000000000 05000000 0600 05 01 07000000 01 0800 09 0a 0b 0c000000 0d000000 01  02 00000000000000000000ffffc0000201")
	keys := Keys{}.Add(1, 2).Add(3, 4)
	require.EqualValues(t, golden(t, "01000000 02000000 03000000 04000000"), keys)
	key, found := keys.Of(3)
	require.True(t, found && key == 4)
	_, found = keys[:15].Of(3)
	require.False(t, found)

	var raw [HeaderSize]byte
	(&Header{Kind: Data, Placed: true}).Put(&raw)
	require.Equal(t, golden(t, "02 02"), raw[:2])
	for _, bad := range []Header{{Kind: Data, Placed: true, Eager: true}, {Kind: Place, Placed: true}} {
		bad.Put(&raw)
		require.ErrorIs(t, new(Header).Parse(&raw), ErrMalformed)
	}
}

func TestGoldenKeys(t *testing.T) {
	require.Equal(t, golden(t, "be45cb2605bf36be"), le.AppendUint64(nil, key.ID()))
	require.Equal(t, golden(t, "5206f88276a985076ea57fe4d79c1667b8ccf20294cdcc242ea158969ace7d0b"), key.Prove(LabelOpen, ChannelTranscript(key, 7)))
	require.Equal(t, Key(golden(t, "4a2f630b432b5e733472604426c9357c")), key.Derive(LabelLink, []byte("transcript")))
	require.Equal(t, Key(golden(t, "ff545fb91ca99e61e2541f1c88429a79")), key.Derive(LabelSession, []byte("transcript")))
	require.Equal(t, Key(golden(t, "22444e9ee1dda8fd509ad5a5850fb81b")), key.Derive(LabelKeyFile, []byte("file")))
	require.Equal(t, [16]byte(golden(t, "000102030405060708090a0b0a732377")), key.Vouch(key))
}

func TestGoldenName(t *testing.T) {
	name := MakeName(address)
	require.Equal(t, golden(t, addressHex+strings.Repeat("00", 12)+"3882"), name[:])
	got, err := ParseName(name)
	require.NoError(t, err)
	require.Equal(t, address, got)
	name[9] ^= 1
	_, err = ParseName(name)
	require.ErrorIs(t, err, ErrDamagedAddress)
}

func TestGoldenID(t *testing.T) {
	want := golden(t, "6865746c696e6b00 ffff "+addressHex+strings.Repeat("00", 64)+"603aef24")
	require.Equal(t, [IDSize]byte(want), MakeID(address))
	got, err := ParseID(MakeID(address))
	require.NoError(t, err)
	require.Equal(t, address, got)
}

func TestGoldenHandle(t *testing.T) {
	want := [IDSize]byte(golden(t, "6865746c696e6b00 feff "+addressHex+strings.Repeat("00", 64)+"885c7725"))
	require.Equal(t, want, HostHandle.Make(address))
	got, err := HostHandle.Parse(want)
	require.NoError(t, err)
	require.Equal(t, address, got)
	_, err = HostHandle.Parse(MakeID(address))
	require.ErrorIs(t, err, ErrForeignHandle)
}

func TestGoldenFrame(t *testing.T) {
	h := Header{Data, false, false, true, 1, 2, 3, 4, 5, 128, 130, 6, 7, 0}
	want := golden(t, "02 04 0100 02000000 03000000 04000000 0500000000000000 8000000000000000 8200000000000000 0600000000000000 07000000 000000000000000000000000")
	raw := [HeaderSize]byte{HeaderSize - 1: 1}
	h.Put(&raw)
	require.Equal(t, want, raw[:])
	var got Header
	require.NoError(t, got.Parse(&raw))
	require.Equal(t, h, got)
	(&Header{Kind: Data, Eager: true}).Put(&raw)
	require.Equal(t, golden(t, "02 01"), raw[:2])

	h = Header{Kind: Data, Length: 300, Size: 300, Saved: 258}
	h.Put(&raw)
	require.Equal(t, golden(t, "02010000 0000000000000000"), raw[52:])
	require.NoError(t, got.Parse(&raw))
	require.Equal(t, h, got)

	for _, bad := range []Header{
		{Kind: Close, Length: 2, Saved: 1}, {Kind: Data, Length: 2, Size: 2, Saved: 2}, {Kind: Data, Length: MaxPacked + 1, Size: MaxChunk, Saved: 1},
		{Kind: Data, Eager: true, Length: 2, Size: 2, Saved: 1}, {Kind: Data, Placed: true, Length: 2, Size: 2, Saved: 1}, {Kind: Data, Lent: true, Length: 2, Size: 2, Saved: 1},
		{}, {Kind: Place + 1}, {Kind: Data, Eager: true, Length: 1, Size: 2}, {Kind: Close, Length: MaxControl + 1}, {Kind: Data, Length: MaxChunk + 1, Size: 1 << 30},
		{Kind: Data, Offset: 64, Size: 128}, {Kind: Data, Length: 2, Size: 1}, {Kind: Data, Offset: 1<<64 - 128, Length: 256, Size: 128},
	} {
		bad.Put(&raw)
		require.ErrorIs(t, got.Parse(&raw), ErrMalformed, "%+v", bad)
	}
}

func TestGoldenRoster(t *testing.T) {
	first := strings.Replace(memberHex, "01", "00", 1)
	const network = "01000000 02000000 03000000 04000000 05000000 06000000 07000000 08000000 09000000 0a000000"
	want := golden(t, "01 20000000 00000800 00000100 00000100 00000001 "+network+" 02000000 6700 "+first+" 6700 "+memberHex)
	g := Sizes{Geometry{32, 512 << 10}, 64 << 10, 64 << 10, 16 << 20, Network{Hop{1, 2}, Hop{3, 4}, Hop{5, 6}, Hop{7, 8}, 9, 10}}
	members := []Member{member, member}
	members[0].Rank = 0
	require.Equal(t, want, Roster{true, g, members}.Append(nil))
	roster, err := ParseRoster(want, 2)
	require.NoError(t, err)
	require.Equal(t, Roster{true, g, members}, roster)
	require.Equal(t, 4096+16<<20, g.FIFOSize())

	for _, field := range []*uint32{&g.Slots, &g.SlotSize, &g.MinChunk, &g.Small, &g.Stride, &g.Far.Latency} {
		*field += 1<<30 + 1
		_, err = ParseRoster(Roster{true, g, members}.Append(nil), 2)
		require.Error(t, err)
		*field -= 1<<30 + 1
	}
	g.Far.Rate = 0
	_, err = ParseRoster(Roster{true, g, members}.Append(nil), 2)
	require.Error(t, err)
}

func TestGoldenIPCOrders(t *testing.T) {
	const spanHex = "0100000000000000 0200000000000000 0300000000000000 "
	span := Span{1, 2, 3}
	require.Equal(t, span, ParseSpan(golden(t, spanHex)))
	roundTrip(t, Order{Kind: Forget, Patient: true, Spans: []Span{span, span}}, parseOrder, "02 02 0200 "+spanHex+spanHex)
	roundTrip(t, Order{Import, true, false, []Span{span}, [64]byte{0: 7, 63: 9}}, parseOrder, "01 01 0100 "+spanHex+"07"+strings.Repeat("00", 62)+"09")
	for _, bad := range []Order{{Kind: Import}, {Kind: Echo, Spans: make([]Span, 2)}, {Kind: Forget, Spans: make([]Span, MaxImports+1)}} {
		_, err := parseOrder(bad.Append(nil))
		require.ErrorIs(t, err, ErrMalformed)
	}
}

func TestGoldenNote(t *testing.T) {
	roundTrip(t, Note{1, 2, 3, key}, ParseNote, "0100000000000000 0200000000000000 03000000 "+keyHex)
	handle := AnyHandle.Make(address)
	require.Equal(t, golden(t, "6865746c696e6b00 fdff "+addressHex), handle[:60])
	_, err := HostHandle.Parse(handle)
	require.ErrorIs(t, err, ErrForeignHandle)
}

func TestGoldenVisits(t *testing.T) {
	roundTrip(t, Visit{1, -1, 3, address}, ParseVisit, "01000000 ffffffff 03000000 3200 "+addressHex)
	require.Equal(t, golden(t, "0200000001000000 0300000000000000"), Made{1<<32 | 2, 3}.Append(nil))
	roundTrip(t, Progress{0x0102, 3, 4, false, true, true, nil}, ParseProgress, "0201000000000000 0300000000000000 0400000000000000 00 01 01")
	withCall := Progress{Calls: []Made{{1<<32 | 2, 3}}}
	require.Equal(t, withCall.Calls[0].Append(Progress{}.Append(nil)), withCall.Append(nil))
	parsed, err := ParseProgress(withCall.Append(nil))
	require.NoError(t, err)
	require.Equal(t, withCall, parsed)
	roundTrip(t, Seat{1, 2, address}, ParseSeat, "01000000 02000000 3200 "+addressHex)
}

func TestGoldenSignatures(t *testing.T) {
	for _, want := range []struct {
		signature Signature
		bits      uint64
		text      string
	}{
		{ReduceSignature(Reduce, 7, BFloat16, PreMulSum, 259), 29<<54 | 10<<50 | 259<<34 | 7, "reduce (pre-multiplied sum) of 7 bfloat16 to rank 259"},
		{ReduceSignature(AllReduce, 0, Int8, Avg, 0).At(33), 3<<59 | 12<<54 | 1<<50, "all-reduce (avg) of 0 int8"},
		{CopySignature(Broadcast, 64, Float32, 259), 4<<54 | 8<<50 | 259<<34 | 256, "broadcast of 64 float32 from rank 259"},
		{CopySignature(AllGather, 5, Uint8, 0), 5<<54 | 5, "all-gather of 5 bytes"},
		{CopySignature(Gather, 5, Float8E5M2FNUZ, 9), 1<<54 | 12<<50 | 9<<34 | 5, "gather of 5 float8_e5m2 to rank 9"},
		{CopySignature(Scatter, 5, Int8, 9).At(2<<32 | 31), 1<<59 | 2<<54 | 1<<44 | 3<<34 | 5, "scatter of 5 bytes"},
		{TransferSignature(1<<33 + 1), 1<<33 | 0x9e3779b2, "transfer of 8589934592 or more bytes"},
	} {
		require.Equal(t, want.bits, uint64(want.signature), want.text)
		require.Equal(t, want.text, map[bool]string{false: want.signature.String(), true: want.signature.OfChunk()}[want.bits>>59 != 0])
	}
}

func TestSignaturesAgreeOnWhatBothState(t *testing.T) {
	scatter := CopySignature(Scatter, 4, Int32, 1)
	for other, agrees := range map[Signature]bool{
		scatter.Unnumbered(): true, scatter.After(7): true, scatter.After(1 << 32): false, scatter.At(1): true, scatter.At(32): false, scatter.At(1<<32 | 1): false, TransferSignature(16): true, TransferSignature(4): false,
		CopySignature(Scatter, 16, Uint8, 1).At(1): true, CopySignature(Scatter, 4, Float32, 1).At(1): false, CopySignature(Gather, 4, Int32, 1).At(1): false,
	} {
		require.Equal(t, agrees, scatter.At(1).Agrees(other), "%v", other)
		require.Equal(t, agrees, other.Agrees(scatter.At(1)), "%v", other)
	}
	require.False(t, CopySignature(Broadcast, 4, Int32, 1).At(1).Agrees(CopySignature(Broadcast, 4, Int32, 2)))
}

func TestAddressKeepsTheCandidatesThatFit(t *testing.T) {
	many := address
	many.IPs = append(slices.Repeat(address.IPs[1:], 9), address.IPs[0])
	got, err := parseAddress(many.Append(nil))
	require.NoError(t, err)
	require.Equal(t, slices.Concat(many.IPs[:3], address.IPs[:1]), got.IPs)
}

func TestGoldenAccess(t *testing.T) {
	a := Access{Key: MakeKey(1, ROCm), Address: 0x1122, Size: 2, Vendor: CUDA, Shares: true}
	raw := golden(t, "0a00000000000000 2211000000000000 0200000000000000 01 01")
	require.Equal(t, raw, a.Append(nil))
	parsed, extra, err := ParseAccess(TagShortPut, append(raw, 7, 8))
	require.NoError(t, err)
	require.Equal(t, [2]any{a, []byte{7, 8}}, [2]any{parsed, extra})
	roundTrip(t, Ticket{6, 7}, ParseTicket, "0600000000000000 0700000000000000")

	for name, c := range map[string]struct {
		tag   uint64
		bytes []byte
	}{
		"cut short":                       {TagGet, raw[:AccessSize-1]},
		"fewer bytes than it says":        {TagShortPut, append(slices.Clip(raw), 1)},
		"bytes behind a get":              {TagGet, append(slices.Clip(raw), 1)},
		"an atomic of two bytes":          {TagAtomic, append(slices.Clip(raw), make([]byte, AtomicSize)...)},
		"something that is not a request": {TagDone, raw},
	} {
		_, _, err := ParseAccess(c.tag, c.bytes)
		require.ErrorIs(t, err, ErrMalformed, name)
	}
	require.True(t, Access{Key: MakeKey(1, XPU), Size: 1}.ViaDevices(TagGet), "a GPU's memory is never the CPU's to read")
}
