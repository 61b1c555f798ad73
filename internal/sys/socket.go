// Package sys owns sockets and other descriptors, and sees to it that a forked
// child keeps none of them. It calls only the operating system.
package sys

// #include "owned.h"
import "C"

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"sync"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Socket is a stream socket, listening or connected. Read and Write block the
// goroutine and honour SetDeadline.
type Socket struct {
	*os.File
	raw     syscall.RawConn
	fd      int
	closing sync.Once
	out     outgoing
}

func wrap(result C.int, call string) (*Socket, error) {
	if result == -C.int(unix.EMFILE) {
		var limit unix.Rlimit
		_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) // fails only for bad arguments
		return nil, fmt.Errorf("%s: %w; raise ulimit -n, whose hard limit is %d", call, unix.EMFILE, limit.Max)
	} else if result < 0 {
		return nil, os.NewSyscallError(call, syscall.Errno(-result))
	}
	s := &Socket{File: os.NewFile(uintptr(result), "socket"), fd: int(result)}
	s.raw, _ = s.SyscallConn() // fails only for a nil file
	return s, nil
}

func open(addr unix.Sockaddr) (*Socket, error) {
	domain := unix.AF_UNIX
	switch addr.(type) {
	case *unix.SockaddrInet4:
		domain = unix.AF_INET
	case *unix.SockaddrInet6:
		domain = unix.AF_INET6
	}
	return wrap(C.hl_socket(C.int(domain)), "socket")
}

// Listen returns a socket that listens on addr.
func Listen(addr unix.Sockaddr) (*Socket, error) {
	s, err := open(addr)
	if err != nil {
		return nil, err
	}
	keepReserve()
	// A restarted job gets its fixed port back while old connections linger.
	s.SetOption(unix.SOL_SOCKET, unix.SO_REUSEADDR, 1)
	if err = unix.Bind(s.fd, addr); err == nil {
		err = unix.Listen(s.fd, 1<<16)
	}
	if err != nil {
		s.Close()
		return nil, fmt.Errorf("listen on %s: %w", Name(addr), err)
	}
	return s, nil
}

// Accept waits for the next connection.
func (s *Socket) Accept() (*Socket, error) {
	var result C.int
	if err := s.raw.Read(func(fd uintptr) bool {
		reserve.RLock() // or this could take the descriptor that another listener has just given up, and keep it
		defer reserve.RUnlock()
		result = C.hl_accept(C.int(fd))
		return result != -C.int(unix.EAGAIN)
	}); err != nil {
		return nil, os.ErrClosed
	}
	return wrap(result, "accept")
}

// Dial connects to addr.
func Dial(ctx context.Context, addr unix.Sockaddr) (*Socket, error) {
	s, err := open(addr)
	if err != nil {
		return nil, err
	}
	err = s.Within(ctx, func() error { return s.connect(ctx, addr) })
	// With nobody at a port of this host, TCP may pick that very port and meet itself.
	if own, _ := s.LocalAddr(); err == nil && own.IsValid() && own == addrPort(addr) {
		err = unix.ECONNREFUSED
	}
	if err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

func (s *Socket) connect(ctx context.Context, addr unix.Sockaddr) error {
	addr = clone(addr)
	err := unix.Connect(s.fd, addr)
	for errors.Is(err, unix.EAGAIN) && ctx.Err() == nil { // a Unix listener's backlog is full
		time.Sleep(time.Millisecond)
		err = unix.Connect(s.fd, addr)
	}
	if !errors.Is(err, unix.EINPROGRESS) {
		return err
	}
	if waitErr := s.raw.Write(func(uintptr) bool {
		err = unix.Connect(s.fd, addr)
		return !errors.Is(err, unix.EALREADY)
	}); waitErr != nil {
		return waitErr
	}
	if errors.Is(err, unix.EISCONN) {
		return nil
	}
	return err
}

// Within runs f and interrupts its reads and writes when ctx ends. After an
// error the socket is only good for closing.
func (s *Socket) Within(ctx context.Context, f func() error) error {
	stop := context.AfterFunc(ctx, func() { _ = s.SetDeadline(time.Unix(1, 0)) })
	err := f()
	if stop() {
		return err
	} else if step, found := strings.CutSuffix(fmt.Sprint(err), ": read socket: "+os.ErrDeadlineExceeded.Error()); found {
		return fmt.Errorf("%s: %w", step, context.Cause(ctx))
	}
	return context.Cause(ctx)
}

// SetOption sets an option that the socket can do without.
func (s *Socket) SetOption(level, option, value int) {
	_ = unix.SetsockoptInt(s.fd, level, option, value)
}

// ExpectHost makes a TCP connection fail once the peer's host has not answered for so long, or with 0 never.
func (s *Socket) ExpectHost(within time.Duration) {
	s.SetOption(unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(within.Milliseconds()))
	s.SetOption(unix.IPPROTO_TCP, unix.TCP_KEEPIDLE, 1)
	s.SetOption(unix.IPPROTO_TCP, unix.TCP_KEEPINTVL, 1)
	s.SetOption(unix.SOL_SOCKET, unix.SO_KEEPALIVE, int(min(within, 1)))
}

// LocalAddr returns the address that the socket is bound to. That of a Unix socket is not valid.
func (s *Socket) LocalAddr() (netip.AddrPort, error) {
	addr, err := unix.Getsockname(s.fd)
	return addrPort(addr), err
}

// PeerIP returns the other end's address, if it has one.
func (s *Socket) PeerIP() netip.Addr {
	addr, _ := unix.Getpeername(s.fd)
	return IP(addr)
}

// TCPInfo returns the kernel's state of a TCP connection, or zeros. It must not run at the same time as Close.
func (s *Socket) TCPInfo() (info unix.TCPInfo) {
	size := uint32(unsafe.Sizeof(info)) // unix's own call allocates
	_, _, _ = unix.RawSyscall6(unix.SYS_GETSOCKOPT, uintptr(s.fd), unix.IPPROTO_TCP, unix.TCP_INFO, uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0)
	return info
}

// PeerName describes the other end, for messages.
func (s *Socket) PeerName() string {
	if addr, _ := unix.Getpeername(s.fd); IP(addr).IsValid() {
		return Name(addr)
	}
	if peer, err := unix.GetsockoptUcred(s.fd, unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil && peer.Pid > 0 {
		return fmt.Sprintf("process %d on this host", peer.Pid)
	}
	return "a peer"
}

// PeerIsOwner reports whether the other end of a Unix socket runs as this process's user.
func (s *Socket) PeerIsOwner() bool {
	peer, err := unix.GetsockoptUcred(s.fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
	return err == nil && int(peer.Uid) == os.Geteuid()
}

// Close ends the connection. It may be called more than once.
func (s *Socket) Close() {
	s.closing.Do(func() {
		// Shut down first: a child forked after hl_disown keeps the descriptor.
		_ = unix.Shutdown(s.fd, unix.SHUT_RDWR)
		Disown(s.fd)
		_ = s.File.Close()
	})
}

// Own marks fd to be closed in forked children, until CloseOwned.
func Own(fd int) { C.hl_own(C.int(fd)) }

// Disown undoes Own, for a descriptor that another is about to close.
func Disown(fd int) { C.hl_disown(C.int(fd)) }

// DupOwned returns an owned copy of a descriptor.
func DupOwned(fd int) (int, error) {
	fd, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return -1, fmt.Errorf("copy a descriptor: %w", err)
	}
	Own(fd)
	return fd, nil
}

// CloseOwned closes a descriptor that was given to Own.
func CloseOwned(fd int) {
	Disown(fd)
	_ = unix.Close(fd)
}
