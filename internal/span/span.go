// Package span owns ranges of addresses. It calls nothing of hetlink's.
package span

import "cmp"

// Span is the addresses from Start up to End. The zero value is empty.
type Span struct{ Start, End uint64 }

// Of returns that of a buffer.
func Of(address, size uint64) Span { return Span{address, address + size} }

// Size returns its bytes.
func (s Span) Size() uint64 { return s.End - s.Start }

// With returns the least that covers a buffer too.
func (s Span) With(address, size uint64) Span {
	return Span{min(cmp.Or(s.Start, address), address), max(s.End, address+size)}
}

// Overlaps reports whether the two share a byte.
func (s Span) Overlaps(other Span) bool { return max(s.Start, other.Start) < min(s.End, other.End) }

// Contains reports whether it has all of another.
func (s Span) Contains(other Span) bool { return s.Start <= other.Start && other.End <= s.End }
