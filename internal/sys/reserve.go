package sys

// #include "owned.h"
import "C"

import (
	"sync"

	"golang.org/x/sys/unix"
)

// reserve is a descriptor that is given up in order to tell a dialer that there are no others.
var reserve = struct {
	sync.RWMutex
	fd C.int
}{fd: -1}

func keepReserve() {
	reserve.Lock()
	defer reserve.Unlock()
	refillReserve()
}

func refillReserve() {
	if reserve.fd < 0 {
		reserve.fd = C.hl_socket(unix.AF_UNIX)
	}
}

// AcceptOnReserve lends f a connection that is waiting, although Accept has no descriptor for it. It reports whether there was one.
func (s *Socket) AcceptOnReserve(f func(*Socket)) bool {
	reserve.Lock()
	defer reserve.Unlock()
	defer refillReserve()
	if reserve.fd >= 0 {
		CloseOwned(int(reserve.fd))
		reserve.fd = -1
	}
	result := -C.int(unix.EBADF)
	_ = s.raw.Control(func(fd uintptr) { result = C.hl_accept(C.int(fd)) }) // a closed listener has none
	socket, err := wrap(result, "accept")
	if err == nil {
		defer socket.Close()
		f(socket)
	}
	return err == nil
}
