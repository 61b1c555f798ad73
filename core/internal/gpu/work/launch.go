// Package work owns the arguments of one launch, which mirror the kernel's structs. It is plain data, and calls only wire.
package work

import "github.com/hetlink/hetlink/core/internal/wire"

// MaxTransfers keeps a Launch within the 2 KiB of arguments that every GPU takes.
const MaxTransfers = 32

// Launch is what the kernel does at once: sends and receives that progress together, each on its own FIFO. Or, with
// a Ring, a rank's whole part in a ring algorithm, between the FIFOs of its first two transfers. It is struct launch in the kernel.
type Launch struct {
	Serial                 uint64         // goes to the status at the end, unless it is 0
	Signature              wire.Signature // 0 in a Ring that only orders streams
	SizesAt                uint64         // the address of a uint64 for each transfer; see Variable
	Count, Slots, SlotSize uint32
	Sized                  uint32 // each transfer adds its size to the signature
	Reduction                     // but without a Ring each transfer has its own Op
	Ring                   Ring
	Transfers              [MaxTransfers]Transfer
}

// A Ring's transfers. They hold its buffers too.
const (
	ToNext = iota
	FromPrev
)

// How a transfer's FIFO reaches its peer.
const (
	Proxied = iota // a send ends only once its last chunk has left
	Shared
	OnGPU
	Vias // their number
)

// The flags of a transfer.
const (
	Finishes = 1 << iota // as a step of a Ring with Finish
	Follows              // it receives each chunk into bytes that the transfer before it must first send
	// Variable makes Size only a limit. A send reads its size from its word at SizesAt when it runs, and ends with a
	// short chunk. A receive goes by the lengths in the slots, and leaves its size there. It must be the last on its way.
	Variable
)

// Transfer is a send, which has no Dst; a receive, which reduces what comes with its
// Src if it has one; or a copy, which is a send to a Dst and has no FIFO. With
// neither buffer it is a notice: one empty chunk, whatever its Size.
type Transfer struct {
	Src, Dst, Size uint64
	FIFO, Data     uint64 // the addresses of its headers and of its slots
	Piece          uint32 // bytes in each chunk but the last
	First          uint32 // chunks that earlier transfers have on the FIFO
	Way            Way
	Via            uint8
	Op             wire.Op // Sum leaves a Src alone if nothing comes
	Flags, _       uint8
}

// Chunks returns how many a transfer of fixed size has.
func (t *Transfer) Chunks() uint64 { return max((t.Bytes()+uint64(t.Piece)-1)/uint64(t.Piece), 1) }

// Bytes returns how many the transfer moves at most.
func (t *Transfer) Bytes() uint64 {
	if t.Src|t.Dst == 0 {
		return 0
	}
	return t.Size
}

// Way numbers the FIFOs between a rank and its peers.
type Way uint32

// WayOf returns the way to or from a peer.
func WayOf(peer int, sending bool) Way {
	if sending {
		return Way(2 * peer)
	}
	return Way(2*peer + 1)
}

// Peer returns the rank at the other end.
func (w Way) Peer() int { return int(w / 2) }

// Sends reports whether this rank writes the FIFO.
func (w Way) Sends() bool { return w%2 == 0 }

// Fork lets an exchange run beside what the caller puts on the stream next. It
// starts after what is there, which must end in another launch of the queue's, and
// the next launch without a fork waits for it.
type Fork uint8

// The forks.
const (
	NoFork Fork = iota
	// ForkForSpeed is none in a graph, whose branches each rank's driver may run in an order of its own.
	ForkForSpeed
	ForkForProgress
)
