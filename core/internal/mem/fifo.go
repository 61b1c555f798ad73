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

func (r FIFO) word(n uint64, field int) *atomic.Uint64 {
	return r.Word(int(n%uint64(r.Slots))*wire.SlotHeaderSize + field)
}

// Slot returns all the room that chunk n has.
func (r FIFO) Slot(n uint64) []byte {
	start := r.DataOffset() + int(n%uint64(r.Slots))*int(r.SlotSize)
	return r.Bytes[start : start+int(r.SlotSize)]
}

// HasRoom reports whether chunk n may be written.
func (r FIFO) HasRoom(n uint64) bool { return r.word(n, wire.SlotFreed).Load()+uint64(r.Slots) > n }

// Publish hands chunk n to the consumer.
func (r FIFO) Publish(n uint64, length int, tag uint64) {
	r.word(n, wire.SlotLength).Store(uint64(length))
	r.word(n, wire.SlotTag).Store(tag)
	r.word(n, wire.SlotFilled).Store(n + 1)
}

// Filled reports whether chunk n has been published.
func (r FIFO) Filled(n uint64) bool { return r.word(n, wire.SlotFilled).Load() > n }

// Tag returns the tag of the published chunk n.
func (r FIFO) Tag(n uint64) uint64 { return r.word(n, wire.SlotTag).Load() }

// Chunk returns the bytes of the published chunk n.
func (r FIFO) Chunk(n uint64) []byte {
	return r.Slot(n)[:min(r.word(n, wire.SlotLength).Load(), uint64(r.SlotSize))]
}

// Away returns the word that says how far from its slot chunk n lies. It counts only in a transfer that is work.Direct.
func (r FIFO) Away(n uint64) *atomic.Uint64 { return r.word(n, wire.SlotAway) }

// Offer has a GPU put its next chunks so far from their slots.
func (r FIFO) Offer(away uint64) { r.word(0, wire.SlotOffered).Store(away) }

// Free gives the slot of chunk n back to the producer.
func (r FIFO) Free(n uint64) { r.word(n, wire.SlotFreed).Store(n + 1) }

// Freed reports whether the consumer is done with chunk n.
func (r FIFO) Freed(n uint64) bool { return r.word(n, wire.SlotFreed).Load() > n }

// Reached returns how many chunks have been published, and consumed, given counts that were true earlier.
func (r FIFO) Reached(counts [2]uint64) [2]uint64 {
	for i, field := range [2]int{wire.SlotFilled, wire.SlotFreed} {
		for range r.Slots {
			next := r.word(counts[i], field).Load()
			if next <= counts[i] {
				break
			}
			counts[i] = next
		}
	}
	return counts
}

func (r FIFO) cut(producer bool) *atomic.Uint64 {
	if producer {
		return r.word(0, wire.SlotProducerCut)
	}
	return r.word(0, wire.SlotConsumerCut)
}

// Cut tells this process's producer, or its consumer, that the other side is gone.
func (r FIFO) Cut(producer bool) { r.cut(producer).Store(1) }

// IsCut reports whether Cut was called.
func (r FIFO) IsCut(producer bool) bool { return r.cut(producer).Load() != 0 }

// Saved returns the count of bytes that packing has saved the producer, or the consumer.
func (r FIFO) Saved(producer bool) *atomic.Uint64 {
	if producer {
		return r.word(0, wire.SlotProducerSaved)
	}
	return r.word(0, wire.SlotConsumerSaved)
}

// Unconsumed yields the number of each chunk that has been published and not consumed.
func (r FIFO) Unconsumed(yield func(n uint64) bool) {
	for slot := range uint64(r.Slots) {
		if filled := r.word(slot, wire.SlotFilled).Load(); filled > r.word(slot, wire.SlotFreed).Load() && !yield(filled-1) {
			return
		}
	}
}

// FreeForGood counts every chunk as consumed, even those that are yet to be written.
func (r FIFO) FreeForGood() {
	for slot := range uint64(r.Slots) {
		r.word(slot, wire.SlotFreed).Store(math.MaxInt64)
	}
}
