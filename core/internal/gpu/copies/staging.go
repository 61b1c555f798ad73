package copies

import (
	"cmp"
	"math"
	"math/bits"
	"slices"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// leastStaging spares small calls from outgrowing it again and again.
const leastStaging = 1 << 20

// staging is the pinned memory that launches use one after another. What has been outgrown stays, since a stream or a graph may refer to it.
type staging struct {
	device gpu.Device
	all    []gpu.Pinned // the last is the largest

	before, after []span // the copies that the last launch needs
	buffers       []buffer
	room          gpu.Pinned
	used          uint64
}

// span is a copy, by the GPU's addresses.
type span struct{ dst, src, size uint64 }

// place gives a launch the host's addresses for copies of its buffers.
func (s *staging) place(l *work.Launch) error {
	original := *l
	if s.lay(l); s.used == 0 || (s.room.Segment != nil && s.used <= uint64(len(s.room.Bytes))) {
		return nil
	}
	room, err := gpu.NewPinned(s.device, 1<<bits.Len64(max(s.used, leastStaging)-1))
	if err != nil {
		return err
	}
	s.room, s.all, *l = room, append(s.all, room), original
	s.lay(l)
	return nil
}

// lay may find that there is too little room.
func (s *staging) lay(l *work.Launch) {
	s.before, s.after, s.used = s.before[:0], s.after[:0], 0
	s.whole(&l.ScaleAt, uint64(l.Element.Bits/8), true, false)
	s.whole(&l.SpansAt, l.SpansSize(), true, true)
	if r := &l.Ring; r.Rounds > 0 && l.Count > 0 {
		s.parts(r, work.Load, &l.Transfers[work.ToNext].Src, &r.SrcStart)
		s.parts(r, work.Store, &l.Transfers[work.FromPrev].Dst, &r.DstStart)
		return
	}
	s.buffers = s.buffers[:0]
	for i := range l.Count {
		t := &l.Transfers[i]
		// A receive of variable size may leave its end as it was.
		for _, b := range [...]buffer{{&t.Src, t.Size, true, false}, {&t.Dst, t.Size, t.Flags&work.Variable != 0, true}} {
			if *b.address != 0 && t.Flags&work.OnRing == 0 {
				s.buffers = append(s.buffers, b)
			}
		}
	}
	slices.SortFunc(s.buffers, func(a, b buffer) int { return cmp.Compare(*a.address, *b.address) })
	for rest := s.buffers; len(rest) > 0; {
		count, end := 1, *rest[0].address+rest[0].size
		for ; count < len(rest) && *rest[count].address < end; count++ {
			end = max(end, *rest[count].address+rest[count].size)
		}
		s.together(rest[:count], end)
		rest = rest[count:]
	}
}

// buffer is one of an exchange's.
type buffer struct {
	address       *uint64
	size          uint64
	read, written bool
}

// together gives buffers that overlap one copy, since a phase reads what an earlier one has written. They are in order.
func (s *staging) together(buffers []buffer, end uint64) {
	start := *buffers[0].address
	onHost, onGPU := s.reserve(end - start)
	read, written := start, start // up to where
	for _, b := range buffers {
		from, to := *b.address, *b.address+b.size
		if at := max(from, read); b.read && at < to {
			s.note(at, onGPU+at-start, to-at, true, false)
			read = to
		}
		if at := max(from, written); b.written && at < to {
			s.note(at, onGPU+at-start, to-at, false, true)
			written = to
		}
		*b.address = onHost + from - start
	}
}

// reserve returns one place, as the host and as the GPU see it.
func (s *staging) reserve(size uint64) (onHost, onGPU uint64) {
	if s.room.Segment != nil {
		onHost, onGPU = gpu.AddressOf(s.room.Bytes)+s.used, s.room.Address+s.used
	}
	s.used += (size/wire.ChunkAlign + 1) * wire.ChunkAlign
	return onHost, onGPU
}

func (s *staging) note(address, staged, size uint64, read, written bool) {
	if read && size > 0 {
		s.before = append(s.before, span{staged, address, size})
	}
	if written && size > 0 {
		s.after = append(s.after, span{address, staged, size})
	}
}

func (s *staging) whole(address *uint64, size uint64, read, written bool) {
	if *address != 0 {
		onHost, onGPU := s.reserve(size)
		s.note(*address, onGPU, size, read, written)
		*address = onHost
	}
}

// parts stages only what a ring touches of a buffer, since the rest may be in use. The buffer begins at start in the ring's.
func (s *staging) parts(r *work.Ring, does uint32, address, start *uint64) {
	first, last := uint64(math.MaxUint64), uint64(0)
	for from, to := range r.Touches(does) {
		first, last = min(first, from), max(last, to)
	}
	if last == 0 {
		return
	}
	onHost, onGPU := s.reserve(last - first)
	for from, to := range r.Touches(does) {
		s.note(*address+from-*start, onGPU+from-first, to-from, does == work.Load, does == work.Store)
	}
	*address, *start = onHost, first
}

func (s *staging) free() {
	for _, p := range s.all {
		p.Close()
	}
}
