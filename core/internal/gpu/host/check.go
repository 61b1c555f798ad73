package host

import (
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
	const leastPage = 4096
	touch, last := readable, address+size-1
	if write {
		touch = writable
	}
	return touch(address) && (last/leastPage == address/leastPage || touch(last))
}

// readable has the kernel read a signal mask there, for a call that it then refuses.
func readable(address uint64) bool {
	const noSuchAction, maskSize = ^uintptr(0), 8
	_, _, errno := unix.RawSyscall6(unix.SYS_RT_SIGPROCMASK, noSuchAction, uintptr(address&^(maskSize-1)), 0, maskSize, 0, 0)
	return errno == unix.EINVAL
}

// writable has the kernel add 0 to the word there. That is atomic, since an earlier call may be filling the same buffer.
func writable(address uint64) bool {
	const wakeOpPrivate, addZero, wordSize = 5 | 128, 1 << 28, 4
	word := uintptr(address &^ (wordSize - 1))
	_, _, errno := unix.RawSyscall6(unix.SYS_FUTEX, word, wakeOpPrivate, 0, 0, word, addZero)
	return errno == 0
}
