package mem

import (
	"math"
	"sync/atomic"

	"github.com/hetlink/hetlink/core/internal/wire"
)

// FIFO passes numbered chunks through its slots from one
// producer to one consumer, each of which is a GPU, a host rank or a proxy.
// Chunk n uses slot n modulo the number of slots.
type FIFO struct {
	*Segment
	wire.Geometry
}

func (f FIFO) word(n uint64, field int) *atomic.Uint64 {
	return f.Word(int(n%uint64(f.Slots))*wire.SlotHeaderSize + field)
}

// Slot returns all the room that chunk n has.
func (f FIFO) Slot(n uint64) []byte {
	start := f.DataOffset() + int(n%uint64(f.Slots))*int(f.SlotSize)
	return f.Bytes[start : start+int(f.SlotSize)]
}

// HasRoom reports whether chunk n may be written.
func (f FIFO) HasRoom(n uint64) bool { return f.word(n, wire.SlotFreed).Load()+uint64(f.Slots) > n }

// Publish hands chunk n to the consumer.
func (f FIFO) Publish(n uint64, length int, tag uint64) {
	f.word(n, wire.SlotLength).Store(uint64(length))
	f.word(n, wire.SlotTag).Store(tag)
	f.word(n, wire.SlotFilled).Store(n + 1)
}

// Filled reports whether chunk n has been published.
func (f FIFO) Filled(n uint64) bool { return f.word(n, wire.SlotFilled).Load() > n }

// Tag returns the tag of the published chunk n.
func (f FIFO) Tag(n uint64) uint64 { return f.word(n, wire.SlotTag).Load() }

// Chunk returns the bytes of the published chunk n.
func (f FIFO) Chunk(n uint64) []byte {
	return f.Slot(n)[:min(f.word(n, wire.SlotLength).Load(), uint64(f.SlotSize))]
}

// Away returns the word that says how far from its slot chunk n lies. It counts only in a transfer that is work.Direct.
func (f FIFO) Away(n uint64) *atomic.Uint64 { return f.word(n, wire.SlotAway) }

// Offer has a GPU put its next chunks so far from their slots.
func (f FIFO) Offer(away uint64) { f.word(0, wire.SlotOffered).Store(away) }

// Free gives the slot of chunk n back to the producer.
func (f FIFO) Free(n uint64) { f.word(n, wire.SlotFreed).Store(n + 1) }

// Freed reports whether the consumer is done with chunk n.
func (f FIFO) Freed(n uint64) bool { return f.word(n, wire.SlotFreed).Load() > n }

// Reached returns how many chunks have been published, and consumed, given counts that were true earlier.
func (f FIFO) Reached(counts [2]uint64) [2]uint64 {
	for i, field := range [2]int{wire.SlotFilled, wire.SlotFreed} {
		for range f.Slots {
			next := f.word(counts[i], field).Load()
			if next <= counts[i] {
				break
			}
			counts[i] = next
		}
	}
	return counts
}

func (f FIFO) cut(producer bool) *atomic.Uint64 {
	if producer {
		return f.word(0, wire.SlotProducerCut)
	}
	return f.word(0, wire.SlotConsumerCut)
}

// Cut tells this process's producer, or its consumer, that the other side is gone.
func (f FIFO) Cut(producer bool) { f.cut(producer).Store(1) }

// IsCut reports whether Cut was called.
func (f FIFO) IsCut(producer bool) bool { return f.cut(producer).Load() != 0 }

// Saved returns the count of bytes that packing has saved the producer, or the consumer.
func (f FIFO) Saved(producer bool) *atomic.Uint64 {
	if producer {
		return f.word(0, wire.SlotProducerSaved)
	}
	return f.word(0, wire.SlotConsumerSaved)
}

// Unconsumed yields the number of each chunk that has been published and not consumed.
func (f FIFO) Unconsumed(yield func(n uint64) bool) {
	for slot := range uint64(f.Slots) {
		if filled := f.word(slot, wire.SlotFilled).Load(); filled > f.word(slot, wire.SlotFreed).Load() && !yield(filled-1) {
			return
		}
	}
}

// FreeForGood counts every chunk as consumed, even those that are yet to be written.
func (f FIFO) FreeForGood() {
	for slot := range uint64(f.Slots) {
		f.word(slot, wire.SlotFreed).Store(math.MaxInt64)
	}
}
