package coll

import "iter"

// segment is the part of a chunk that one island finalises or starts with. Positions in it count from 0.
type segment struct {
	chunk
	island int
	grain  uint64 // slices are multiples of it
	// If the buffer has blocks, the segment is the chunk's range of these ranks' blocks, one after another.
	owners       []int
	block, width uint64
}

// cut returns where the ith of n slices starts. Equal fractions give equal
// places, so ranks overlap only with their partners.
func cut(size, grain uint64, i, n int) uint64 {
	if i == n {
		return size
	}
	return size / grain * uint64(i) / uint64(n) * grain
}

func (s *script) segment(ch chunk, island int) segment {
	g := segment{chunk: ch, island: island, grain: vector}
	switch {
	case s.blocks:
		g.owners, g.block, g.width = s.islands[island], s.length, ch.size
		if g.size *= uint64(len(g.owners)); ch.size%vector != 0 {
			g.grain = max(uint64(s.Element.Bits/8), 1)
		}
		// Only this rank's slices are kept, each where the largest would fit.
		for _, earlier := range s.islands[:island] {
			g.scratch += roundUp(ch.size*uint64(len(earlier))/uint64(len(s.mates()))+vector, vector)
		}
		from, _ := g.slice(s.index, len(s.mates()))
		g.scratch -= from
	case !ch.led && !s.rooted:
		from := cut(ch.size, vector, island, len(s.islands))
		g.at, g.size = ch.at+from, cut(ch.size, vector, island+1, len(s.islands))-from
	case island != s.hub:
		g.size = 0
	}
	return g
}

// slice returns the positions that the ith of an island's n ranks owns.
func (g segment) slice(i, n int) (from, to uint64) {
	if g.led {
		return g.size * uint64(min(i, 1)), g.size
	}
	return cut(g.size, g.grain, i, n), cut(g.size, g.grain, i+1, n)
}

// isEven reports whether the segment is one run, in n equal slices.
func (g segment) isEven(n int) bool {
	return !g.led && g.size > 0 && g.size%(g.grain*uint64(n)) == 0 && g.runAt(0, g.size) == g.size
}

// offset returns where a position lies in the whole buffer.
func (g segment) offset(at uint64) uint64 {
	if g.owners == nil {
		return g.at + at
	}
	return uint64(g.owners[at/g.width])*g.block + g.at + at%g.width
}

// runAt returns how many bytes follow each other in the buffer, from one position to at most another.
func (g segment) runAt(from, to uint64) uint64 {
	if g.owners == nil {
		return to - from
	}
	end := (from/g.width + 1) * g.width
	for end < to && g.offset(end) == g.offset(from)+end-from {
		end += g.width
	}
	return min(end, to) - from
}

// runs yields the position and the size of each run between two positions.
func (g segment) runs(from, to uint64) iter.Seq2[uint64, uint64] {
	return func(yield func(at, size uint64) bool) {
		for at, size := from, uint64(0); at < to; at += size {
			if size = g.runAt(at, to); !yield(at, size) {
				return
			}
		}
	}
}

// source returns the address of this rank's input.
func (s *script) source(g segment, at uint64) uint64 { return s.Src + g.offset(at) - s.SrcStart }

// work returns where this rank keeps a position: in its receive buffer if that has it.
func (s *script) work(g segment, at uint64) uint64 {
	if offset := g.offset(at) - s.DstStart; s.Dst != 0 && offset < s.DstLen {
		return s.Dst + offset
	}
	return g.scratch + at
}

// result returns where this rank has the final bytes of its own slice.
func (s *script) result(g segment, at uint64) uint64 {
	if !s.reduces && g.island == s.home && (s.blocks || s.alone()) {
		return s.source(g, at)
	}
	return s.work(g, at)
}
