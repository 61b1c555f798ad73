package mpi

import (
	"github.com/hetlink/hetlink/core"
)

// side is what a call sends from, or receives into, on this rank. It has no blocks if its arguments mean nothing here.
type side struct {
	buffer        role
	address       uintptr
	blocks        []block
	shape         shape
	peers         int // how long its arrays are
	device        core.Device
	reads, writes bool
}

// block is so many elements at an offset from the buffer.
type block struct {
	offset, count int64
	*datatype
}

func (b block) bytes() int64 { return b.count * b.size }

func (s *side) emptied() side { return side{blocks: s.blocks[:0]} }

func (s *side) bytes() (total int64) {
	for _, b := range s.blocks {
		total += b.bytes()
	}
	return total
}

// layOut reads the call's sides. It leaves both empty, and reports false, if an argument is so wrong that the library will say so.
func (c *call) layOut() bool {
	if c.readSides() && c.err == nil {
		return true
	}
	c.sent, c.received = c.sent.emptied(), c.received.emptied()
	return false
}

func (c *call) readSides() bool {
	sends := c.has(sendBuffer) && (!c.has(destination) || c.int(destination) != lib.procNull)
	receives := c.has(receiveBuffer) && (!c.has(source) || c.int(source) != lib.procNull)
	in, out := 1, 1
	if c.has(comm) && c.handle(comm) == lib.nullComm {
		return false
	}
	if c.carry != nil || c.has(root) || c.sends != one || c.receives != one {
		if c.communicator() == nil {
			return false
		}
		in, out = c.comm.peers, c.comm.peers
	}
	switch {
	case c.neighbours:
		in, out = c.degrees()
	case c.scattersSum:
		in, out = c.comm.size, c.comm.size
	case c.has(root):
		named := c.int(root)
		isRoot, takesPart := named == c.comm.rank, true
		if c.comm.isInter {
			isRoot, takesPart = named == lib.root, named >= 0
		}
		if named >= c.comm.peers || (named < 0 && !c.comm.isInter) {
			return false
		}
		if sends, receives = takesPart, isRoot; c.fromRoot {
			sends, receives = isRoot, takesPart && (!isRoot || c.at[sendBuffer] != c.at[receiveBuffer])
		}
	}
	inPlace, receivedShape := sends && c.word(sendBuffer) == lib.inPlace, c.receives
	if inPlace && c.scattersSum {
		receivedShape = c.sends
	}
	c.sent.reads, c.received.writes, c.received.reads = true, true, inPlace || c.keeps
	return (!sends || c.read(&c.sent, 0, c.sends, out)) && (!receives || c.read(&c.received, receiving, receivedShape, in))
}

// degrees returns how many neighbours a rank receives from and sends to.
func (c *call) degrees() (in, out int) {
	switch handle := c.comm.handle; int(int32(c.answer("PMPI_Topo_test", handle))) {
	case undefined:
	case lib.cartesian:
		in = 2 * int(c.answer("PMPI_Cartdim_get", handle))
	case lib.graph:
		in = int(c.answer("PMPI_Graph_neighbors_count", handle, uintptr(c.comm.rank)))
	default:
		c.ask("PMPI_Dist_graph_neighbors_count", handle, c.out(0), c.out(1), c.out(2))
		return int(c.answers[0]), int(c.answers[1])
	}
	return in, in
}

// read fills in a side, whose roles are those of the sent side plus so much.
func (c *call) read(s *side, plus role, how shape, peers int) bool {
	if s.buffer, s.address = sendBuffer+plus, c.word(sendBuffer+plus); s.address == lib.inPlace {
		return true
	}
	blocks := peers
	if how == one || how == own {
		blocks = 1
	}
	if s.shape, s.peers = how, peers; how > each && peers > 0 && c.lacksArray(plus, how) {
		return false
	}
	var b block
	located := false
	for i := range blocks {
		if i > 0 {
			b.offset += b.count * b.extent
		}
		switch how {
		case one, each:
			b.count = c.count(sendCount + plus)
		case own:
			b.count = nth(c.word(sendCount+plus), c.countSize(), c.comm.rank)
		default:
			b.count = nth(c.word(sendCount+plus), c.countSize(), i)
		}
		if i == 0 || how == typed {
			b.datatype = c.typeOf(plus, how, i, b.count)
		}
		if b.count < 0 || b.datatype == nil {
			return false
		}
		switch how {
		case listed:
			b.offset = nth(c.word(sendOffsets+plus), c.countSize(), i) * b.extent
		case typed:
			b.offset = nth(c.word(sendOffsets+plus), c.typedOffsetSize(), i)
		}
		if s.blocks = append(s.blocks, b); b.bytes() > 0 && !located {
			first := s.address + uintptr(b.offset+b.first)
			if s.device = c.deviceOf(first); !isGPU(s.device) && b.reach > b.size { // it may join unrelated addresses
				s.device = c.deviceOf(first + uintptr(b.reach-1))
			}
			located = how != typed || isGPU(s.device) // blocks with types of their own may lie anywhere
		}
	}
	return true
}

func (c *call) lacksArray(plus role, how shape) bool {
	return c.word(sendCount+plus) == 0 || (c.has(sendOffsets+plus) && c.word(sendOffsets+plus) == 0) || (how == typed && c.word(sendType+plus) == 0)
}

func (c *call) countSize() uintptr {
	if c.wide {
		return 8
	}
	return 4
}

func (c *call) typedOffsetSize() uintptr {
	if c.neighbours {
		return 8
	}
	return c.countSize()
}

// typeOf returns that of a side's ith block. A block without elements may have any handle there.
func (c *call) typeOf(plus role, how shape, i int, count int64) *datatype {
	switch {
	case !c.has(sendType+plus) || (count == 0 && (how == typed || how <= each) && !c.has(operation)):
		return c.datatype(lib.byteType)
	case how == typed:
		return c.datatype(handles(c.word(sendType + plus)).at(i))
	case c.handle(sendType+plus) == lib.nullType && how == listed:
		return c.datatype(lib.byteType) // MPICH allows that where all counts are 0
	}
	return c.datatype(c.handle(sendType + plus))
}
