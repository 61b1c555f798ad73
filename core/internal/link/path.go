package link

import (
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/core/internal/sys"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// path is the way to one of the acceptor's interfaces. Number 0 is the one that
// answered first. From wire.FirstRail on they are rails. The link's mu guards it.
type path struct {
	number  uint8
	streams int  // that are live
	broken  int  // streams that have yet to be replaced
	stalled bool // and the log has said so
	gauge

	// The dialer's only.
	routes   []unix.Sockaddr
	next     unix.Sockaddr
	refusing time.Time     // since when the proven one has
	proven   unix.Sockaddr // where the peer last answered
	dialing  bool
	failures int // in a row
	turn     int // which ports and addresses a rail tries
	due      time.Time
}

func (l *link) path(number uint8) *path {
	all, first := &l.paths, uint8(0)
	if number >= wire.FirstRail {
		all, first = &l.rails, wire.FirstRail
	}
	for len(*all) <= int(number-first) {
		*all = append(*all, &path{number: first + uint8(len(*all))})
	}
	return (*all)[number-first]
}

// rank orders paths from the best, so rails come first.
func (p *path) rank() uint8 { return p.number ^ wire.FirstRail }

// isForeign reports whether a route may lead to another host. One to an address
// that this host has too, as every docker0 does, never leaves it.
func (n *Node) isForeign(route unix.Sockaddr) bool { return n.isForeignIP(sys.IP(route)) }

func (n *Node) isForeignIP(ip netip.Addr) bool {
	return ip.IsValid() && !ip.IsLoopback() && !slices.Contains(n.self.Load().IPs, ip)
}

// onGreet takes the peer's card, which gives the dialer its further paths. The caller holds mu.
func (l *link) onGreet(payload []byte) (err error) {
	if l.card != nil {
		return wire.ErrMalformed
	}
	if l.card, err = wire.ParseCard(payload); len(l.card) > 0 && !l.anonymous {
		l.caller.Store(l.card[0].Node)
	}
	if err != nil || !l.dialer || l.info.Local || l.peer.node == 0 {
		return err
	}
	signal(l.short)
	isFirst := func(route unix.Sockaddr) bool { return sys.Name(route) == sys.Name(l.route) }
	for _, address := range l.card {
		routes := l.lane.Routes(address)
		known := slices.ContainsFunc(routes, isFirst)
		routes = slices.DeleteFunc(routes, func(route unix.Sockaddr) bool { return isFirst(route) || !l.node.isForeign(route) })
		if known {
			l.paths[0].routes = append(l.paths[0].routes, routes...)
		} else if len(routes) > 0 && len(l.paths) < wire.MaxPaths {
			p := l.path(uint8(len(l.paths)))
			p.routes, p.next = routes, routes[0]
		}
	}
	return nil
}

// wayBack returns where the dialer listens, unless a NAT may hide it. The caller holds mu.
func (l *link) wayBack() (route unix.Sockaddr, node uint64) {
	for _, a := range l.card {
		if l.info.Local || slices.Contains(a.IPs, l.origin) {
			a.IPs, a.Mapped = []netip.Addr{l.origin}, netip.AddrPort{}
		} else {
			a.IPs = nil
		}
		if routes := l.lane.Routes(a); len(routes) > 0 && (route == nil || a.IPs != nil) {
			route, node = routes[0], a.Node
		}
	}
	return route, node
}
