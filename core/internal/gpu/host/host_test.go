package host

import (
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/core/internal/gpu"
)

func TestReadableStopsAtAGuardPage(t *testing.T) {
	page := unix.Getpagesize()
	b, err := unix.Mmap(-1, 0, 2*page, unix.PROT_READ, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	require.NoError(t, err)
	require.NoError(t, unix.Mprotect(b[page:], unix.PROT_NONE))
	require.True(t, readable(gpu.AddressOf(b[page-1:])))
	require.False(t, readable(gpu.AddressOf(b[page:])))
	require.False(t, readable(1))
	require.NoError(t, unix.Munmap(b))
}
