package conformance

import (
	"bytes"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/mem"
	"github.com/hetlink/hetlink/tests/reference"
)

func identifies(b *bench) {
	seen := map[[16]byte]bool{{}: true}
	for _, g := range b.GPUs {
		require.False(b, seen[g.Info().UUID], "a GPU has no UUID of its own")
		seen[g.Info().UUID] = true
		address, free, err := g.Alloc(room)
		require.NoError(b, err)
		require.Equal(b, g, must(b.Find(address+room-1))(b))
		free()
		require.Nil(b, must(b.Find(address))(b))
	}
	require.Nil(b, must(b.Find(gpu.AddressOf(b.stage.Bytes)))(b))
	require.Nil(b, must(b.Find(0x1000))(b))
}

// PyTorch asks for the thread's last error after each launch, and would take ours for its own.
func leavesNoLastError(b *bench) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	for range 2 {
		_, err := b.Device.(gpu.GPU).Allocation(0x1000)
		require.Error(b, err)
		require.NoError(b, b.LastError())
	}
}

func tellsAllocationsApart(b *bench) {
	g, ids, addresses := b.Device.(gpu.GPU), map[uint64]bool{}, map[uint64]bool{}
	for i := range uint64(10) {
		size := (3 + i%2) * room // CUDA has a kind of memory for each
		address, free, err := g.Alloc(size)
		require.NoError(b, err)
		a := must(g.Allocation(address + room + 1))(b)
		require.Equal(b, gpu.Allocation{ID: a.ID, Base: address, Size: size}, a)
		h, done, err := g.Export(a)
		require.NoError(b, err)
		require.Equal(b, a.Size, h.Size)
		done()
		free()
		ids[a.ID], addresses[address] = true, true
	}
	require.Len(b, ids, 10)
	require.True(b, len(addresses) < 10 || b.Unfamiliar, "no address came back, so this shows nothing")
}

// Both queries are made for every call that has no stream.
func asksWithoutGarbage(b *bench) {
	g := b.Device.(gpu.GPU)
	require.Zero(b, testing.AllocsPerRun(2000, func() {
		if _, err := g.Allocation(b.src); err != nil {
			require.NoError(b, err)
		}
	}))
	require.Zero(b, testing.AllocsPerRun(2000, func() { b.queue.Idle() }))
}

func seesHostMemory(b *bench) {
	own, address, free, err := b.Device.(gpu.GPU).AllocHost(room)
	require.NoError(b, err)
	defer free()
	shared := must(gpu.Pin(b.Device, must(mem.NewShared(room))(b)))(b)
	defer shared.Close()
	for _, size := range []int{1, 4097, room - 3} {
		data := reference.Noise(size, 0)
		copy(own[1:], data)
		b.copy(b.src+2, address+1, size)
		b.copy(b.dst, b.src+2, size)
		b.copy(shared.Address+3, b.dst, size)
		require.True(b, bytes.Equal(data, shared.Bytes[3:][:size]), "the GPU and the host see different bytes in pinned memory")
	}
}

// Pieces of any length and alignment go to the GPU in reverse order, and come back the same way.
func copiesBatches(b *bench) {
	copiesBatchOf(b, 40, 1)
	copiesBatchOf(b, 12, 32<<10-100) // a driver may batch only the long ones
}

func copiesBatchOf(b *bench, pieces, least uint64) {
	stride := room / 2 / (pieces + 1)
	sent, back := b.stage.Bytes[:room/2], b.stage.Bytes[room/2:]
	copy(sent, reference.Noise(len(sent), int(least)))
	want := bytes.Clone(back)
	var there, home gpu.Batch
	for i := range pieces {
		at, size, onGPU := i*stride+i%3, least+i*i*i%(stride-least-4), b.dst+(pieces-i)*stride+i%5
		there.Add(onGPU, b.stage.Address+at, size)
		home.Add(b.stage.Address+room/2+at, onGPU, size)
		copy(want[at:], sent[at:][:size])
	}
	require.NoError(b, b.space.CopyAll(&there, b.Patience, nil))
	require.NoError(b, b.space.CopyAll(&home, b.Patience, nil))
	require.True(b, bytes.Equal(want, back), "a batch of copies gives other bytes")
}
