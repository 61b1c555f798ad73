package wire

// Offsets of the 8-byte words in a slot's header. The producer's and the
// consumer's are in different cache lines.
const (
	SlotFilled     = 0 // 1 + the number of the last chunk written
	SlotTag        = 8 // next to it, so that a GPU gets both in one read
	SlotLength     = 16
	SlotAway       = 40 // how far from the slot the chunk lies, if that is in the GPU's memory
	SlotFreed      = 64 // 1 + the number of the last chunk consumed
	SlotHeaderSize = 128

	// In the first slot's header, where each side's process notes that the other is gone.
	SlotProducerCut = 24
	SlotConsumerCut = 72
	// And where each side counts the bytes that packing has saved it.
	SlotProducerSaved = 32
	SlotConsumerSaved = 80
	// And the SlotAway that the consumer wants for the next chunks.
	SlotOffered = 88
)

// PageSize divides the size of a slot.
const PageSize = 4096

// RoundUp returns the least multiple of a unit that holds a size.
func RoundUp[T int | uint64](size, unit T) T { return (size + unit - 1) / unit * unit }

// Geometry is the shape of a FIFO.
type Geometry struct {
	Slots    uint32
	SlotSize uint32
}

func (g Geometry) valid() bool {
	return g.Slots >= 2 && g.Slots <= Window && g.SlotSize > 0 && g.SlotSize%PageSize == 0 &&
		uint64(g.Slots)*uint64(g.SlotSize) <= 64<<20
}

// Sizes say how a communicator's ranks cut their calls. The root chooses them, and every rank gets them as it joins.
type Sizes struct {
	Geometry        // of the FIFOs between neighbours in the ring, from which the others derive
	MinChunk uint32 // bytes, unless the message is shorter
	Small    uint32 // the longest tail of a call among islands
	Stride   uint32 // what a rank keeps of one stage of a pipeline among islands
	Network
}

// Hop is what a message takes from one rank to another.
type Hop struct {
	Latency uint32 // ns
	Rate    uint32 // MB/s
}

// Network is what the cost model knows of a communicator's.
type Network struct {
	Near, Far               Hop    // inside a host, and between hosts on one NIC
	LibraryNear, LibraryFar Hop    // likewise for the islands' libraries
	NICs                    uint32 // in a host
	Launch                  uint32 // ns
}

func (n Network) valid() bool {
	return min(n.Near.Rate, n.Far.Rate, n.LibraryNear.Rate, n.LibraryFar.Rate, n.NICs) > 0 &&
		max(n.Near.Latency, n.Far.Latency, n.LibraryNear.Latency, n.LibraryFar.Latency, n.Launch) <= 1e9
}

func (s Sizes) valid() bool {
	return s.Geometry.valid() && s.MinChunk > 0 && s.MinChunk <= 1<<20 && s.MinChunk%ChunkAlign == 0 && s.Network.valid() &&
		s.Small >= 2*PageSize && s.Small <= 1<<20 && s.Stride >= s.Small && s.Stride <= 64<<20
}

// DataOffset returns where the first slot starts, after the headers.
func (g Geometry) DataOffset() int {
	return RoundUp(int(g.Slots)*SlotHeaderSize, PageSize)
}

// FIFOSize returns the size of a FIFO's segment.
func (g Geometry) FIFOSize() int { return g.DataOffset() + int(g.Slots)*int(g.SlotSize) }
