package shm

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/core/internal/logging"
	"github.com/hetlink/hetlink/core/internal/mem"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/sys"
)

// A loan saves one of the two copies: it takes up room in the queue, but its
// bytes stay in the writer's memory, and the reader's kernel fetches them.

const (
	minLoan   = 32 << 10 // bytes, below which two copies beat a system call
	maxLoans  = 64       // more than fit a queue
	loanSize  = 24
	loansAt   = 2 * queueWords
	loansSize = 64 + maxLoans*loanSize // of each direction
)

// cannotBorrow is set once the kernel has refused, as it does where processes may not trace each other.
var cannotBorrow atomic.Bool

// loans is one end's view of one direction's.
type loans struct {
	segment *mem.Segment
	table   int    // its offset
	count   uint64 // that this end has made, or used up

	made    *atomic.Uint64 // the writer's count
	origin  *atomic.Uint64 // where the writer maps the queue's data
	welcome *atomic.Uint64 // the reader can fetch
	revoked *atomic.Uint64
}

func newLoans(segment *mem.Segment, direction int) loans {
	at := loansAt + direction*loansSize
	return loans{segment, at + 64, 0, segment.Word(at), segment.Word(at + 8), segment.Word(at + 16), segment.Word(at + 24)}
}

// entry returns the next loan's position in the queue, its length and its address.
func (l *loans) entry() (start, length, address *atomic.Uint64) {
	at := l.table + int(l.count%maxLoans)*loanSize
	return l.segment.Word(at), l.segment.Word(at + 8), l.segment.Word(at + 16)
}

func addressOf(b []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(b)))) }

// tryBorrowing invites loans if the peer's probe can be fetched from its own mapping.
func (s *stream) tryBorrowing(probe []byte) {
	if s.peer = s.socket.PeerPID(); s.peer == 0 || cannotBorrow.Load() {
		return
	}
	got := make([]byte, len(probe))
	_, err := sys.ReadProcess(s.peer, s.in.origin.Load(), uint64(len(got)), got, nil)
	if bytes.Equal(got, probe) {
		s.in.welcome.Store(1)
	} else if err != nil {
		stopBorrowing(err)
	}
}

func stopBorrowing(cause error) (stopped bool) {
	if stopped = !errors.Is(cause, unix.ESRCH) && !cannotBorrow.Swap(true); stopped {
		logging.Log.Info("lane shm cannot read a peer's memory; copying twice", "cause", cause)
	}
	return stopped
}

func (s *stream) TryLend(a, b []byte) (int, error) {
	q := &s.out
	room := q.room()
	if q.welcome.Load() == 0 || s.ended.Load() || room > queueSize || len(b) < minLoan || room < uint64(len(a))+minLoan || len(a) > minLoan {
		return s.TryWrite(a, b)
	}
	q.copy(false, room, a, nil)
	n := min(room-uint64(len(a)), uint64(len(b)))
	start, length, address := q.entry()
	start.Store(q.position)
	length.Store(n)
	address.Store(addressOf(b))
	q.count++
	q.made.Store(q.count)
	q.position += n
	s.publish(q)
	return len(a) + int(n), nil
}

// borrow is TryRead while a loan lies ahead.
func (s *stream) borrow(available uint64, a, b []byte) (int, error) {
	q := &s.in
	starts, lengths, addresses := q.entry()
	start, length := starts.Load(), lengths.Load()
	if before := start - q.position; before > 0 && before <= queueSize {
		return s.move(q, min(available, before), a, b)
	}
	used := q.position - start
	if used >= length || available > queueSize || s.peer == 0 {
		return 0, errCorrupt
	}
	n, err := sys.ReadProcess(s.peer, addresses.Load()+used, min(available, length-used), a, b)
	switch {
	case s.Revoked() || s.socket.HasHungUp(): // and then its process id may be another's
		return 0, io.EOF
	case err != nil:
		if stopBorrowing(err) { // memory that a driver maps without pages; the link sends it again
			metrics.Fallbacks.Add(1)
		}
		return 0, fmt.Errorf("read the peer's memory: %w", err)
	}
	if q.position += uint64(n); used+uint64(n) == length {
		q.count++
	}
	s.publish(q)
	return n, nil
}

func (s *stream) Revoke() { s.out.revoked.Store(1) }

func (s *stream) Revoked() bool { return s.in.revoked.Load() != 0 }
