package mem

import (
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/core/internal/wire"
)

// A peer can write anything to a shared ring's headers.
func FuzzRingHeaders(f *testing.F) {
	f.Add([]byte{1, 0, 0, 0, 0, 0, 0, 0, 255, 255, 255, 255, 255, 255, 255, 255}, uint64(0))
	f.Add([]byte{1, 0, 0, 0, 0, 0, 0, 0, 1, 16}, uint64(1<<64-4))
	geometry := wire.Geometry{Slots: 4, SlotSize: 4096}
	f.Fuzz(func(t *testing.T, headers []byte, n uint64) {
		r := FIFO{Over(make([]byte, geometry.FIFOSize())), geometry}
		copy(r.Bytes[:r.DataOffset()], headers)
		chunk, slot := r.Chunk(n), r.Bytes[r.DataOffset()+int(n%4)*4096:]
		require.True(t, unsafe.SliceData(chunk) == unsafe.SliceData(slot) && len(chunk) <= 4096, "%d bytes", len(chunk))
	})
}
