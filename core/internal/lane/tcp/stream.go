package tcp

import (
	"errors"
	"sync"

	"github.com/hetlink/hetlink/core/internal/logging"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/sys"
)

// stream is a socket that can also send by reference. Bytes count as written
// only once they have left the pipe, so the pipe holds the start of the next write.
type stream struct {
	*sys.Socket
	pipe    *sys.Pipe // made on first use
	refused bool
}

func (s *stream) holds() bool { return s.pipe != nil && s.pipe.Held() > 0 }

func (s *stream) TryWrite(a, b []byte) (int, error) {
	if s.holds() {
		return s.pipe.Drain(s.Socket, false)
	}
	return s.Socket.TryWrite(a, b)
}

// TryLend implements lane.Lender.
func (s *stream) TryLend(a, b []byte) (int, error) {
	switch {
	case len(b) == 0 || !s.canLend():
		return s.TryWrite(a, b)
	case len(a) > 0:
		return s.TryStart(a)
	case !s.holds():
		if err := s.pipe.Fill(b); err != nil {
			s.refuse(err)
			return s.TryWrite(a, b)
		}
	}
	return s.pipe.Drain(s.Socket, s.pipe.Held() < len(b))
}

func (s *stream) canLend() bool {
	if s.pipe == nil && !s.refused {
		var err error
		// Without a pipe for now, try again with the next chunk.
		if s.pipe, err = sys.NewPipe(); err != nil && !errors.Is(err, sys.ErrNoPipes) {
			s.refuse(err)
		}
	}
	return s.pipe != nil
}

var explained sync.Once

// refuse is for sandboxes that forbid vmsplice, and memory that a driver maps without pages.
func (s *stream) refuse(cause error) {
	s.refused = true
	s.dropPipe()
	metrics.Fallbacks.Add(1)
	explained.Do(func() { logging.Log.Info("lane tcp cannot send by reference; copying", "cause", cause) })
}

func (s *stream) dropPipe() {
	if s.pipe != nil {
		s.pipe.Close()
		s.pipe = nil
	}
}

func (s *stream) Close() {
	s.Socket.Close()
	s.dropPipe()
}
