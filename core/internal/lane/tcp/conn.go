package tcp

import (
	"errors"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/internal/logging"
	"github.com/hetlink/hetlink/internal/sys"
)

// remote is a socket that is also a lane.Remote.
type remote struct{ *sys.Socket }

func (c remote) Progress() lane.Progress {
	info := c.TCPInfo()
	// Probes go out when the peer has no room, and when there is no route to it.
	awaiting := info.Unacked > 0 || info.Probes > 0
	return lane.Progress{Delivered: info.Bytes_acked, Pending: awaiting || info.Notsent_bytes > 0, Awaiting: awaiting}
}

// conn is a remote that is also a lane.Lender, by splice: on loopback MSG_ZEROCOPY and io_uring are slower.
// Bytes count as written only once they have left the pipe, so the pipe holds the start of the next write.
type conn struct {
	remote
	pipe          *sys.Pipe // only while it holds bytes
	lent, refused bool
}

func (s *conn) TryWrite(a, b []byte) (int, error) {
	if s.pipe != nil {
		return s.drain(b)
	}
	return s.Socket.TryWrite(a, b)
}

func (s *conn) TryLend(a, b []byte) (int, error) {
	switch {
	case s.refused || s.pipe != nil || len(b) == 0:
	case len(a) > 0:
		return s.TryStart(a)
	default:
		var err error
		// Pipes run out only while many sockets are full, and then the copy is not what is slow.
		if s.pipe, err = sys.FillPipe(b); err != nil && !errors.Is(err, sys.ErrNoPipes) {
			s.refuse(err)
		}
		s.lent = s.lent || s.pipe != nil
	}
	return s.TryWrite(a, b)
}

func (s *conn) drain(b []byte) (int, error) {
	n, err := s.pipe.Drain(s.Socket, s.pipe.Held() < len(b))
	if err != nil || s.pipe.Held() == 0 {
		s.pipe.Release()
		s.pipe = nil
	}
	if err == nil || errors.Is(err, unix.EPIPE) || errors.Is(err, unix.ECONNRESET) {
		return n, err
	}
	n, broken := s.Socket.TryWrite(nil, b)
	if broken == nil {
		s.refuse(err)
	}
	return n, broken
}

var explained sync.Once

// refuse is for sandboxes that forbid the calls, and memory that a driver maps without pages.
func (s *conn) refuse(cause error) {
	s.refused = true
	metrics.Fallbacks[metrics.NoZeroCopy].Note(cause)
	explained.Do(func() { logging.Log.Info("lane tcp cannot send by reference; copying", "cause", cause) })
}

// Revoke drops what the kernel has yet to send.
func (s *conn) Revoke() { s.Reset() }

func (s *conn) Close() {
	s.Socket.Close()
	if s.pipe != nil {
		s.pipe.Release()
		s.pipe = nil
	}
	if s.lent {
		sys.CloseSparePipes()
	}
}
