package shm

import (
	"errors"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/mem"
	"github.com/hetlink/hetlink/internal/sys"
)

// Bytes are copied in and out, which overlaps, and so is faster than one copy by process_vm_readv.
//
// The segment's layout: a page of counters, then the dialer's bytes, then the acceptor's.
const (
	queueSize   = 1 << 20
	queueWords  = 256 // bytes of counters for each direction
	dataOffset  = 4096
	segmentSize = dataOffset + 2*queueSize
)

// piece bytes are moved at a time, so that the other end can start on them.
const piece = 128 << 10

var errCorrupt = errors.New("the peer damaged the shared counters")

// queue is one end of one direction. The peer can write anything to the shared
// words, so our own position is kept here and theirs is checked.
type queue struct {
	data        []byte
	position    uint64
	mine, peers *atomic.Uint64 // bytes moved by this end and by the other
	asleep      *atomic.Uint64 // this end wants the bell
	peerAsleep  *atomic.Uint64
	bell        lane.Bell
}

func newQueue(segment *mem.Segment, direction int, writer bool) queue {
	mine, peers := direction*queueWords, direction*queueWords+128
	if !writer {
		mine, peers = peers, mine
	}
	return queue{
		data: segment.Bytes[dataOffset+direction*queueSize:][:queueSize],
		mine: segment.Word(mine), asleep: segment.Word(mine + 64),
		peers: segment.Word(peers), peerAsleep: segment.Word(peers + 64),
		bell: lane.NewBell(),
	}
}

// conn moves bytes through two queues. Its socket is the bell that wakes a
// sleeping peer, and tells us when the peer is gone.
type conn struct {
	socket  *sys.Socket
	in, out queue
	ended   atomic.Bool
	closed  chan struct{}

	mapping sync.RWMutex // keeps the segment mapped for the Until loops
	segment *mem.Segment
}

func newConn(socket *sys.Socket, segment *mem.Segment, dialer bool) *conn {
	out := 1
	if dialer {
		out = 0
	}
	return &conn{
		socket: socket, segment: segment, closed: make(chan struct{}),
		in: newQueue(segment, 1-out, false), out: newQueue(segment, out, true),
	}
}

func (s *conn) TryRead(a, b []byte) (int, error) {
	ended := s.ended.Load() // before the counter: the last bytes precede the end
	available := s.in.peers.Load() - s.in.position
	if available == 0 && ended {
		return 0, io.EOF
	}
	return s.move(&s.in, available, a, b)
}

func (s *conn) TryWrite(a, b []byte) (int, error) {
	if s.ended.Load() {
		return 0, io.ErrClosedPipe
	}
	return s.move(&s.out, queueSize-(s.out.position-s.out.peers.Load()), a, b)
}

func (s *conn) move(q *queue, limit uint64, a, b []byte) (int, error) {
	if limit > queueSize {
		return 0, errCorrupt
	}
	start, limit := q.position, min(limit, piece)
	for _, p := range [2][]byte{a, b} {
		for len(p) > 0 && q.position-start < limit {
			span := q.data[q.position%queueSize:]
			span = span[:min(len(span), len(p), int(start+limit-q.position))]
			if q == &s.in {
				copyOut(p, span)
			} else {
				copy(span, p)
			}
			p, q.position = p[len(span):], q.position+uint64(len(span))
		}
	}
	if q.position != start {
		q.mine.Store(q.position)
		if q.peerAsleep.Load() != 0 && q.peerAsleep.Swap(0) != 0 {
			// A full socket has bells enough, and answerBell notices a broken one.
			_, _ = s.socket.TryWrite(ding, nil)
		}
	}
	return int(q.position - start), nil
}

var ding = []byte{0}

func (s *conn) answerBell() {
	for buf := make([]byte, 64); !s.ended.Load(); {
		if _, err := s.socket.Read(buf); err != nil {
			s.ended.Store(true)
		}
		s.in.bell.Ring()
		s.out.bell.Ring()
	}
}

// Mute has nothing to do: the bell rings only for a sleeper.
func (*conn) Mute(bool) {}

func (s *conn) UntilRead(try func(uintptr) bool) error    { return s.until(&s.in, try) }
func (s *conn) UntilWritten(try func(uintptr) bool) error { return s.until(&s.out, try) }

func (s *conn) until(q *queue, try func(uintptr) bool) error {
	s.mapping.RLock()
	defer s.mapping.RUnlock()
	for s.segment != nil {
		seen := q.peers.Load()
		if try(0) {
			return nil
		}
		if q.asleep.Store(1); q.peers.Load() == seen {
			select {
			case <-q.bell:
			case <-s.closed:
				return os.ErrClosed
			}
		}
		q.asleep.Store(0)
	}
	return os.ErrClosed
}

func (s *conn) Close() {
	close(s.closed)
	s.socket.Close()
	s.mapping.Lock()
	defer s.mapping.Unlock()
	s.segment.Close()
	s.segment = nil
}

const (
	cacheLine = 64
	stride    = 2 * cacheLine
	// Up to this many bytes are probably read next by the same core.
	keepCached = 64 << 10
)

// copyOut takes bytes from a queue. A long destination is written past the cache:
// its old lines need not be fetched, and a GPU reads it without asking this core.
func copyOut(dst, src []byte) {
	if len(dst) <= keepCached || len(src) < cacheLine+stride {
		copy(dst, src)
		return
	}
	head := copy(dst[:-uintptr(unsafe.Pointer(&dst[0]))%cacheLine], src)
	body := (len(src) - head) / stride * stride
	copyPastCache(&dst[head], &src[head], body)
	copy(dst[head+body:], src[head+body:])
}
