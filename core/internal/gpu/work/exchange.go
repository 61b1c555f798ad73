package work

import "github.com/hetlink/hetlink/core/internal/wire"

// MaxTransfers keeps an Exchange within the 2 KiB of arguments that every GPU takes.
const MaxTransfers = 32

// Exchange is sends and receives that progress together, each on the FIFO of
// its own pair of ranks. It is struct exchange in the kernel.
type Exchange struct {
	Serial                 uint64 // as in a Ring
	Signature              wire.Signature
	Count, Slots, SlotSize uint32
	Sized                  uint32 // each transfer adds its size to the signature
	FromPrev, _            Way    // a sized transfer on this way watches the In FIFO too
	Reduction                     // but each transfer has its own Op
	Transfers              [MaxTransfers]Transfer
}

// How a transfer's FIFO reaches its peer.
const (
	Proxied = iota // a send ends only once its last chunk has left
	Shared
	OnGPU
	Vias // their number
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
	Finishes       bool    // as a step with Finish
	Follows        bool    // it receives each chunk into bytes that the transfer before it must first send
}

// Chunks returns how many the transfer has.
func (l *Transfer) Chunks() uint64 { return max((l.Bytes()+uint64(l.Piece)-1)/uint64(l.Piece), 1) }

// Bytes returns how many the transfer moves.
func (l *Transfer) Bytes() uint64 {
	if l.Src|l.Dst == 0 {
		return 0
	}
	return l.Size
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
