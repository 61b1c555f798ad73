package sched

import (
	"iter"

	"github.com/hetlink/hetlink/core/internal/wire"
)

// segment is the part of a stage that one island finalises or starts with. Positions in it count from 0.
type segment struct {
	stage
	island int
	grain  uint64 // slices are multiples of it
	// If the buffer has blocks, the segment is the stage's range of these ranks' blocks, one after another.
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

func (h *hierarchical) segment(st stage, island int) segment {
	g := segment{stage: st, island: island, grain: vector}
	switch {
	case h.blocks():
		g.owners, g.block, g.width = h.islands[island], h.length, st.size
		if g.size *= uint64(len(g.owners)); st.size%vector != 0 {
			g.grain = max(uint64(h.Element.Bits/8), 1)
		}
		// Only this rank's slices are kept, each where the largest would fit.
		for _, earlier := range h.islands[:island] {
			g.scratch += wire.RoundUp(st.size*uint64(len(earlier))/uint64(len(h.Mates()))+vector, vector)
		}
		from, _ := g.slice(h.index, len(h.Mates()))
		g.scratch -= from
	case !h.rooted():
		from := cut(st.size, vector, island, len(h.islands))
		g.at, g.size = st.at+from, cut(st.size, vector, island+1, len(h.islands))-from
	case island != h.hub:
		g.size = 0
	}
	return g
}

// slice returns the positions that the ith of an island's n ranks owns.
func (g segment) slice(i, n int) (from, to uint64) {
	return cut(g.size, g.grain, i, n), cut(g.size, g.grain, i+1, n)
}

// isEven reports whether the segment is one run, in n equal slices.
func (g segment) isEven(n int) bool {
	return g.size > 0 && g.size%(g.grain*uint64(n)) == 0 && g.runAt(0, g.size) == g.size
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
func (h *hierarchical) source(g segment, at uint64) uint64 { return h.Src + g.offset(at) - h.SrcStart }

// kept returns where this rank keeps a position: in its receive buffer if that has it.
func (h *hierarchical) kept(g segment, at uint64) uint64 {
	if offset := g.offset(at) - h.DstStart; h.Dst != 0 && offset < h.DstLen {
		return h.Dst + offset
	}
	return g.scratch + at
}

// result returns where this rank has the final bytes of its own slice.
func (h *hierarchical) result(g segment, at uint64) uint64 {
	if !h.reduces() && g.island == h.home && (h.blocks() || h.alone()) {
		return h.source(g, at)
	}
	return h.kept(g, at)
}
