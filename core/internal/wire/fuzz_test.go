package wire

import (
	"hash/crc32"
	"testing"
	"unicode"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/internal/fault"
)

// stable checks that whatever parses can be encoded, and that this encoding then stays as it is.
func stable[T interface{ Append([]byte) []byte }](t *testing.T, b []byte, parse func([]byte) (T, error)) {
	if value, err := parse(b); err == nil {
		encoded := value.Append(nil)
		again, err := parse(encoded)
		require.NoError(t, err)
		require.Len(t, again.Append(nil), len(encoded))
		if _, cut := any(value).(Member); !cut { // a long name may be cut inside a character
			require.Equal(t, value, again)
		}
	}
}

func FuzzMessages(f *testing.F) {
	for _, seed := range []interface{ Append([]byte) []byte }{
		offer, address, Card{address}, member, Hello{}, Reply{}, Seat{1, 2, address}, Visit{}, Note{}, Order{Kind: Import, Spans: []Span{{1, 2, 3}}},
	} {
		f.Add(seed.Append(nil))
	}
	f.Add(AppendReason(nil, fault.Remote.Errorf("a\x1bb")))
	f.Add(Roster{false, Sizes{Geometry{32, 4096}, 128, 8192, 8192, Network{Hop{0, 1}, Hop{0, 1}, Hop{0, 1}, Hop{0, 1}, 1, 0}}, []Member{{Size: 2}, member}}.Append(nil))
	f.Fuzz(func(t *testing.T, b []byte) {
		stable(t, b, parseAddress)
		stable(t, b, ParseCard)
		stable(t, b, ParseOffer)
		stable(t, b, ParseMember)
		stable(t, b, ParseHello)
		stable(t, b, ParseReply)
		stable(t, b, ParseSeat)
		stable(t, b, ParseVisit)
		stable(t, b, ParseProgress)
		stable(t, b, ParseNote)
		stable(t, b, parseOrder)
		for _, r := range ParseReason(b).Text {
			require.True(t, unicode.IsPrint(r))
		}
		if roster, err := ParseRoster(b, 2); err == nil {
			require.Len(t, roster.Members, 2)
			require.Less(t, roster.Sizes.FIFOSize(), 65<<20)
		}
	})
}

func FuzzFrame(f *testing.F) {
	for _, h := range []Header{{Kind: Data, Length: 2, Offset: 128, Size: 130}, {Kind: Data, Offset: 1<<64 - 128, Length: 256, Size: 1<<64 - 1}, {Kind: Close}} {
		var raw [HeaderSize]byte
		h.Put(&raw)
		f.Add(raw[:])
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		var raw [HeaderSize]byte
		copy(raw[:], b)
		var h Header
		switch {
		case h.Parse(&raw) != nil:
		case h.Kind == Data:
			end := h.Offset + uint64(h.Length)
			require.True(t, h.Offset <= end && end <= h.Size && h.Length <= MaxChunk, "%+v", h)
		default:
			require.LessOrEqual(t, h.Length, uint32(MaxControl))
		}
	})
}

// The checksum is made to fit, or no mutation would get past it.
func FuzzIDsAndHandles(f *testing.F) {
	for _, sealed := range [][IDSize]byte{MakeID(address), HostHandle.Make(address), AnyHandle.Make(address)} {
		f.Add(sealed[:])
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		var sealed [IDSize]byte
		copy(sealed[:], b)
		le.PutUint32(sealed[idChecksum:], crc32.ChecksumIEEE(sealed[:idChecksum]))
		kinds := 0
		for _, parse := range []func([IDSize]byte) (Address, error){ParseID, HostHandle.Parse, AnyHandle.Parse} {
			if a, err := parse(sealed); err == nil {
				kinds++
				stable(t, a.Append(nil), parseAddress)
				damaged := sealed
				damaged[int(b[len(b)-1])%IDSize] ^= 1
				_, err = parse(damaged)
				require.Error(t, err)
			}
		}
		require.LessOrEqual(t, kinds, 1)
	})
}
