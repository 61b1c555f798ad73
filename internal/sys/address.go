package sys

import (
	"net/netip"

	"golang.org/x/sys/unix"
)

// Sockaddr returns a TCP address.
func Sockaddr(a netip.AddrPort) unix.Sockaddr {
	if a.Addr().Is4() {
		return &unix.SockaddrInet4{Addr: a.Addr().As4(), Port: int(a.Port())}
	}
	return &unix.SockaddrInet6{Addr: a.Addr().As16(), Port: int(a.Port())}
}

// addrPort is the reverse. That of a Unix socket is not valid.
func addrPort(addr unix.Sockaddr) netip.AddrPort {
	switch a := addr.(type) {
	case *unix.SockaddrInet4:
		return netip.AddrPortFrom(netip.AddrFrom4(a.Addr), uint16(a.Port))
	case *unix.SockaddrInet6:
		return netip.AddrPortFrom(netip.AddrFrom16(a.Addr), uint16(a.Port))
	}
	return netip.AddrPort{}
}

// IP returns an address without its port. That of a Unix socket is not valid.
func IP(addr unix.Sockaddr) netip.Addr { return addrPort(addr).Addr() }

// Name renders an address for messages.
func Name(addr unix.Sockaddr) string {
	if a, local := addr.(*unix.SockaddrUnix); local {
		return a.Name
	}
	return addrPort(addr).String()
}

// clone lets goroutines share an address, which unix writes to whenever it is used.
func clone(addr unix.Sockaddr) unix.Sockaddr {
	if a, local := addr.(*unix.SockaddrUnix); local {
		return &unix.SockaddrUnix{Name: a.Name}
	}
	return Sockaddr(addrPort(addr))
}
