// Package wire owns the wire format and nothing else: docs/wire-format.md in
// code. It does no I/O and calls only fault.
package wire

import (
	"encoding/binary"
	"errors"
)

var le = binary.LittleEndian

// ErrMalformed means that bytes do not follow the format.
var ErrMalformed = errors.New("malformed message")

// reader takes fields off untrusted bytes. Past their end it yields zeros and
// remembers, so a parser checks once.
type reader struct {
	rest  []byte
	short bool
}

func (r *reader) take(n int) []byte {
	if n > len(r.rest) {
		r.rest, r.short = nil, true
		return make([]byte, n)
	}
	b := r.rest[:n]
	r.rest = r.rest[n:]
	return b
}

func (r *reader) u8() uint8    { return r.take(1)[0] }
func (r *reader) u16() uint16  { return le.Uint16(r.take(2)) }
func (r *reader) u32() uint32  { return le.Uint32(r.take(4)) }
func (r *reader) u64() uint64  { return le.Uint64(r.take(8)) }
func (r *reader) blob() []byte { return r.take(int(r.u16())) }
func (r *reader) text() string { return string(r.blob()) }

// fixed is the reverse of appendFixed.
func (r *reader) fixed(pointers ...any) {
	for _, p := range pointers {
		_, _ = binary.Decode(r.take(binary.Size(p)), le, p) // take gives it enough
	}
}

func (r *reader) err() error {
	if r.short {
		return ErrMalformed
	}
	return nil
}

// appendFixed writes values of a fixed size, and structs of those. It allocates, so a data path encodes by hand.
func appendFixed(b []byte, values ...any) []byte {
	for _, v := range values {
		b, _ = binary.Append(b, le, v) // fails only for other types
	}
	return b
}

// appendBlob writes a length and then at most limit bytes of v.
func appendBlob[T string | []byte](b []byte, v T, limit int) []byte {
	v = v[:min(len(v), limit)]
	return append(le.AppendUint16(b, uint16(len(v))), v...)
}
