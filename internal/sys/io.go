package sys

import (
	"errors"
	"io"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// TryRead fills a and then b with what has arrived, and returns 0 if nothing
// has. It must not run at the same time as Close.
func (s *Socket) TryRead(a, b []byte) (int, error) {
	n, errno := s.transfer(receiving, a, b, 0)
	if errno == 0 && n == 0 {
		return 0, io.EOF
	}
	return n, failure(errno)
}

// TryWrite sends as much of a and then b as there is room for. It must not run
// at the same time as Close.
func (s *Socket) TryWrite(a, b []byte) (int, error) {
	var joined [256]byte
	if len(a)+len(b) <= len(joined) {
		a, b = nil, append(append(joined[:0], a...), b...)
	}
	n, errno := s.transfer(sending, a, b, 0)
	return n, failure(errno)
}

// TryStart is TryWrite for bytes that wait in the socket for those that follow.
func (s *Socket) TryStart(a []byte) (int, error) {
	n, errno := s.transfer(sending, nil, a, unix.MSG_MORE)
	return n, failure(errno)
}

// way is the system calls for one buffer and for two. The first takes a twentieth off a short message's time.
type way struct{ one, two uintptr }

var receiving, sending = way{unix.SYS_RECVFROM, unix.SYS_RECVMSG}, way{unix.SYS_SENDTO, unix.SYS_SENDMSG}

// transfer never blocks, so it need not tell the scheduler. MSG_NOSIGNAL keeps
// SIGPIPE from the host.
func (s *Socket) transfer(by way, a, b []byte, flags uintptr) (int, unix.Errno) {
	iov := [2]unix.Iovec{{Base: unsafe.SliceData(a), Len: uint64(len(a))}, {Base: unsafe.SliceData(b), Len: uint64(len(b))}}
	msg := unix.Msghdr{Iov: &iov[0], Iovlen: 2}
	for flags |= unix.MSG_NOSIGNAL; ; {
		var n uintptr
		var errno unix.Errno
		if len(a) == 0 {
			n, _, errno = unix.RawSyscall6(by.one, uintptr(s.fd), uintptr(unsafe.Pointer(iov[1].Base)), uintptr(len(b)), flags, 0, 0)
		} else {
			n, _, errno = unix.RawSyscall(by.two, uintptr(s.fd), uintptr(unsafe.Pointer(&msg)), flags)
		}
		if errno == 0 {
			return int(n), 0
		}
		if errno != unix.EINTR {
			return 0, errno
		}
	}
}

func failure(errno unix.Errno) error {
	if errno == 0 || errno == unix.EAGAIN {
		return nil
	}
	return errno
}

// Reset aborts a TCP connection at once, whoever else has its descriptor. Like
// Connected, it must not run at the same time as Close.
func (s *Socket) Reset() {
	nowhere := unix.RawSockaddr{Family: unix.AF_UNSPEC}
	_, _, _ = unix.RawSyscall(unix.SYS_CONNECT, uintptr(s.fd), uintptr(unsafe.Pointer(&nowhere)), unsafe.Sizeof(nowhere))
}

// Connected is false once either end has reset the connection, even while bytes remain to be read.
func (s *Socket) Connected() bool {
	var peer unix.RawSockaddrAny
	size := uint32(unix.SizeofSockaddrAny)
	_, _, errno := unix.RawSyscall(unix.SYS_GETPEERNAME, uintptr(s.fd), uintptr(unsafe.Pointer(&peer)), uintptr(unsafe.Pointer(&size)))
	return errno != unix.ENOTCONN
}

// UntilRead calls try, and again whenever more may have arrived, until it
// returns true or the socket is closed.
func (s *Socket) UntilRead(try func(uintptr) bool) error { return s.raw.Read(try) }

// Mute stops a TCP socket from announcing less than a megabyte. TryRead is not affected.
// Only UntilRead's try may call it, since the descriptor stays open while that runs.
func (s *Socket) Mute(on bool) {
	threshold := 1
	if on {
		threshold = 1 << 20
	}
	s.SetOption(unix.SOL_SOCKET, unix.SO_RCVLOWAT, threshold)
}

// UntilWritten is UntilRead for room to write.
func (s *Socket) UntilWritten(try func(uintptr) bool) error { return s.raw.Write(try) }

// outgoing is a Write in progress. It is kept in the socket, since a closure for each would be garbage.
type outgoing struct {
	sync.Mutex
	rest []byte
	err  error
	try  func(uintptr) bool
}

// Write sends all of p. Unlike os.File's, it never raises SIGPIPE.
func (s *Socket) Write(p []byte) (int, error) {
	out := &s.out
	out.Lock()
	defer out.Unlock()
	if out.try == nil {
		out.try = s.writeRest
	}
	out.rest, out.err = p, nil
	waitErr := s.raw.Write(out.try)
	sent := len(p) - len(out.rest)
	out.rest = nil
	return sent, errors.Join(waitErr, out.err)
}

func (s *Socket) writeRest(uintptr) bool {
	out := &s.out
	for n := 1; n > 0 && len(out.rest) > 0; out.rest = out.rest[n:] {
		n, out.err = s.TryWrite(out.rest, nil)
	}
	return out.err != nil || len(out.rest) == 0
}

// SendFD passes a descriptor over a Unix socket.
func (s *Socket) SendFD(fd int) (err error) {
	waitErr := s.raw.Write(func(uintptr) bool {
		err = unix.Sendmsg(s.fd, []byte{0}, unix.UnixRights(fd), nil, unix.MSG_NOSIGNAL)
		return !errors.Is(err, unix.EAGAIN)
	})
	return errors.Join(waitErr, err)
}

// ReceiveFD returns the descriptor that the peer passed. Close it with CloseOwned.
func (s *Socket) ReceiveFD() (fd int, err error) {
	// CmsgLen, not CmsgSpace: the padding would hold a second descriptor.
	control := make([]byte, unix.CmsgLen(4))
	var n, controlLen int
	waitErr := s.raw.Read(func(uintptr) bool {
		n, controlLen, _, _, err = unix.Recvmsg(s.fd, make([]byte, 1), control, unix.MSG_CMSG_CLOEXEC)
		return !errors.Is(err, unix.EAGAIN)
	})
	if err = errors.Join(waitErr, err); err != nil {
		return -1, err
	}
	if n == 0 {
		return -1, io.ErrUnexpectedEOF
	}
	if messages, _ := unix.ParseSocketControlMessage(control[:controlLen]); len(messages) == 1 {
		if fds, _ := unix.ParseUnixRights(&messages[0]); len(fds) == 1 {
			Own(fds[0])
			return fds[0], nil
		}
	}
	return -1, errors.New("no descriptor arrived; this process may have too many open files (ulimit -n)")
}
