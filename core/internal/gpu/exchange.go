package gpu

import "github.com/hetlink/hetlink/core/internal/wire"

// MaxLegs keeps an Exchange within the 2 KiB of arguments that every GPU takes.
const MaxLegs = 32

// Exchange is sends and receives that progress together, each on the ring of
// its own pair of ranks. It is struct exchange in the kernel.
type Exchange struct {
	Serial                 uint64 // as in a Plan
	Signature              wire.Signature
	Count, Slots, SlotSize uint32
	Sized                  uint32 // each leg adds its size to the signature
	FromPrev, _            Way    // a sized leg on this way watches the In ring too
	Reduction                     // but each leg has its own Op
	Legs                   [MaxLegs]Leg
}

// How a leg's ring reaches its peer.
const (
	Relayed = iota // a send ends only once its last chunk has left
	Shared
	OnGPU
	Routes // their number
)

// Leg is a send, which has no Dst; a receive, which reduces what comes with its
// Src if it has one; or a copy, which is a send to a Dst and has no ring. With
// neither buffer it is a notice: one empty chunk, whatever its Size.
type Leg struct {
	Src, Dst, Size uint64
	Ring, Data     uint64 // the addresses of its headers and of its slots
	Piece          uint32 // bytes in each chunk but the last
	First          uint32 // chunks that earlier legs have on the ring
	Way            Way
	Route          uint8
	Op             wire.Op // Sum leaves a Src alone if nothing comes
	Finishes       bool    // as a step with Finish
	Follows        bool    // it receives each chunk into bytes that the leg before it must first send
}

// Chunks returns how many the leg has.
func (l *Leg) Chunks() uint64 { return max((l.Bytes()+uint64(l.Piece)-1)/uint64(l.Piece), 1) }

// Bytes returns how many the leg moves.
func (l *Leg) Bytes() uint64 {
	if l.Src|l.Dst == 0 {
		return 0
	}
	return l.Size
}

// Way numbers the rings between a rank and its peers.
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

// Sends reports whether this rank writes the ring.
func (w Way) Sends() bool { return w%2 == 0 }
