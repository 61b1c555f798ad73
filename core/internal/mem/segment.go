// Package mem owns host memory that lives outside Go's heap: segments, and the
// FIFOs laid over them. It calls sys and wire.
package mem

import (
	"errors"
	"fmt"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/internal/sys"
)

// Segment is zeroed, page-aligned memory that a forked child does not inherit.
type Segment struct {
	Bytes    []byte
	borrowed bool
	fd       int // the memfd while it can still be sent, else -1
}

// headroom is what a segment must leave under the process's limits. Go's heap
// and threads need it, and for them a refusal is fatal.
const headroom = 128 << 20

func mapSegment(fd, size, flags int) (*Segment, error) {
	const writable = unix.PROT_READ | unix.PROT_WRITE
	b, err := unix.Mmap(-1, 0, size+headroom, writable, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
	if err == nil {
		_ = unix.Munmap(b) // it was just mapped
		b, err = unix.Mmap(fd, 0, size, writable, flags)
	}
	if err != nil {
		return nil, fmt.Errorf("map %d bytes: %w; see ulimit -v and -d, and vm.max_map_count", size, err)
	}
	if err := unix.Madvise(b, unix.MADV_DONTFORK); err != nil {
		return nil, errors.Join(fmt.Errorf("keep memory from forked children: %w", err), unix.Munmap(b))
	}
	_ = unix.Madvise(b, unix.MADV_HUGEPAGE) // only a hint
	return &Segment{Bytes: b, fd: -1}, nil
}

// NewPrivate returns a segment for this process alone.
func NewPrivate(size int) (*Segment, error) {
	return mapSegment(-1, size, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
}

// Over returns a segment over memory that is somebody else's, and not to be closed.
func Over(b []byte) *Segment { return &Segment{Bytes: b, fd: -1, borrowed: true} }

// IsOwn is false after Over. The pages of any other keep their bytes after Close, for as long as the kernel refers to them.
func (s *Segment) IsOwn() bool { return !s.borrowed }

// NewShared returns a segment that can be sent to one other process. It is a
// memfd, so the size of /dev/shm does not matter and a kill leaves nothing behind.
func NewShared(size int) (s *Segment, err error) {
	fd, err := unix.MemfdCreate("hetlink", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, fmt.Errorf("create shared memory: %w", err)
	}
	sys.Own(fd)
	if err = unix.Ftruncate(fd, int64(size)); err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_GROW|unix.F_SEAL_SEAL)
	}
	if err == nil {
		s, err = mapSegment(fd, size, unix.MAP_SHARED)
	}
	if err != nil {
		sys.CloseOwned(fd)
		return nil, fmt.Errorf("create shared memory: %w", err)
	}
	s.fd = fd
	return s, nil
}

// Send passes a shared segment over a Unix socket. It works once.
func (s *Segment) Send(to *sys.Socket) error {
	defer s.closeFD()
	return to.SendFD(s.fd)
}

// Receive maps the segment that the peer sent, which must have the given size.
func Receive(from *sys.Socket, size int) (*Segment, error) {
	fd, err := from.ReceiveFD()
	if err != nil {
		return nil, err
	}
	defer sys.CloseOwned(fd)
	// A file that can shrink would let the peer kill us with SIGBUS.
	if seals, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0); err != nil || seals&unix.F_SEAL_SHRINK == 0 {
		return nil, errors.New("the peer's shared memory is not sealed")
	}
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil || stat.Size != int64(size) {
		return nil, fmt.Errorf("the peer's shared memory has %d bytes, not %d", stat.Size, size)
	}
	return mapSegment(fd, size, unix.MAP_SHARED)
}

// Word returns the 8-byte word at an aligned offset.
func (s *Segment) Word(offset int) *atomic.Uint64 {
	return (*atomic.Uint64)(unsafe.Pointer(&s.Bytes[offset : offset+8][0]))
}

// Close unmaps the segment. Nothing may be using it.
func (s *Segment) Close() {
	s.closeFD()
	_ = unix.Munmap(s.Bytes) // fails only for a second call
}

func (s *Segment) closeFD() {
	if s.fd >= 0 {
		sys.CloseOwned(s.fd)
		s.fd = -1
	}
}
