package amdgpu

const (
	lineSize   = 64
	cacheLines = 251 // a prime, so that buffers with like addresses do not evict each other
)

type line struct {
	address uint64
	bytes   [lineSize]byte
	dirty   uint64 // a bit for each byte
}

// cache is direct-mapped.
type cache struct {
	places [cacheLines]*line
	lines  []*line
}

// find returns nil after a miss.
//
//go:norace
func (c *cache) find(address uint64) *line {
	if l := c.places[address/lineSize%cacheLines]; l != nil && l.address == address&^(lineSize-1) {
		return l
	}
	return nil
}

// victim returns the line that must make room for an address.
//
//go:norace
func (c *cache) victim(address uint64) *line {
	place := &c.places[address/lineSize%cacheLines]
	if *place == nil {
		*place = new(line)
		c.lines = append(c.lines, *place)
	}
	return *place
}

//go:norace
func (l *line) fill(address uint64, bytes *[lineSize]byte) *line {
	l.address, l.bytes = address&^(lineSize-1), *bytes
	return l
}

// bytesOf returns a bit for each byte of a line that an access has.
func bytesOf(address uint64, size int) uint64 { return (1<<size - 1) << (address % lineSize) }

// merge copies the bytes that have a bit. It writes whole words where it can, as a CPU may be reading them.
//
//go:norace
func merge(to, from *[lineSize]byte, which uint64) {
	for at := 0; which != 0; at, which = at+8, which>>8 {
		if which&0xff == 0xff {
			*(*[8]byte)(to[at:]) = [8]byte(from[at:])
			continue
		}
		for i := range 8 {
			if which>>i&1 != 0 {
				to[at+i] = from[at+i]
			}
		}
	}
}

// l2 writes back only when it must.
type l2 struct {
	cache
	machine *Machine
}

//go:norace
func (c *l2) line(address uint64) *line {
	if l := c.find(address); l != nil {
		return l
	}
	l := c.victim(address)
	c.writeBack(l, l.dirty)
	return l.fill(address, c.machine.lineAt(address))
}

// current returns what memory has, under what this cache has yet to write there.
//
//go:norace
func (c *l2) current(address uint64) [lineSize]byte {
	bytes := *c.machine.lineAt(address)
	if l := c.find(address); l != nil {
		merge(&bytes, &l.bytes, l.dirty)
	}
	return bytes
}

//go:norace
func (c *l2) writeBack(l *line, which uint64) {
	if which &= l.dirty; which != 0 {
		merge(c.machine.lineAt(l.address), &l.bytes, which)
		l.dirty &^= which
		c.machine.tellHost(l.address)
	}
}

//go:norace
func (c *l2) writeBackAll() {
	first := c.machine.random.IntN(cacheLines)
	for i := range c.lines {
		if l := c.lines[(first+i)%len(c.lines)]; l.dirty != 0 {
			c.writeBack(l, l.dirty)
		}
	}
}
