package shm

import (
	"bytes"
	"io"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/core/internal/mem"
	"github.com/hetlink/hetlink/core/internal/sys"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/tests/harness"
	"github.com/hetlink/hetlink/tests/reference"
)

func connected(t testing.TB) (writer, reader *stream) {
	ln, self := &Lane{Dir: harness.SocketDir(t)}, wire.Address{}
	listeners, err := ln.Listen(&self)
	require.NoError(t, err)
	defer listeners[0].Close()
	dialed, err := sys.Dial(t.Context(), ln.Routes(self)[0])
	require.NoError(t, err)
	accepted, err := listeners[0].Accept()
	require.NoError(t, err)
	ends := make(chan *stream)
	for dialer, socket := range map[bool]*sys.Socket{true: dialed, false: accepted} {
		go func() {
			s, err := ln.Open(socket, dialer, wire.Key{})
			assert.NoError(t, err)
			t.Cleanup(s.Close)
			ends <- s.(*stream)
		}()
	}
	return <-ends, <-ends
}

func lend(t *testing.T, s *stream, b []byte) {
	n, err := s.TryLend([]byte("head"), b)
	require.NoError(t, err)
	require.Equal(t, 4+len(b), n)
}

// drain reads in odd pieces until nothing is left.
func drain(s *stream) (all []byte, err error) {
	for b, n := make([]byte, 20_011), 1; n > 0 && err == nil; all = append(all, b[:n]...) {
		n, err = s.TryRead(b[:7], b[7:])
	}
	return all, err
}

func TestLoansAreReadLateAndInOrder(t *testing.T) {
	writer, reader := connected(t)
	for round := range 3 * maxLoans {
		var want [][]byte
		for k := range 3 {
			b := make([]byte, minLoan+1000*round)
			lend(t, writer, b)
			copy(b, reference.Noise(len(b), 3*round+k))
			want = append(want, []byte("head"), b)
		}
		got, err := drain(reader)
		require.NoError(t, err)
		require.True(t, bytes.Equal(bytes.Join(want, nil), got), "round %d", round)
	}
}

func TestNoLoanIsReadFromAWriterThatIsDone(t *testing.T) {
	for _, end := range []func(*stream){(*stream).Revoke, func(s *stream) { s.socket.Close() }} {
		writer, reader := connected(t)
		lend(t, writer, make([]byte, minLoan))
		end(writer)
		got, err := drain(reader)
		require.ErrorIs(t, err, io.EOF)
		require.Equal(t, "head", string(got))
	}
}

func TestMemoryThatCannotBeFetchedIsCopiedFromThenOn(t *testing.T) {
	defer cannotBorrow.Store(false)
	hidden, err := unix.Mmap(-1, 0, minLoan, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	require.NoError(t, err)
	writer, reader := connected(t)
	lend(t, writer, hidden)
	_, err = drain(reader)
	require.ErrorIs(t, err, unix.EFAULT)

	writer, reader = connected(t)
	b := make([]byte, minLoan)
	lend(t, writer, b)
	b[0] = 1
	got, err := drain(reader)
	require.NoError(t, err)
	require.Equal(t, "head\x00", string(got[:5]))
}

// Whatever the peer writes, a read stays within its buffers and within what is available.
func FuzzLoans(f *testing.F) {
	f.Add(uint64(0), uint64(9), uint64(100), uint64(200))
	f.Add(uint64(5), uint64(0), uint64(1<<64-1), uint64(9))
	f.Add(uint64(1<<64-2), uint64(1<<64-9), uint64(20), uint64(1<<40))
	open, _ := connected(f)
	segment, source := mem.Over(make([]byte, segmentSize)), reference.Noise(queueSize, 0)
	f.Fuzz(func(t *testing.T, position, start, length, available uint64) {
		defer cannotBorrow.Store(false)
		s := newStream(open.socket, segment, true)
		s.peer, s.in.position = os.Getpid(), position
		s.in.peers.Store(position + available)
		s.in.made.Store(1)
		starts, lengths, addresses := s.in.entry()
		starts.Store(start)
		lengths.Store(length)
		addresses.Store(addressOf(source))
		b := make([]byte, 300)
		n, _ := s.TryRead(b[:5], b[5:200])
		require.LessOrEqual(t, uint64(n), min(available, 200))
		require.Equal(t, make([]byte, 100), b[200:])
	})
}
