package sys

import (
	"fmt"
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

// IP returns an address without its port. That of a Unix socket is not valid.
func IP(addr unix.Sockaddr) netip.Addr {
	switch a := addr.(type) {
	case *unix.SockaddrInet4:
		return netip.AddrFrom4(a.Addr)
	case *unix.SockaddrInet6:
		return netip.AddrFrom16(a.Addr)
	}
	return netip.Addr{}
}

// Name renders an address for messages.
func Name(addr unix.Sockaddr) string {
	switch a := addr.(type) {
	case *unix.SockaddrInet4:
		return netip.AddrPortFrom(IP(a), uint16(a.Port)).String()
	case *unix.SockaddrInet6:
		return netip.AddrPortFrom(IP(a), uint16(a.Port)).String()
	case *unix.SockaddrUnix:
		return a.Name
	}
	return fmt.Sprint(addr)
}
