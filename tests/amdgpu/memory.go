package amdgpu

// The model follows the sections "Memory Model" of LLVM's guide, and takes the worst case wherever they leave a choice:
//
//   - A wave's accesses are performed in any order, unless they overlap. Only a wait tells it that they have been.
//   - A load that may hit a cache does, however old the line. An invalidation fetches the same lines again at
//     once, as other waves could, so it is of no use before the flag has been seen.
//   - The L2 keeps what is stored there until a write-back, an eviction or the end of the launch.
//   - gfx942 and gfx950 have one L2 in some launches and several in others. No probe keeps those coherent.
//
// Three rules are harsher than the hardware that the guide describes. They hold a kernel to what LLVM promises to one thread:
//
//   - Each wave has the caches nearest to it for itself, so a barrier does not carry its fence to the others.
//   - Where the L2 has a write-back, a store that goes past the L2 arrives late and in any order, unless one follows it.
//   - A coherent load may return what the word held at the wave's last invalidation, though not for ever.

// busDelay is how long such a store takes: long beside most accesses, and now and then beside the end of a launch.
func (w *wave) busDelay() int {
	if w.random.IntN(4) == 0 {
		return w.random.IntN(8192)
	}
	return w.random.IntN(256)
}

// pastL2 reports whether an access to an address needs more than this wave's L2.
//
//go:norace
func (w *wave) pastL2(r reach, address uint64) bool {
	return w.includesL2(r) || (!w.target.cachesHost && w.placeOf(address) == Host)
}

// fetch returns a line from the first cache that a load does not go past.
//
//go:norace
func (w *wave) fetch(past reach, address uint64) *[lineSize]byte {
	for level := range w.near {
		if c, this := &w.near[level], unit<<level; past&this == 0 && (this != array || w.target.generation >= 10) {
			l := c.find(address)
			if l == nil {
				l = c.victim(address).fill(address, w.fetch(past|this, address))
			}
			return &l.bytes
		}
	}
	if w.pastL2(past, address) {
		w.fetched = w.l2.current(address)
		return &w.fetched
	}
	return &w.l2.line(address).bytes
}

// inLine returns how many bytes of an access are in its first line.
func inLine(address uint64, size int) int { return min(size, lineSize-int(address%lineSize)) }

//go:norace
func (w *wave) load(past reach, address uint64, into []byte) {
	size := inLine(address, len(into))
	if size < len(into) {
		w.load(past, address+uint64(size), into[size:])
	}
	bytes := w.fetch(past, address)
	if past&device != 0 {
		l := w.seen.find(address)
		if l == nil {
			l = w.seen.victim(address).fill(address, bytes)
		} else if w.random.Uint32()%2 == 0 {
			merge(&l.bytes, bytes, bytesOf(address, size))
		}
		bytes = &l.bytes
	}
	for i := range size {
		into[i] = bytes[int(address%lineSize)+i]
	}
}

// write puts bytes into the L2, and into the wave's own copies of their line.
//
//go:norace
func (w *wave) write(address uint64, bytes []byte) (*line, uint64) {
	l, which := w.l2.line(address), bytesOf(address, len(bytes))
	for i, b := range bytes {
		l.bytes[int(address%lineSize)+i] = b
	}
	l.dirty |= which
	for _, c := range [...]*cache{&w.near[0], &w.near[1], &w.seen} {
		if own := c.find(address); own != nil {
			merge(&own.bytes, &l.bytes, which)
		}
	}
	return l, which
}

//go:norace
func (w *wave) store(past reach, address uint64, bytes []byte) {
	size := inLine(address, len(bytes))
	if size < len(bytes) {
		w.store(past, address+uint64(size), bytes[size:])
	}
	switch l, which := w.write(address, bytes[:size]); {
	case !w.pastL2(past, address):
	case !w.target.writesBack:
		w.l2.writeBack(l, which)
	default:
		w.agenda.at(w.agenda.now+w.busDelay(), func() {
			if l := w.l2.find(address); l != nil {
				w.l2.writeBack(l, which)
			}
		})
	}
}

// update is an atomic operation in the first cache that it does not go past.
func (w *wave) update(past reach, address uint64, old []byte, change func(old []byte) []byte) {
	copy(old, w.fetch(past, address)[address%lineSize:])
	if l, which := w.write(address, change(old)); w.pastL2(past, address) {
		w.l2.writeBack(l, which)
	}
}

//go:norace
func (w *wave) includesL2(caches reach) bool {
	return caches&system != 0 || (caches&device != 0 && len(w.l2s) > 1)
}

func (w *wave) writeBack(caches reach) {
	if w.includesL2(caches) {
		w.l2.writeBackAll()
	}
}

//go:norace
func (w *wave) invalidate(caches reach) {
	if caches&^unit != 0 {
		w.Invalidations++
	}
	if w.includesL2(caches) {
		for _, l := range w.l2.lines {
			l.bytes = w.l2.current(l.address)
		}
	}
	for level := len(w.near) - 1; level >= 0; level-- {
		if this := unit << level; caches&this != 0 {
			for _, l := range w.near[level].lines {
				l.bytes = *w.fetch(unit|this, l.address)
			}
		}
	}
	for _, l := range w.seen.lines {
		if caches&system != 0 || (caches&device != 0 && w.placeOf(l.address) == Device) {
			l.bytes = *w.fetch(systemWide, l.address)
		}
	}
}
