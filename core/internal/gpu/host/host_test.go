package host

import (
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/core/internal/gpu"
)

// pages returns one for each protection, side by side.
func pages(t *testing.T, protections ...int) []byte {
	page := unix.Getpagesize()
	b, err := unix.Mmap(-1, 0, len(protections)*page, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, unix.Munmap(b)) })
	for i, protection := range protections {
		require.NoError(t, unix.Mprotect(b[i*page:][:page], protection))
	}
	return b
}

func TestUsableStopsAtEachProtection(t *testing.T) {
	page := uint64(unix.Getpagesize())
	at := gpu.AddressOf(pages(t, unix.PROT_NONE, unix.PROT_READ|unix.PROT_WRITE, unix.PROT_READ, unix.PROT_NONE))
	for _, c := range []struct {
		from, size  uint64
		read, write bool
	}{
		{at + page, page, true, true}, {at + 2*page - 1, 1, true, true},
		{at + 2*page - 1, 2, true, false}, {at + 3*page - 1, 1, true, false},
		{at + page - 1, 2, false, false}, {at + 3*page - 1, 2, false, false},
		{1, 1, false, false}, {1 << 63, 8, false, false},
	} {
		require.Equal(t, c.read, Usable(c.from, c.size, false), "%+v", c)
		require.Equal(t, c.write, Usable(c.from, c.size, true), "%+v", c)
	}
}

// An earlier call may still be filling the buffer that a later one names.
func TestUsableLosesNoWriteOfAnotherThread(t *testing.T) {
	b := pages(t, unix.PROT_READ|unix.PROT_WRITE)
	var stop atomic.Bool
	var writer sync.WaitGroup
	word, written := &view[atomic.Uint32](b)[0], uint32(0)
	writer.Go(func() {
		for ; !stop.Load(); written++ {
			word.Add(1)
		}
	})
	usable := true
	for i := 0; i < 20_000 || word.Load() == 0; i++ {
		usable = usable && Usable(gpu.AddressOf(b), 4, true)
	}
	stop.Store(true)
	writer.Wait()
	require.True(t, usable)
	require.Equal(t, written, word.Load())
}
