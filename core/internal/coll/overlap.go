package coll

import (
	"cmp"
	"fmt"
	"math/bits"
	"slices"

	"github.com/hetlink/hetlink/core/internal/fault"
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/mem"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// A group's sends read what their buffers held before any of its receives. In an all-to-all in place, which
// the peer runs as one call too, each chunk is received after it has been sent.
// Any other send that a receive overlaps goes from a copy. Receives must not overlap each other.

// extent is the bytes of a receive.
type extent struct{ start, end uint64 }

// findReceives leaves their extents in the order of their addresses.
func (s *sorter) findReceives(transfers []Transfer) error {
	s.received = s.received[:0]
	for _, t := range transfers {
		if !t.Sends && t.Bytes > 0 {
			s.received = append(s.received, extent{t.Address, t.Address + t.Bytes})
		}
	}
	slices.SortFunc(s.received, func(a, b extent) int { return cmp.Compare(a.start, b.start) })
	for i := 1; i < len(s.received); i++ {
		if a, b := s.received[i-1], s.received[i]; b.start < a.end {
			return fault.Argument.Errorf("two receives of one group overlap: %d bytes at %#x and %d bytes at %#x", a.end-a.start, a.start, b.end-b.start, b.start)
		}
	}
	return nil
}

// spare takes a receive of a rank's own bytes, in their place, for none.
func (s *sorter) spare(address uint64) {
	s.received = slices.DeleteFunc(s.received, func(e extent) bool { return e.start == address })
}

func (s *sorter) isOverwritten(address, size uint64) bool {
	i, _ := slices.BinarySearchFunc(s.received, address+1, func(e extent, end uint64) int { return cmp.Compare(e.end, end) })
	return i < len(s.received) && s.received[i].start < address+size
}

// untangle orders the swaps, and lists the sends that need a copy. It returns the room for those.
func (s *sorter) untangle(swaps bool) (room uint64) {
	s.tangled = s.tangled[:0]
	for i, m := range s.moves {
		if m.Src == 0 || !s.isOverwritten(m.Src, m.Size) {
			continue
		}
		if next := &s.moves[min(i+1, len(s.moves)-1)]; swaps && !m.inside && m.Dst == 0 && next.turn == m.turn && next.Dst == m.Src && next.Size == m.Size {
			next.Follows = true
			continue
		}
		s.tangled, room = append(s.tangled, i), room+roundUp(m.Size, wire.ChunkAlign)
	}
	return room
}

// copyAside has the tangled sends go from copies at an address.
func (s *sorter) copyAside(rank int, address uint64) {
	s.copies = s.copies[:0]
	for n, i := range s.tangled {
		m := &s.moves[i]
		s.copies = append(s.copies, move{Leg: gpu.Leg{Src: m.Src, Dst: address, Size: m.Size, Way: gpu.WayOf(rank, true)}, turn: uint64(n)})
		m.Src, address = address, address+roundUp(m.Size, wire.ChunkAlign)
	}
}

// scratch is the device's memory that calls use one after another. What has been outgrown stays, since a graph may refer to it.
type scratch struct {
	address, size uint64
	frees         []func()
}

// reserve returns so many bytes, which last until the next call.
func (s *scratch) reserve(device gpu.Device, size uint64) (address uint64, err error) {
	if size <= s.size {
		return s.address, nil
	}
	if s.size > 0 {
		size = roundUp(size, 1<<max(bits.Len64(size)-2, 0)) // so that it is seldom outgrown
	}
	var free func()
	if g, ok := device.(gpu.GPU); ok {
		address, free, err = g.Alloc(size)
	} else if segment, failed := mem.NewPrivate(int(size)); failed == nil {
		address, free = gpu.AddressOf(segment.Bytes), segment.Close
	} else {
		err = failed
	}
	if err != nil {
		return 0, fmt.Errorf("allocate %d bytes of scratch memory: %w", size, err)
	}
	s.address, s.size, s.frees = address, size, append(s.frees, free)
	return address, nil
}

// free belongs inside gpu.Release.
func (s *scratch) free() {
	for _, free := range s.frees {
		free()
	}
}
