package tcp

import (
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"os/signal"
	"runtime"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/sys"
	"github.com/hetlink/hetlink/tests/reference"
)

func connected(t *testing.T) (*conn, *sys.Socket) {
	ln, self := Lane{Interfaces: "=lo"}, wire.Address{}
	listeners, err := ln.Listen(&self)
	require.NoError(t, err)
	for _, s := range listeners {
		defer s.Close()
	}
	dialed, err := sys.Dial(t.Context(), ln.Addrs(self)[0])
	require.NoError(t, err)
	accepted, err := listeners[0].Accept()
	require.NoError(t, err)
	s := &conn{remote: remote{dialed}}
	t.Cleanup(s.Close)
	t.Cleanup(accepted.Close)
	return s, accepted
}

// overwritten lends "old", changes it to "new", and returns what the peer then reads.
func overwritten(t *testing.T, s *conn, peer *sys.Socket) string {
	b, got := []byte("old"), make([]byte, 3)
	n, err := s.TryLend(nil, b)
	require.NoError(t, err)
	require.Equal(t, len(b), n)
	copy(b, "new")
	_, err = io.ReadFull(peer, got)
	require.NoError(t, err)
	return string(got)
}

func TestLentAndCopiedBytesJoinUp(t *testing.T) {
	s, peer := connected(t)
	rng, sent, got := rand.New(rand.NewPCG(1, 2)), reference.Noise(20_000_003, 0), []byte(nil)
	leftInPipe := 0
	for rest, buf := sent, make([]byte, 100_000); len(got) < len(sent); {
		for n := 1; n > 0 && len(rest) > 0; rest = rest[n:] {
			var err error
			n, err = []func(a, b []byte) (int, error){s.TryLend, s.TryWrite}[rng.IntN(2)](nil, rest)
			require.NoError(t, err)
		}
		if s.pipe != nil {
			leftInPipe++
		}
		n, err := peer.Read(buf)
		require.NoError(t, err)
		got = append(got, buf[:n]...)
	}
	require.Positive(t, leftInPipe)
	require.True(t, string(sent) == string(got))
}

func TestPipesAreBoundedAndComeBack(t *testing.T) {
	block := make([]byte, 1<<20)
	var clogged []*conn
	for {
		s, peer := connected(t)
		if overwritten(t, s, peer) == "old" {
			require.Len(t, clogged, 16)
			clogged[0].Close()
			require.Equal(t, "new", overwritten(t, s, peer))
			return
		}
		require.Less(t, len(clogged), 16)
		for n, err := 1, error(nil); n > 0; require.NoError(t, err) {
			n, err = s.TryLend(nil, block)
		}
		clogged = append(clogged, s)
	}
}

func TestSandboxThatForbidsLendingGetsACopy(t *testing.T) {
	for name, call := range map[string]uint32{"vmsplice": unix.SYS_VMSPLICE, "splice": unix.SYS_SPLICE, "pipe": unix.SYS_PIPE2} {
		t.Run(name, func(t *testing.T) {
			s, peer := connected(t)
			forbid(t, call)
			before := metrics.Fallbacks[metrics.NoZeroCopy].Load()
			require.Equal(t, "old", overwritten(t, s, peer))
			require.Equal(t, "old", overwritten(t, s, peer))
			require.Equal(t, before+1, metrics.Fallbacks[metrics.NoZeroCopy].Load())
		})
	}
}

// forbid makes a system call fail on this goroutine's thread, which ends with it.
func forbid(t *testing.T, call uint32) {
	runtime.LockOSThread()
	filter := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS}, // the call's number
		{Code: unix.BPF_JMP | unix.BPF_JEQ, K: call, Jf: 1},
		{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM)},
		{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ALLOW},
	}
	require.NoError(t, unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
	program := &unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	if _, _, errno := unix.RawSyscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0, uintptr(unsafe.Pointer(program))); errno != 0 {
		t.Skip("needs seccomp filters")
	}
}

func TestLendingToADeadPeerRaisesNoSignal(t *testing.T) {
	signals := make(chan os.Signal, 2)
	signal.Notify(signals, unix.SIGPIPE, unix.SIGWINCH)
	defer signal.Stop(signals)
	s, peer := connected(t)
	peer.Close()
	for err := error(nil); !errors.Is(err, unix.EPIPE); {
		_, err = s.TryLend(nil, make([]byte, 1<<20))
	}
	require.NoError(t, unix.Kill(os.Getpid(), unix.SIGWINCH)) // which would come second
	require.Equal(t, unix.SIGWINCH, <-signals)
}
