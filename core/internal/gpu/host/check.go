package host

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/internal/fault"
)

// Check touches both ends of each buffer, which finds a wrong pointer, and most wrong counts, before any other rank is involved.
func (*queue) Check(t work.Transfer, _ gpu.Stream) (capturing bool, err error) {
	if t.Src != 0 && !Usable(t.Src, t.Size, false) {
		return false, fault.Argument.Errorf("the send buffer (%d bytes at %#x) is not readable host memory, and this rank has no GPU", t.Size, t.Src)
	}
	if t.Dst != 0 && !Usable(t.Dst, t.Size, true) {
		return false, fault.Argument.Errorf("the receive buffer (%d bytes at %#x) is not writable host memory, and this rank has no GPU", t.Size, t.Dst)
	}
	return false, nil
}

// checkWords is Check for the scalar and the spans.
func checkWords(l *work.Launch) error {
	switch {
	case l.SpansAt != 0 && !Usable(l.SpansAt, l.SpansSize(), true):
		return fault.Argument.Errorf("the spans at %#x are not writable host memory, and this rank has no GPU", l.SpansAt)
	case l.ScaleAt != 0 && !Usable(l.ScaleAt, uint64(l.Element.Bits/8), false):
		return fault.Argument.Errorf("the scalar at %#x is not readable host memory, and this rank has no GPU", l.ScaleAt)
	}
	return nil
}

// Usable reports whether both ends of a buffer can be touched. The kernel does
// the touching: a fault of our own could reach a handler that the host has put
// in place of Go's.
func Usable(address, size uint64, write bool) bool {
	var ends [2]byte
	local := []unix.Iovec{{Base: &ends[0], Len: 2}}
	remote := []unix.RemoteIovec{{Base: uintptr(address), Len: 1}, {Base: uintptr(address + size - 1), Len: 1}}
	n, err := unix.ProcessVMReadv(pid, local, remote, 0)
	if write && n == len(ends) {
		n, err = unix.ProcessVMWritev(pid, local, remote, 0)
	}
	if err != nil && !errors.Is(err, unix.EFAULT) { // a sandbox may forbid the calls
		return readable(address) && readable(address+size-1)
	}
	return n == len(ends)
}

// readable has the kernel read a signal mask there, for a call that it then refuses.
func readable(address uint64) bool {
	const noSuchAction, maskSize = ^uintptr(0), 8
	_, _, errno := unix.RawSyscall6(unix.SYS_RT_SIGPROCMASK, noSuchAction, uintptr(address&^(maskSize-1)), 0, maskSize, 0, 0)
	return errno == unix.EINVAL
}

var pid = os.Getpid()
