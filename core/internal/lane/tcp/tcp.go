// Package tcp owns the TCP lane: which addresses a process listens on, and how
// its sockets are tuned and written. It calls sys and wire.
package tcp

import (
	"errors"
	"fmt"
	"io"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/netif"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/sys"
)

// unsentLimit makes a connection report "no room" while it has a backlog, so that
// the next chunk goes to one that has none.
const unsentLimit = 256 << 10

// Lane is the TCP lane.
type Lane struct {
	Interfaces          string         // in the syntax of NCCL_SOCKET_IFNAME
	FirstPort, LastPort uint16         // both 0 for any port
	Advertise           netip.AddrPort // what leads to FirstPort, or with port 0 to every port
	Encrypt             bool
}

// Info implements lane.Dialable.
func (l Lane) Info() lane.Info {
	return lane.Info{Name: "tcp", Hoards: l.Encrypt, Traffic: metrics.TCP}
}

// Listen binds one port on each chosen address, and never the wildcard.
func (l Lane) Listen(self *wire.Address) (sockets []*sys.Socket, err error) {
	ips, err := netif.Candidates(l.Interfaces)
	if err != nil {
		return nil, err
	}
	ports := int(l.LastPort-l.FirstPort) + 1
	// The port that the kernel picks for one address may be taken on another.
	for try := range max(ports, 16) {
		sockets, err = listenAll(ips, l.FirstPort+uint16(try%ports), self)
		if !errors.Is(err, unix.EADDRINUSE) {
			break
		}
	}
	if errors.Is(err, unix.EADDRINUSE) && l.FirstPort != 0 {
		err = fmt.Errorf("each process needs a port of HETLINK_PORTS, and none is free: %w", err)
	}
	if port := self.Port; l.Advertise.IsValid() {
		if l.Advertise.Port() != 0 {
			port += l.Advertise.Port() - l.FirstPort
		}
		self.Mapped = netip.AddrPortFrom(l.Advertise.Addr(), port)
	}
	return sockets, err
}

// Relisten implements lane.Dialable. A socket whose address has gone stays, since that may come back.
func (l Lane) Relisten(self *wire.Address, open []*sys.Socket) (more []*sys.Socket) {
	ips, _ := netif.Candidates(l.Interfaces) // without any, the old ones are the best guess
	ips = slices.DeleteFunc(ips, func(ip netip.Addr) bool {
		if slices.ContainsFunc(open, func(s *sys.Socket) bool { own, _ := s.LocalAddr(); return own.Addr() == ip }) {
			return false
		}
		s, err := sys.Listen(sys.Sockaddr(netip.AddrPortFrom(ip, self.Port)))
		if err == nil {
			more = append(more, s)
		}
		return err != nil
	})
	if len(ips) > 0 {
		self.IPs = ips
	}
	return more
}

func listenAll(ips []netip.Addr, port uint16, self *wire.Address) (sockets []*sys.Socket, err error) {
	var bound []netip.Addr
	for _, ip := range ips {
		var s *sys.Socket
		if s, err = sys.Listen(sys.Sockaddr(netip.AddrPortFrom(ip, port))); errors.Is(err, unix.EADDRNOTAVAIL) {
			continue // an IPv6 address that is still tentative
		}
		if err == nil {
			var own netip.AddrPort
			own, err = s.LocalAddr()
			sockets, bound, port = append(sockets, s), append(bound, ip), own.Port()
		}
		if err != nil {
			for _, s := range sockets {
				s.Close()
			}
			return nil, err
		}
	}
	if len(sockets) == 0 {
		return nil, err
	}
	self.Lanes, self.Port, self.IPs = self.Lanes|wire.OffersTCP, port, bound
	return sockets, nil
}

// Addrs implements lane.Dialable.
func (Lane) Addrs(peer wire.Address) (addrs []unix.Sockaddr) {
	if peer.Lanes&wire.OffersTCP == 0 {
		return nil
	}
	if peer.Mapped.IsValid() {
		addrs = append(addrs, sys.Sockaddr(peer.Mapped))
	}
	for _, ip := range peer.IPs {
		addrs = append(addrs, sys.Sockaddr(netip.AddrPortFrom(ip, peer.Port)))
	}
	return addrs
}

// probeSize is more than a jumbo frame. Where MTUs differ, a handshake's short messages pass and all data is dropped.
const probeSize = 10 << 10

// probe sends full packets each way. The dialer's last byte tells the acceptor that its own have arrived.
func probe(socket *sys.Socket, dialer bool) (err error) {
	padding := make([]byte, probeSize)
	for turn, size := range []int{probeSize, probeSize, 1} {
		if dialer == (turn%2 == 0) {
			_, err = socket.Write(padding[:size])
		} else {
			_, err = io.ReadFull(socket, padding[:size])
		}
		if err != nil {
			return fmt.Errorf("the probe with full packets failed, as it does where MTUs differ: %w", err)
		}
	}
	return nil
}

// Open implements lane.Dialable.
func (l Lane) Open(socket *sys.Socket, dialer bool, session wire.Key) (lane.Conn, error) {
	socket.SetOption(unix.IPPROTO_TCP, unix.TCP_NODELAY, 1)
	socket.SetOption(unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, unsentLimit)
	if err := probe(socket, dialer); err != nil {
		return nil, err
	}
	if l.Encrypt {
		return encrypt(socket, dialer, session)
	}
	return &conn{remote: remote{socket}}, nil
}

// Close implements lane.Dialable.
func (Lane) Close() {}
