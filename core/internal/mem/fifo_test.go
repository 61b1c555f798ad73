package mem

import (
	"encoding/binary"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/core/internal/wire"
)

// A peer can write anything to a shared FIFO's headers.
func FuzzSlotHeaders(f *testing.F) {
	withLength := func(length uint64) []byte {
		return binary.LittleEndian.AppendUint64(make([]byte, wire.SlotLength), length)
	}
	f.Add(withLength(1<<64-1), uint64(0))
	f.Add(withLength(4097), uint64(1<<64-4))
	geometry := wire.Geometry{Slots: 4, SlotSize: 4096}
	f.Fuzz(func(t *testing.T, headers []byte, n uint64) {
		fifo := FIFO{Over(make([]byte, geometry.FIFOSize())), geometry}
		copy(fifo.Bytes[:fifo.DataOffset()], headers)
		chunk, slot := fifo.Chunk(n), fifo.Bytes[fifo.DataOffset()+int(n%4)*4096:]
		require.True(t, unsafe.SliceData(chunk) == unsafe.SliceData(slot) && len(chunk) <= 4096, "%d bytes", len(chunk))
	})
}
