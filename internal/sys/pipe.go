package sys

import (
	"errors"
	"fmt"
	"runtime"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// All of a user's pipes share an allowance, 64 MiB by default, and beyond it new
// ones are tiny. A process takes at most a sixteenth of that.
const (
	pipeSize = 256 << 10
	maxPipes = 16
)

// ErrNoPipes says that the process has its share of pipes.
var ErrNoPipes = errors.New("no pipe is left")

// All connections share them, and so without a lock.
var pipes [maxPipes]Pipe

// The states of a Pipe.
const (
	closed = iota
	spare
	taken
)

// Pipe hands pages to a socket by reference, which spares the kernel its copy.
type Pipe struct {
	state atomic.Int32
	ends  [2]int
	held  int
}

func takeOne(state int32) *Pipe {
	for i := range pipes {
		if p := &pipes[i]; p.state.Load() == state && p.state.CompareAndSwap(state, taken) {
			return p
		}
	}
	return nil
}

func takePipe() (*Pipe, error) {
	if p := takeOne(spare); p != nil {
		return p, nil
	}
	p := takeOne(closed)
	if p == nil {
		return nil, ErrNoPipes
	}
	if err := unix.Pipe2(p.ends[:], unix.O_NONBLOCK|unix.O_CLOEXEC); err != nil {
		p.state.Store(closed)
		return nil, fmt.Errorf("make a pipe: %w", err)
	}
	Own(p.ends[0])
	Own(p.ends[1])
	if _, err := unix.FcntlInt(uintptr(p.ends[0]), unix.F_SETPIPE_SZ, pipeSize); err != nil {
		p.close()
		return nil, fmt.Errorf("enlarge a pipe: %w", err)
	}
	return p, nil
}

// FillPipe returns a pipe with the start of b in it. Whatever b holds when the
// peer gets it is what the peer gets.
func FillPipe(b []byte) (*Pipe, error) {
	p, err := takePipe()
	if err != nil {
		return nil, err
	}
	iov := unix.Iovec{Base: unsafe.SliceData(b), Len: uint64(len(b))}
	n, errno := uintptr(0), unix.EINTR
	for errno == unix.EINTR {
		n, _, errno = unix.RawSyscall6(unix.SYS_VMSPLICE, uintptr(p.ends[1]), uintptr(unsafe.Pointer(&iov)), 1, unix.SPLICE_F_NONBLOCK, 0, 0)
	}
	if errno != 0 {
		p.close()
		return nil, fmt.Errorf("vmsplice: %w", errno)
	}
	p.held = int(n)
	return p, nil
}

// Held returns how many bytes wait for Drain.
func (p *Pipe) Held() int { return p.held }

// Drain sends as much of the pipe as there is room for. With more, the socket
// waits for further bytes to fill its last packet.
func (p *Pipe) Drain(to *Socket, more bool) (sent int, err error) {
	flags := uintptr(unix.SPLICE_F_NONBLOCK)
	if more {
		flags |= unix.SPLICE_F_MORE
	}
	WithoutSIGPIPE(func() bool {
		n, errno := uintptr(0), unix.EINTR
		for errno == unix.EINTR {
			n, _, errno = unix.RawSyscall6(unix.SYS_SPLICE, uintptr(p.ends[0]), 0, uintptr(to.fd), 0, uintptr(p.held), flags)
		}
		if err = failure(errno); errno == 0 {
			sent = int(n)
		}
		return sent < p.held
	})
	p.held -= sent
	return sent, err
}

// Release drops what the pipe holds. An empty one is kept for the next FillPipe.
func (p *Pipe) Release() {
	if p.held == 0 {
		p.state.Store(spare)
	} else {
		p.close()
	}
}

// CloseSparePipes closes the pipes that were kept.
func CloseSparePipes() {
	for p := takeOne(spare); p != nil; p = takeOne(spare) {
		p.close()
	}
}

func (p *Pipe) close() {
	CloseOwned(p.ends[0])
	CloseOwned(p.ends[1])
	p.held = 0
	p.state.Store(closed)
}

// WithoutSIGPIPE stands in for MSG_NOSIGNAL, which splice and write lack. f reports
// whether it may have raised the signal. The thread can be the host's.
func WithoutSIGPIPE(f func() bool) {
	const size = 8 // of the kernel's signal set
	only, before, pending := uint64(1)<<(unix.SIGPIPE-1), uint64(0), uint64(0)
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	_, _, _ = unix.RawSyscall6(unix.SYS_RT_SIGPROCMASK, unix.SIG_BLOCK, uintptr(unsafe.Pointer(&only)), uintptr(unsafe.Pointer(&before)), size, 0, 0)
	if before&only != 0 { // then the host may have one of its own waiting
		_, _, _ = unix.RawSyscall(unix.SYS_RT_SIGPENDING, uintptr(unsafe.Pointer(&pending)), size, 0)
	}
	if f() && pending&only == 0 {
		var now unix.Timespec
		_, _, _ = unix.RawSyscall6(unix.SYS_RT_SIGTIMEDWAIT, uintptr(unsafe.Pointer(&only)), 0, uintptr(unsafe.Pointer(&now)), size, 0, 0)
	}
	if before&only == 0 {
		_, _, _ = unix.RawSyscall6(unix.SYS_RT_SIGPROCMASK, unix.SIG_UNBLOCK, uintptr(unsafe.Pointer(&only)), 0, size, 0, 0)
	}
}
